"""The state of an outbox's connection to its server, and the threads that send to it."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Final

from tensorloft._core.errors import Conflict, NotFound, TensorloftError
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox.entries import CALL_TIMEOUT_S, Entry
from tensorloft._transport.outbox.reports import Report
from tensorloft._transport.spool.folder import Spool
from tensorloft.proto.v1.access_pb2 import GetServerVersionRequest
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub

log = logging.getLogger("tensorloft")

Job = Callable[[], object]

_RETRY_S: Final = 0.4


class Worker:
    """A thread that runs jobs in their order. It changes no entry's state."""

    def __init__(self, name: str, to_dispatcher: Callable[[Job], None]) -> None:
        self.thread = threading.Thread(target=self._run, name=f"tensorloft-{name}", daemon=True)
        self.entry: Entry | None = None
        """The entry that the worker is busy with."""
        self.outage: TensorloftError | None = None
        """The error of the current outage. Each worker has its own, as saves can fail while points
        get through.
        """
        self.retry_at = 0.0
        self._to_dispatcher = to_dispatcher
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()

    def post(self, job: Job | None) -> None:
        """Add a job that has no outcome, or with None end the thread."""
        self._jobs.put(job)

    def begin(self, entry: Entry, job: Job, then: Callable[[Any], None]) -> None:
        """Run the job, and then have the dispatcher call `then` with its result or exception."""

        def finish(outcome: object) -> None:
            self.entry = None
            then(outcome)

        def run() -> None:
            try:
                outcome = job()
            except Exception as error:
                outcome = error
            self._to_dispatcher(partial(finish, outcome))

        self.entry = entry
        self.post(run)

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except BaseException:  # From a future's callback.
                log.exception("a background job failed")
            del job


class Link:
    """Holds the two sending workers, and tracks the server's store id and reachability."""

    def __init__(
        self, connection: Connection, spool: Spool, to_dispatcher: Callable[[Job], None]
    ) -> None:
        self.connection = connection
        self.spool = spool
        self.address = ",".join(connection.credentials.addresses)
        self.store_id = ""
        """The id of the store of the server that last answered."""
        self.calls = Worker("points", to_dispatcher)
        self.saves = Worker("saves", to_dispatcher)
        self.failed_at = 0.0
        self.waited_s = 0.0
        """The longest that a caller has already waited during this outage."""
        self.lacks_threads = False
        """gRPC needs a thread for an upload, and Python 3.12.0 to 3.12.2 start none at exit."""
        self._first_store_id = ""
        self._is_identified = False

    @property
    def outage(self) -> TensorloftError | None:
        return self.calls.outage or self.saves.outage

    @property
    def only_spools(self) -> bool:
        return self.connection.offline or self.lacks_threads

    def identify(self, connection: Connection) -> str:
        """Return the store's id. It is fetched again after an outage, as it may have changed."""
        if not self._is_identified:
            stub, request = connection.stub(AccessServiceStub), GetServerVersionRequest()
            self.store_id = stub.GetServerVersion(request, timeout=CALL_TIMEOUT_S).store_id
            self._first_store_id = self._first_store_id or self.store_id
            self.spool.remember_store(self.address, self.store_id)
            self._is_identified = True
        return self.store_id

    def send(self, entry: Entry) -> object:
        """On a worker's thread, check that the server has the right store, and send an entry."""
        store_id, to = self.identify(self.connection), entry.destination
        if not (entry.journal.is_taken_over or to.trial_id):  # Its store id was only a guess.
            to.store_id = self._first_store_id
        if not to.is_for_store(store_id, self.address):
            raise Conflict(f"the server at {self.address} now serves a different store")
        try:
            return entry.send()
        except NotFound as error:
            if isinstance(entry, Report) or not entry.journal.description.attempt:
                raise
            try:  # A store that was restored from a backup lacks the attempts that began later.
                Report(entry.journal, self.connection).send()
            except NotFound:
                raise error from None
            return entry.send()

    def note_outage(self, worker: Worker, error: TensorloftError) -> None:
        if not self.outage:
            log.warning(
                "the server is unreachable, so points and checkpoints are kept in %s until it is "
                "back: %s",
                self.spool.path,
                error,
            )
        self._is_identified, self.failed_at = False, time.monotonic()
        worker.outage, worker.retry_at = error, self.failed_at + _RETRY_S

    def note_answer(self, *workers: Worker) -> None:
        had_outage = self.outage
        for worker in workers:
            worker.outage = None
        if had_outage and not self.outage:
            self.waited_s = 0
            log.warning("the server is back, and the spooled data is being sent")
