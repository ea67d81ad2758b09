"""Copying one launch of another tracker's run into its trial, each part exactly once.

The server keeps a cursor with the points: how far each stream of the run has been stored. So any
process, on any copy of the files, goes on from there.
"""

import json
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from tensorloft._api.logdir import escape_name
from tensorloft._api.logged_values import as_hparams, as_text
from tensorloft._api.trackers.tracked_runs import Part, Remarks, TrackedRun
from tensorloft._core.errors import Conflict, InvalidInput
from tensorloft._core.limits import HPARAMS_BYTES, LABELS, MIB, NAME_BYTES, NOTE_BYTES
from tensorloft._transport.connection import Connection
from tensorloft._values.hparams import encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.records_pb2_grpc import RecordServiceStub
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

_BATCH_BYTES: Final = 2 * MIB
_POINT_BYTES: Final = 26


def as_name(text: str, otherwise: str = "unnamed") -> str:
    """Return another tracker's name as one that Tensorloft allows."""
    return _cut(escape_name(as_text(text)), NAME_BYTES.maximum).strip() or otherwise


class Copy:
    """Sends what a run has that its trial lacks. After any error, make a new one."""

    def __init__(self, connection: Connection, run: TrackedRun, remarks: Remarks) -> None:
        self.run = run
        self.trial = pb.Trial()
        self.has_added = False
        self._stub = connection.stub(RunServiceStub)
        self._records = connection.stub(RecordServiceStub)
        self._remarks = remarks
        self._sequence = 0
        self._is_checked = False
        self._cursor: dict[str, int] = {}
        self._reported: tuple[int, float] | None = None

    def open_trial(self, experiment: str) -> None:
        """The request's id finds the trial again, whatever it is called by then."""
        facts = self.run.facts
        request = pb.OpenTrialRequest(
            experiment=experiment,
            name=as_name(facts.name),
            resume=pb.RESUME_POLICY_NEW,
            request_id=facts.identity,
            begin_time=facts.begin_time,
        )
        self.trial = self._stub.OpenTrial(request).trial

    def send(self, is_cut_short: Callable[[], bool]) -> None:
        """Raises `Conflict` if another process is sending the same run."""
        self._is_checked = not self._sequence
        if not self._sequence:
            self._report()
            response = self._fetch_cursor()
            self._sequence, self._cursor = response.sequence, json.loads(response.cursor)
        self._send_settings()
        for batch in self._batches(self.run.new_parts(dict(self._cursor))):
            self._store(batch)
            if is_cut_short():
                return
        for request in self.run.new_output():
            self._check_store()
            request.trial_id, request.attempt_key = self.trial.id, self.run.facts.launch
            self._records.AppendRecord(request)
        self._report()

    def _report(self) -> None:
        run, facts = self.run, self.run.facts
        request = pb.ReportAttemptRequest(
            trial_id=self.trial.id,
            attempt_key=facts.launch,
            state=facts.state,
            begin_time=facts.begin_time,
            origin=facts.origin,
        )
        if facts.exit_code:
            request.cause.summary = f"The program exited with code {facts.exit_code}"
            request.cause.exit_code = facts.exit_code
        last_time = min(facts.last_time, now := time.time())
        if run.is_running:
            request.timeout_s = max(last_time + run.silence_s - now, 1)
        else:
            request.end_time = last_time
            if facts.state == pb.ATTEMPT_STATE_RUNNING:
                request.state = pb.ATTEMPT_STATE_CRASHED
        if self._reported != (request.state, facts.last_time):
            self._check_store()
            self._stub.ReportAttempt(request)
            self._reported = request.state, facts.last_time

    def _send_settings(self) -> None:
        """Send the config, the labels and the note if the tracker has changed any of them."""
        facts, left_out = self.run.facts, self._remarks.left_out
        try:
            digest = zlib.crc32(ascii((facts.config, facts.labels, facts.note)).encode())
        except RecursionError:
            raise InvalidInput("its config is nested too deeply") from None
        if self._cursor.get("settings") == digest:
            return
        labels = list(dict.fromkeys(as_name(each, "") for each in facts.labels if each.strip()))
        note = _cut(whole_note := as_text(facts.note).replace("\0", ""), NOTE_BYTES.maximum)
        left_out["labels past the limit"] += len(labels[LABELS.maximum :])
        left_out["ends of long notes"] += note != whole_note
        kept = pb.Annotation.Labels(values=labels[: LABELS.maximum])
        batch = pb.LogRequest(annotations=[pb.Annotation(labels=kept, note=note, from_launch=True)])
        try:
            hparams = as_hparams(facts.config)
            HPARAMS_BYTES.check(2 * len(ascii(hparams)), "its config")
            batch.MergeFrom(pb.LogRequest(hparams=encode_hparams(hparams)))
        except InvalidInput as error:
            self._remarks.notice(f"the config of the run {facts.name!r} is not sent: {error}")
        self._cursor["settings"] = digest
        self._store(batch)

    def _batches(self, parts: Iterable[Part]) -> Iterator[pb.LogRequest]:
        """Yield batches, with the cursor moved to the end of each."""
        columns: dict[str, list[tuple[int, float, float]]] = {}
        media: list[pb.MediaPoint] = []
        size_bytes = 0

        def batch() -> pb.LogRequest:
            request = pb.LogRequest(media=media)
            for tag, points in columns.items():
                steps, wall_times, values = zip(*points, strict=True)
                request.scalars.add(tag=tag, steps=steps, wall_times=wall_times, values=values)
            columns.clear()
            media.clear()
            return request

        for stream, number, value in parts:
            if isinstance(value, pb.MediaPoint):
                media.append(value)
                size_bytes += value.ByteSize()
            else:
                for tag, step, wall_time, scalar in value:
                    size_bytes += _POINT_BYTES + (0 if tag in columns else len(tag))
                    columns.setdefault(tag, []).append((step, wall_time, scalar))
            self._cursor[stream] = number
            size_bytes += 1
            if size_bytes >= _BATCH_BYTES:
                size_bytes = 0
                yield batch()
        if size_bytes:
            yield batch()

    def _store(self, batch: pb.LogRequest) -> None:
        self._check_store()
        response = self._log(batch, self._sequence + 1, self._cursor)
        if (response.sequence, response.cursor) != (batch.sequence, batch.cursor):
            raise Conflict(f"another process is sending {self.run.path} too")
        self._sequence = response.sequence
        self.has_added |= bool(batch.scalars)

    def _check_store(self) -> None:
        """Since the last pass, the store may have been restored from an older backup."""
        if not self._is_checked:
            found = self._stub.GetTrial(pb.GetTrialRequest(trial_id=self.trial.id)).trial
            is_same = found.create_time == self.trial.create_time
            if not (is_same and self._fetch_cursor().sequence == self._sequence):
                raise Conflict(
                    f"the trial of {self.run.path} changed on the server while the run was being "
                    "sent"
                )
            self._is_checked = True

    def _fetch_cursor(self) -> pb.LogResponse:
        """The first batch is empty. Once it is stored, repeating it only returns the cursor."""
        return self._log(pb.LogRequest(), 1, {})

    def _log(self, batch: pb.LogRequest, sequence: int, cursor: dict[str, int]) -> pb.LogResponse:
        facts = self.run.facts
        batch.trial_id, batch.begin_time = self.trial.id, facts.begin_time
        batch.writer_id = batch.attempt_key = facts.launch
        batch.sequence, batch.cursor = sequence, json.dumps(cursor).encode()
        response: pb.LogResponse = self._stub.Log(batch)
        return response


def _cut(text: str, size_bytes: int) -> str:
    return text.encode()[:size_bytes].decode(errors="ignore")
