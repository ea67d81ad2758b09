"""Hearing of new versions."""

import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Final, Self

from tensorloft._api.session import Session
from tensorloft._core.errors import DeadlineExceeded, InvalidInput, Unavailable
from tensorloft._core.names import whole_number
from tensorloft._core.refs import Ref
from tensorloft._transport.waiting import WaitingCall
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import watch_pb2 as pb

log = logging.getLogger("tensorloft")

_METHOD: Final = "/tensorloft.v1.WatchService/WatchVersions"
_LONGEST_PAUSE_S: Final = 1.0
_LONGEST_CALL_S: Final = 86_400.0


def watchable(ref: str | Version) -> str:
    """Return `NAME` or `NAME@alias`, or raise `InvalidInput` for what names one version."""
    parsed = Ref.parse(ref.ref if isinstance(ref, Version) else ref)
    if parsed.number:
        raise InvalidInput(
            f"{parsed} is a fixed version and never changes; pass the name {parsed.name}, or "
            f"{parsed.name}@ALIAS"
        )
    return str(parsed)


class NewsStream:
    """The responses of `WatchVersions`, across restarts and forks. It has no thread of its own."""

    def __init__(self, session: Session, ref: str, after_number: int | None = None) -> None:
        self._session = session
        self._request = pb.WatchVersionsRequest(ref=ref, after_number=after_number)
        self._call: WaitingCall | None = None
        self._closed = threading.Event()
        self._failures = 0

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set() or self._session.is_closed

    def open(self) -> pb.WatchVersionsResponse:
        """Return the first response, or raise as any call does when the server is away."""

        def attempt() -> pb.WatchVersionsResponse:
            while (response := self._receive(math.inf)) is None:
                pass
            return response

        return self._session.connection.retrying(attempt)

    def next(self, deadline: float = math.inf) -> pb.WatchVersionsResponse | None:
        """Wait for a response, and for a server that is away. None: closed, or out of time."""
        while not self.is_closed and time.monotonic() < deadline:
            try:
                if (response := self._receive(deadline)) is not None:
                    self._failures = 0
                    return response
            except DeadlineExceeded:
                continue
            except Unavailable as error:
                self.pause(error, deadline)
            except InvalidInput:
                if not self.is_closed:
                    raise
        return None

    def pause(self, error: Unavailable, deadline: float) -> None:
        """Wait a little for a server that is away, and say so once if it stays away."""
        self._failures += 1
        if self._failures == 5 and not self.is_closed:
            log.warning("waiting for the server, to keep watching %s: %s", self._request.ref, error)
        pause_s = min(0.05 * 2 ** min(self._failures, 8), _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
        self._closed.wait(min(pause_s, deadline - time.monotonic()))

    def hang_up(self) -> None:
        """End the present call. The next response begins another, from now."""
        self._request.cursor = ""
        self._end_call()

    def close(self) -> None:
        self._closed.set()
        self._end_call()

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call:
            call.cancel()

    def _receive(self, deadline: float) -> pb.WatchVersionsResponse | None:
        call, response = self._call, None
        try:
            if call is None:
                timeout_s = min(deadline - time.monotonic(), _LONGEST_CALL_S)
                call = self._call = WaitingCall(
                    self._session.connection,
                    _METHOD,
                    self._request,
                    pb.WatchVersionsResponse,
                    timeout_s,
                )
            response = None if self._closed.is_set() else call.next()
        finally:
            if response is None:
                self._end_call()
        if response is not None:
            self._request.cursor = response.cursor
        return response


class Watch(Iterator[Version]):
    """The iterator that `Loft.watch` returns. It ends when it or its client is closed."""

    def __init__(self, session: Session, ref: str, after: int | Version | None) -> None:
        number = after.number if isinstance(after, Version) else after
        number = None if number is None else whole_number(number, "`after`")
        self._news = NewsStream(session, watchable(ref), number)
        self._arrived = deque(self._news.open().versions)

    def __next__(self) -> Version:
        while not self._arrived and (response := self._news.next()) is not None:
            self._arrived += response.versions
        if self._news.is_closed:
            raise StopIteration
        return decode_version(self._arrived.popleft())

    def close(self) -> None:
        """End the watch. A thread that is waiting for the next version stops iterating."""
        self._news.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def watch(session: Session, ref: str, after: int | Version | None) -> Watch:
    return Watch(session, ref, after)
