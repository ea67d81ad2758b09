"""Filling a model in place, once or from each new version."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC
from typing import Any, Final, Self

from tensorloft._api.loading import open_version
from tensorloft._api.refilling import Refiller
from tensorloft._api.session import Session
from tensorloft._api.watching import NewsStream, watchable
from tensorloft._core.errors import InvalidInput, NotFound, Unavailable
from tensorloft._transport.download import Download
from tensorloft._values.inplace.targets import flatten_target
from tensorloft._values.structure.paths import as_path
from tensorloft._values.versions import Version
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub

_QUICK_CHECK_S: Final = 0.05
_REST_PER_CHECK: Final = 9
"""A model that takes longer than that to check is checked for a tenth of its idle time."""
_ASK_S: Final = 5.0


def load_into(session: Session, target: Any, ref: str | Version, path: Any, cast: bool) -> Version:
    leaves = flatten_target(target)
    download = open_version(session, ref, path)
    Refiller(session.connection, cast, remembers=False).fill(leaves, download, nullcontext())
    return download.version


class Follower:
    """Keeps a model in memory at the newest version of a tree. Get it from `Loft.follow`.

    The model changes only inside `update`. Between updates nothing runs, and no call is open.
    """

    version: Version | None
    """The version that the model holds. None before the first update, and after a failed write."""
    received_bytes: int
    """The bytes of patches, tensors and structure that the last update downloaded."""

    def __init__(
        self,
        session: Session,
        ref: str,
        into: Any,
        path: Any,
        cast: bool,
        lock: AbstractContextManager[Any] | None,
    ) -> None:
        if lock is not None and not isinstance(lock, AbstractContextManager):
            raise InvalidInput(
                f"`lock` is a {type(lock).__name__}; pass a context manager, such as a "
                "threading.Lock"
            )
        flatten_target(into)
        self.version, self.received_bytes = None, 0
        self._session, self._ref, self._path = session, watchable(ref), as_path(path)
        self._target, self._lock = into, nullcontext() if lock is None else lock
        self._refiller = Refiller(session.connection, cast, remembers=True)
        self._held: Download | None = None
        self._check_at = 0.0
        self._updating = threading.Lock()
        self._news = NewsStream(session, self._ref)
        self._news.open()
        self._news.hang_up()

    def update(self, timeout_s: float | None = None) -> Version | None:
        """Update the model to the newest version and return it, or None if there is no new one.

        Versions in between are skipped. Values that other code has changed in the model are
        restored, even if there is no new version. If the server is unreachable, `update` waits for
        it as it waits for a version.

        Args:
            timeout_s: How long to wait for a new version. None waits forever. The time to download
                the version is not limited.

        Raises:
            InvalidInput: The version does not match the model, which is left as it was.
            NotFound: The version has nothing at `path`.
        """
        if timeout_s is not None and not (isinstance(timeout_s, int | float) and timeout_s >= 0):
            raise InvalidInput(f"timeout_s is {timeout_s!r}; pass 0 or more seconds, or None")
        if self._news.is_closed:
            raise InvalidInput("this follower or its client is closed; call `follow` again")
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        with self._updating:
            self._refiller.received_bytes = 0
            try:
                return self._update(deadline)
            except InvalidInput:
                if self._session.is_closed:
                    return None
                raise
            finally:
                self.received_bytes = self._refiller.received_bytes

    def close(self) -> None:
        """Stop following. An `update` that is waiting in another thread returns None."""
        self._news.close()
        self._refiller.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Follower of {self._ref}, at {self.version or 'no version yet'}>"

    def _update(self, deadline: float) -> Version | None:
        while True:
            wanted = None
            try:
                if wanted := self._wait_for_other(deadline):
                    self._fill(open_version(self._session, wanted, self._path))
                    return self.version
                self._repair()
                return None
            except NotFound:  # Unless it is the path, the version was deleted under us.
                if not self._has_moved_from(wanted or str(self.version)):
                    raise
            except Unavailable as error:
                self._news.pause(error, deadline)
                if self._news.is_closed or time.monotonic() >= deadline:
                    return None

    def _wait_for_other(self, deadline: float) -> str | None:
        """Return the ref of the newest version, once that is not the one held."""
        if (current := self._current()) and not self._holds(current):
            return _ref_of(current)
        try:
            while (response := self._news.next(deadline)) is not None:
                if response.HasField("current") and not self._holds(response.current):
                    return _ref_of(response.current)
            return None
        finally:
            self._news.hang_up()

    def _holds(self, version: pb.Version) -> bool:
        """The ref alone does not tell: a store restored from a backup gives numbers out again."""
        named = _ref_of(version), version.create_time.ToDatetime(UTC)
        return self.version is not None and (self.version.ref, self.version.created) == named

    def _current(self) -> pb.Version | None:
        connection = self._session.connection
        trees = connection.with_options(connection.workspace, retry_s=0).stub(TreeServiceStub)
        try:
            return trees.GetVersion(pb.GetVersionRequest(ref=self._ref), _ASK_S).version
        except NotFound:
            return None

    def _has_moved_from(self, ref: str) -> bool:
        with suppress(Unavailable):
            current = self._current()
            return ref != (_ref_of(current) if current else str(self.version))
        return True

    def _fill(self, download: Download) -> None:
        self._refiller.received_bytes += download.manifest.ByteSize()
        self._refiller.fill(flatten_target(self._target), download, self._changing(download))

    @contextmanager
    def _changing(self, download: Download) -> Iterator[None]:
        """Hold the lock, under which a reader finds `version` and the values in agreement."""
        with self._lock:
            held: Download | None = download
            try:
                yield
            except Exception:  # A device has failed, and the next update must write it all.
                held = None
                raise
            finally:  # An interruption is raised only once all has been written.
                self._held, self.version = held, held.version if held else None

    def _repair(self) -> None:
        started = time.monotonic()
        if self._held and started >= self._check_at and not self._news.is_closed:
            leaves = flatten_target(self._target)
            self._refiller.fill(leaves, self._held, self._lock, only_if_changed=True)
            taken_s = time.monotonic() - started
            is_slow = taken_s > _QUICK_CHECK_S and not self._refiller.received_bytes
            self._check_at = time.monotonic() + (_REST_PER_CHECK * taken_s if is_slow else 0)


def _ref_of(version: pb.Version) -> str:
    return f"{version.name}@{version.number}"
