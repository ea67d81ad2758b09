"""A run in W&B's folder. Offline there is no other source than its log, so that alone is read."""

import glob
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Final

from google.protobuf.message import DecodeError

from tensorloft._api.logged_values import as_tag, number_in
from tensorloft._api.trackers import wandb_log, wandb_output
from tensorloft._api.trackers.tracked_runs import Facts, Part, Remarks, Scalar, TrackedRun
from tensorloft._api.trackers.wandb_axes import Axes
from tensorloft._api.trackers.wandb_values import (
    Keys,
    keys_of,
    media_points,
    put,
    row_of,
    seconds_of,
    value_of,
)
from tensorloft._core.errors import InvalidInput
from tensorloft._core.masking import mask_secrets
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.records_pb2 import AppendRecordRequest

_PRIVATE: Final = frozenset({"_step", "_timestamp", "_runtime", "_wandb"})
_OWN_FILES: Final = re.compile(
    r"media/.*|wandb-.*|config\.yaml|output\.log|requirements\.txt|conda-environment\.yaml"
)
_PARTS_OF_A_RECORD: Final = 1 << 24
_STREAM: Final = "log"


def is_log(name: str) -> bool:
    return name.endswith(".wandb") and not name.startswith(".")


def record_type() -> Any:
    """Return W&B's own `Record` message, or raise `InvalidInput` if its package is missing."""
    try:
        from wandb.proto.wandb_internal_pb2 import Record
    except ImportError:
        raise InvalidInput(
            "reading W&B runs needs the wandb package; install `tensorloft[wandb]`"
        ) from None
    return Record


@dataclass
class _OwnSteps:
    """W&B's own steps in one log. Offline, a resumed run counts them from 0 again."""

    resumes: bool = False
    counted: int = 0
    """How many rows it began with that count from 0 without a gap, as `log` with no step does."""
    end: int = 0

    def note(self, step: int) -> None:
        self.counted += step == self.counted == self.end
        self.end = max(self.end, step + 1)

    def end_after(self, first: int) -> int:
        return max(self.end, first + self.counted if self.resumes else 0)


class WandbRun(TrackedRun):
    """One `run-ID.wandb` file. Its facts are read ahead of its series, which depend on them."""

    silence_s = 300.0

    def __init__(self, path: Path, remarks: Remarks) -> None:
        super().__init__(path, remarks)
        self._record_type = record_type()
        self._axes = Axes()
        self._size_bytes = self._facts_end = self._parts_end = self._output_end = 0
        self._output = wandb_output.WandbOutput()
        self._last_values: dict[Keys, Any] = {}
        self._row_time = 0.0
        self.own_steps = _OwnSteps()

    def read_facts(self) -> None:
        start, axis_count = self._facts_end, len(self._axes.names)
        self._size_bytes = self.path.stat().st_size
        for end, kind, record in self._records(start, self._size_bytes):
            self._note(kind, record)
            self._facts_end = end
        if self._axes.names:
            start = start if len(self._axes.names) == axis_count else 0
            for _, _, history in self._records(start, self._facts_end, ["history"]):
                self._axes.survey(history.item)
        if self._size_bytes > max(self._facts_end, len(wandb_log.HEADER)) and not self.is_running:
            self._remarks.notice(
                f"{self.path} is cut off or damaged at offset {self._facts_end}. Everything before "
                "that is sent"
            )

    def new_parts(self, sent: Mapping[str, int]) -> Iterator[Part]:
        done = sent.get(_STREAM, 0)
        if done >= self._last_number(self._facts_end):
            return
        for name in sorted(self._axes.fractional):
            self._remarks.notice(
                f"the x axis {name!r} has values that are not whole numbers, so the metrics that "
                "are defined on it use W&B's own step"
            )
        for end, kind, record in self._records(self._parts_end, self._facts_end):
            row = self._advance(kind, record)
            if done < self._last_number(end):
                self._count_left_out(kind, record)
                values = self._values(row, "summary/" * (kind == "summary"))
                for number, value in enumerate(values, end * _PARTS_OF_A_RECORD):
                    if value and number > done:
                        yield Part(_STREAM, number, value)
            self._parts_end = end
        yield Part(_STREAM, self._last_number(self._parts_end), [])

    def new_output(self) -> Iterator[AppendRecordRequest]:
        start, self._output_end = self._output_end, self._facts_end
        records = self._records(start, self._output_end, wandb_output.KINDS)
        return self._output.requests(records, is_last=self.facts.state != pb.ATTEMPT_STATE_RUNNING)

    @staticmethod
    def _last_number(end: int) -> int:
        return (end + 1) * _PARTS_OF_A_RECORD - 1

    def _records(
        self, start: int, stop: int, kinds: Collection[str] = ()
    ) -> Iterator[tuple[int, str, Any]]:
        def damaged(offset: int) -> None:
            self._remarks.notice(
                f"{self.path} is damaged at offset {offset}; the damaged part is skipped"
            )

        with self.path.open("rb") as file:
            for end, data in wandb_log.read_records(file, start, stop, damaged):
                try:
                    record = self._record_type.FromString(data)
                except DecodeError:
                    damaged(start)
                else:
                    kind = record.WhichOneof("record_type") or ""
                    if not kinds or kind in kinds:
                        yield end, kind, getattr(record, kind, None)
                start = end

    def _note(self, kind: str, record: Any) -> None:
        facts = self.facts
        match kind:
            case "run":
                self._note_run(record)
            case "config":
                self._note_config(record)
            case "metric":
                self._axes.define(record)
            case "environment" if record.program:
                facts.origin.command = shlex.join(mask_secrets([record.program, *record.args]))
            case "exit":
                facts.exit_code = record.exit_code
                facts.state = (
                    pb.ATTEMPT_STATE_FAILED if record.exit_code else pb.ATTEMPT_STATE_FINISHED
                )
            case "history":
                self.own_steps.note(record.step.num)
                stamps = (e for e in record.item if "_timestamp" in (e.key, *e.nested_key[:1]))
                self._note_time(number_in(value_of(stamp)) if (stamp := next(stamps, 0)) else 0)
            case "stats" | "output" | "output_raw":
                self._note_time(seconds_of(record.timestamp))

    def _note_run(self, run: Any) -> None:
        facts = self.facts
        if not facts.identity:
            facts.identity = f"wandb/{run.project}/{run.run_id}"
            facts.launch = f"wandb-{run.start_time.seconds}.{run.start_time.nanos}"
            facts.project = run.project or "uncategorized"
            facts.begin_time = self._row_time = seconds_of(run.start_time)
            facts.origin.host, facts.origin.git_commit = run.host, run.git.commit
            self._note_time(facts.begin_time)
            self.own_steps.resumes = getattr(run, "resume", False)  # Older packages lack it.
        facts.name, facts.note = run.display_name or facts.name or run.run_id, run.notes
        groupings = {"group": run.run_group, "job_type": run.job_type, "sweep": run.sweep_id}
        facts.labels = [*run.tags, *(f"{key}={each}" for key, each in groupings.items() if each)]
        self._note_config(run.config)

    def _note_config(self, config: Any) -> None:
        for item in config.update:
            put(self.facts.config, keys_of(item), value_of(item))
        for *above, name in map(keys_of, config.remove):
            holder: Any = self.facts.config
            for key in above:
                holder = holder.get(key) if isinstance(holder, dict) else None
            if isinstance(holder, dict):
                holder.pop(name, None)
        self.facts.config.pop("_wandb", None)

    def _note_time(self, seconds: float | None) -> None:
        self.facts.last_time = max(self.facts.last_time, seconds or 0.0)

    def _advance(self, kind: str, record: Any) -> dict[Keys, Any]:
        """Move on to a record, and return the values that it adds."""
        if kind == "summary":  # W&B's own entries have nested keys, or repeat the history.
            row = row_of(item for item in record.update if item.key)
            return {k: value for k, value in row.items() if self._last_values.get(k) != value}
        if kind != "history":
            return {}
        row = row_of(record.item)
        own_step = row.get(("_step",))
        is_step = isinstance(own_step, int) and -(2**63) <= own_step < 2**63
        step = int(own_step or 0) if is_step else record.step.num
        goes_on = self.own_steps.resumes and step < self.own_steps.counted
        self._axes.advance(row, step + self._first_step if goes_on else step)
        self._row_time = number_in(row.get(("_timestamp",))) or self._row_time
        self._last_values |= row
        return row

    @cached_property
    def _first_step(self) -> int:
        """The step after those of the run's earlier folders, which lie beside this one."""
        paths = self.path.parent.parent.glob(f"*/{glob.escape(self.path.name)}")
        outlines = [_outline(each, each.stat().st_size) for each in {e.resolve() for e in paths}]
        step = 0
        for facts, own_steps in sorted(outlines, key=lambda each: each[0].begin_time):
            if facts.identity == self.facts.identity and facts.begin_time < self.facts.begin_time:
                step = own_steps.end_after(step)
        return step

    def _values(
        self, row: Mapping[Keys, Any], prefix: str
    ) -> list[list[Scalar] | pb.MediaPoint | None]:
        """Return the row's scalars, and then each of its media, or None for one that is lost."""
        scalars: list[Scalar] = []
        values: list[list[Scalar] | pb.MediaPoint | None] = [scalars]
        is_running = self.is_running
        for keys, value in row.items():
            if keys[0] in _PRIVATE:
                continue
            try:
                tag = as_tag(prefix + "/".join(keys))
            except InvalidInput:
                self._remarks.left_out["values whose name cannot be a tag"] += 1
                continue
            step = self._axes.step_of(keys, is_running)
            if (number := number_in(value)) is not None:
                scalars.append((tag, step, self._row_time, number))
                continue
            for point in media_points(tag, value, self.path.parent / "files", self._remarks):
                if point is not None:
                    point.step, point.wall_time = step, self._row_time
                values.append(point)
        return values

    def _count_left_out(self, kind: str, record: Any) -> None:
        left_out = self._remarks.left_out
        match kind:
            case "artifact" if record.type != "run_table":
                left_out["artifacts"] += 1
            case "files":
                left_out["saved files"] += sum(
                    not _OWN_FILES.fullmatch(each.path) for each in record.files
                )
            case "alert":
                left_out["alerts"] += 1
            case "stats" if not record.item:
                left_out["samples of system metrics"] += 1


@lru_cache(maxsize=256)
def _outline(path: Path, size_bytes: int) -> tuple[Facts, _OwnSteps]:
    """A log's damage is reported when it is itself sent."""
    run = WandbRun(path, Remarks(lambda _: None))
    with suppress(InvalidInput, OSError):
        run.read_facts()
    return run.facts, run.own_steps
