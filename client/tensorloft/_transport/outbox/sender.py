"""The threads of an outbox: one fills the journals, one sends them, and one sends the saves."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from tensorloft._core.errors import TensorloftError, Unavailable
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.saves import SaveQueue
from tensorloft._transport.outbox.status import Status
from tensorloft._transport.outbox.writer import Writer
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.upload import NO_ROOM
from tensorloft.proto.v1.access_pb2 import GetServerVersionRequest
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub

log = logging.getLogger("tensorloft")

_TICK_S: Final = 0.4
"""A point is in the spool within this, and so within a second even on a busy machine."""
_SYNC_S: Final = 5.0
_PROBE_TIMEOUT_S: Final = 30.0


class Sender:
    """Filling has a thread of its own, so that a server that hangs keeps no point in memory."""

    def __init__(self, connection: Connection, spool: Spool, status: Status) -> None:
        self.writers: list[Writer] = []
        self.saves = SaveQueue(status, connection.offline)
        self.address = ",".join(connection.credentials.addresses)
        self.store_id = ""
        """Of the server that last answered."""
        self.stops_when_idle = False
        self._connection = connection
        self._spool = spool
        self._status = status
        self._threads: list[threading.Thread] = []
        self._packed_count = 0
        self._synced_at = time.monotonic()

    def start(self) -> None:
        if self._threads:
            return
        loops = {"spool": self._pack, "saves": self.saves.work, "points": self._send}
        if self._connection.offline:
            del loops["points"]
        self._threads = [
            threading.Thread(target=self._loop, args=[step], name=f"tensorloft-{name}", daemon=True)
            for name, step in loops.items()
        ]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    @property
    def is_calling(self) -> bool:
        """The caller is one of these threads, in a future's callback, and must not wait for it."""
        return threading.current_thread() in self._threads

    def connect(self, connection: Connection) -> None:
        """Learn which store answers, before anything is sent to it."""
        stub, request = connection.stub(AccessServiceStub), GetServerVersionRequest()
        store_id = stub.GetServerVersion(request, timeout=_PROBE_TIMEOUT_S).store_id
        if not self.store_id:  # Until now, this process's own writers had only a guess.
            for writer in list(self.writers):
                if not (writer.is_taken_over or writer.destination.trial_id):
                    writer.destination.store_id = store_id
        self.store_id = store_id
        self._spool.remember_store(self.address, store_id)
        self._status.is_connected = True
        self._status.notify()

    def retire(self, writer: Writer) -> None:
        writer.leave()
        self.writers.remove(writer)
        exits.stop_guarding(writer)

    def _loop(self, step: Callable[[], None]) -> None:
        nobody = Destination(self.address, "")
        while not self._status.is_stopped:
            with self._status.reporting_faults(nobody):
                step()

    def _pack(self) -> None:
        status, request_count = self._status, self._status.request_count
        is_sync_due = time.monotonic() - self._synced_at >= _SYNC_S
        for writer in list(self.writers):
            writer.pack()
            if is_sync_due and (status.outage or writer.refusal or self._connection.offline):
                writer.sync()
            if writer.is_done:
                self.retire(writer)
            elif writer.is_taken_over:
                writer.journal.show_sending(not self._is_held_up(writer))
        if is_sync_due:
            self._synced_at = time.monotonic()
        self._packed_count += 1
        if self.stops_when_idle and not self.writers:
            status.is_stopped = True
        status.notify()
        status.sleep(_TICK_S, lambda: status.request_count != request_count)

    def _is_held_up(self, writer: Writer) -> bool:
        """Say whether all that is left of it waits behind a refusal, which may last for days."""
        saves = [each for each in self.saves.pending() if each.writer is writer]
        return all(each.held_by for each in saves) if saves else bool(writer.refusal)

    def _send(self) -> None:
        status = self._status
        packed_count, request_count = self._packed_count, status.request_count
        due = [each for each in list(self.writers) if each.has_work]
        try:
            if not status.is_connected and (due or self.saves.pending() or status.outage):
                self.connect(self._connection)
            for writer in due:
                self._send_for(writer)
        except TensorloftError as error:
            if not status.is_stopped:
                status.note_outage("points", error)
                status.sleep(_TICK_S, lambda: status.request_count != request_count)
            return
        status.note_success("points")
        if due:
            status.hurry() if any(each.is_finished for each in due) else status.notify()
        else:
            status.sleep(_TICK_S, lambda: self._packed_count != packed_count)

    def _send_for(self, writer: Writer) -> None:
        to, status, tried_at = writer.destination, self._status, time.monotonic()
        what = f"logging to {to.label}"
        try:
            has_tried_all = writer.send(self.store_id, self.address)
        except Unavailable:
            raise
        except TensorloftError as error:
            if status.is_stopped:
                return
            if writer.is_taken_over and not isinstance(error, NO_ROOM):
                writer.closed_at = tried_at  # This launch's own data must not wait behind it.
            if writer.closed_at is not None and writer.closed_at <= tried_at:
                writer.report_end()
            writer.refusal = status.refuse(writer.refusal, to, what, error, tried_at)
            writer.refusal.stops_saves &= not writer.is_taken_over
            status.hurry()
        else:
            if writer.refusal and has_tried_all:
                log.warning("%s works again, and what was kept is being sent", what)
                status.withdraw(writer.refusal)
                writer.refusal = None
                status.hurry()
