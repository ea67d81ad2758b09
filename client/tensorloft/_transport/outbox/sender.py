"""The threads of an outbox: one fills the journals, one sends them, and one sends the saves."""

import threading
import time
from collections.abc import Callable
from typing import Final

from tensorloft._core.errors import Conflict, StorageFull, TensorloftError, Unavailable
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.saves import SaveQueue
from tensorloft._transport.outbox.status import Failure, Status, explained
from tensorloft._transport.outbox.writer import Writer
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.saves import save_files
from tensorloft.proto.v1.access_pb2 import GetServerVersionRequest
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub

_TICK_S: Final = 0.4
"""A point is in the spool within this, and so within a second even on a busy machine."""
_SYNC_S: Final = 5.0
_AFTER_REFUSAL_S: Final = 15.0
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
            if is_sync_due and (status.outage or self._connection.offline):
                writer.points.sync()
            if writer.is_finished or (writer.is_ending and writer.refusal and not writer.saves):
                self._retire(writer)
        if is_sync_due:
            self._synced_at = time.monotonic()
        self._packed_count += 1
        if self.stops_when_idle and not self.writers:
            status.is_stopped = True
        status.notify()
        status.sleep(_TICK_S, lambda: status.request_count != request_count)

    def _retire(self, writer: Writer) -> None:
        journal = writer.journal
        if journal.path and (not writer.is_finished or save_files(journal.path)):
            journal.release()
        else:
            journal.remove()
        self.writers.remove(writer)
        exits.stop_guarding(writer)

    def _send(self) -> None:
        status = self._status
        packed_count, request_count = self._packed_count, status.request_count
        due = [each for each in list(self.writers) if each.has_work and not each.is_resting]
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
        to = writer.destination
        try:
            if not to.is_for_store(self.store_id, self.address):
                raise Conflict(f"the server at {self.address} now has another store")
            writer.send()
        except (Unavailable, StorageFull):
            raise
        except TensorloftError as error:
            if not (writer.refusal or self._status.is_stopped):
                what = f"the server refuses {to.label}, whose data is kept in {self._spool.path}"
                failure = Failure(to, explained(what, error), stops_saves=not writer.is_taken_over)
                self._status.fail(failure)
            writer.refusal, writer.rests_until = error, time.monotonic() + _AFTER_REFUSAL_S
            self._status.hurry()
        else:
            writer.refusal = None
