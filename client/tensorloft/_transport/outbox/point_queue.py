"""Numbered batches of points, into a journal and from there to the server."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Final

from tensorloft._core.errors import CorruptData, InvalidInput, StorageFull, TensorloftError
from tensorloft._transport.connection import Connection, new_request_id
from tensorloft._transport.outbox import batches
from tensorloft._transport.outbox.status import Failure, Status, explained
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.spool.points import PointLog, Record
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

log = logging.getLogger("tensorloft")

CALL_TIMEOUT_S: Final = 30.0


class PointQueue:
    """Points that the server stores in their order, each once. One thread packs, and one sends."""

    def __init__(self, connection: Connection, status: Status, journal: Journal, name: str) -> None:
        self.points = PointLog(journal, name)
        self.packed_sequence = self._stored_sequence = 0
        self._description = journal.description
        self._destination = journal.description.destination
        self._is_taken_over = journal.path is not None
        self._status = status
        self._stub = connection.stub(RunServiceStub)
        self._begin_time = time.time()
        self._id = f"{time.time_ns():020}-{new_request_id()}"  # An attempt's writers sort by it.
        self._in_flight: list[Record] = []

    def has_stored(self, sequence: int) -> bool:
        is_behind = self._is_taken_over or self._stored_sequence < sequence
        return not (is_behind and self.points.pending_bytes)

    def pack(self, entries: Iterable[batches.Entry]) -> None:
        attempt = self._description.attempt
        for batch in batches.pack(entries):
            batch.writer_id, batch.begin_time = self._id, self._begin_time
            batch.attempt_key = attempt.attempt_key if attempt else ""
            batch.sequence = self.packed_sequence + batches.part_count(batch)
            try:
                self.points.append(batch)
                self.packed_sequence = batch.sequence
            except StorageFull as error:
                self._lose(batches.point_count(batch), error)

    def send(self) -> None:
        """Send the next batches, if there are any."""
        try:
            # After a failure the very same batch is repeated, since it may have been stored.
            self._in_flight = self._in_flight or self._next_records()
        except CorruptData as error:
            self._status.fail(Failure(self._destination, explained("points were lost", error)))
        if self._in_flight:
            self._send_batches([record.request for record in self._in_flight])
            self.points.acknowledge(self._in_flight[-1])
            self._in_flight = []

    def _next_records(self) -> list[Record]:
        records = self.points.read()
        if self._is_taken_over and not self._stored_sequence:
            return records[:1]  # The answer says how many more are stored already.
        chosen: list[Record] = []
        size_bytes = 0
        for record in records:
            size_bytes += record.request.ByteSize()
            if chosen and size_bytes > batches.BATCH_BYTES:
                break
            chosen.append(record)
        return chosen

    def _send_batches(self, group: Sequence[pb.LogRequest]) -> None:
        """Send them as one or, if that is refused, in halves, down to the part that is at fault."""
        parts = []
        for batch in group:
            is_begun = batch.sequence - batches.part_count(batch) < self._stored_sequence
            parts += batches.split(batch) if is_begun else [batch]
        if not (parts := [each for each in parts if each.sequence > self._stored_sequence]):
            return
        request = batches.merge(parts)
        request.trial_id = self._destination.trial_id
        try:
            response = self._stub.Log(request, timeout=CALL_TIMEOUT_S)
        except InvalidInput as error:
            if len(parts := parts if len(parts) > 1 else batches.split(request)) > 1:
                self._send_batches(parts[: len(parts) // 2])
                self._send_batches(parts[len(parts) // 2 :])
            else:
                self._lose(batches.point_count(request), error)
        else:
            self._stored_sequence = max(self._stored_sequence, response.sequence)
            for warning in response.warnings:
                log.warning("%s", warning)
        self._stored_sequence = max(self._stored_sequence, request.sequence)

    def _lose(self, count: int, error: TensorloftError) -> None:
        what = f"gave up on {count:,} point{'s' * (count != 1)} of {self._destination.label}"
        self._status.fail(Failure(self._destination, explained(what, error)))
