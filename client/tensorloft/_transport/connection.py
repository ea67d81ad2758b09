"""The calls behind every stub: credentials, deadlines, retries, failover and typed errors."""

import copy
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Final, TypeVar, cast
from urllib.parse import quote

import grpc

from tensorloft._core import errors as _errors
from tensorloft._core.backoff import Backoff
from tensorloft._core.errors import (
    DeadlineExceeded,
    InvalidInput,
    TensorloftError,
    Unauthenticated,
    Unavailable,
)
from tensorloft._core.protocol import IDENTITY_HEADER, WORKSPACE_HEADER
from tensorloft._transport.channels import Channels
from tensorloft._transport.credentials import Credentials
from tensorloft._transport.forks import GRACE_S, inside_grpc, open_stream

T = TypeVar("T")

_UNARY_TIMEOUT_S: Final = 120.0
_UNREACHABLE: Final = "cannot reach a Tensorloft server at"
_AFTER_RETRY: Final = "An earlier try of this call got no answer."
_AFTER_FORK_S: Final = 0.1
_GAVE_UP: Final = "_retries_are_spent"
OFFLINE: Final = (
    "this client is offline (offline=True, or TENSORLOFT_OFFLINE), so it can log and save but "
    "cannot ask the server anything; on a machine that can reach the server, run `tensorloft "
    "upload` and then read the data"
)
_FOR_REASON: Final = {wire.reason: kind for kind, wire in _errors.WIRE_ERRORS.items()}


def new_request_id() -> str:
    """Return an id for one logical call, which lets the server recognise a retry of it."""
    return uuid.uuid4().hex


@contextmanager
def done_if_retried(kind: type[TensorloftError]) -> Iterator[None]:
    """Take `kind` for success where it is what a removal says when its first reply was lost."""
    try:
        yield
    except kind as error:
        if not was_retried(error):
            raise


def was_retried(error: TensorloftError) -> bool:
    return _AFTER_RETRY in getattr(error, "__notes__", ())


class Connection:
    """Stands in for a `grpc.Channel`, so generated stubs work on it. Safe to share by threads.

    A stub's methods take a request (or an iterable of them) and optionally `timeout`, and raise
    `TensorloftError`. Unary calls have a default deadline and are retried on `Unavailable`, so
    each must be idempotent or carry a request id. A response stream is retried until its first
    message, and cancelled when its iterator is closed. A request stream can be read only once:
    wrap the whole attempt in `retrying`.
    """

    def __init__(
        self, credentials: Credentials, workspace: str | None, retry_s: float, offline: bool = False
    ) -> None:
        self.credentials = credentials
        self.workspace = workspace
        self.retry_s = retry_s
        self.offline = offline
        self.identities: dict[str, str] = {}
        """By name, the workspace that each meant when this client first used it."""
        self._channels = Channels(credentials, retry_s)
        self._addresses = deque(credentials.addresses or ["offline"])
        """The first is the one to try next."""
        self._stubs: dict[object, Any] = {}

    def with_options(
        self, workspace: str | None, retry_s: float, identity: str | None = None
    ) -> "Connection":
        """Return a connection over the same channels, to the workspace with `identity` if given."""
        other = copy.copy(self)
        other.workspace, other.retry_s, other._stubs = workspace, retry_s, {}
        if identity is not None:
            other.identities = {workspace or "": identity} if identity else {}
        return other

    @property
    def identity(self) -> str:
        """That of its workspace, or "" until the server has told it."""
        return self.identities.get(self.workspace or "", "")

    @property
    def address(self) -> str:
        """The server that the next call goes to."""
        return self._addresses[0]

    def stub(self, kind: Callable[[grpc.Channel], T]) -> T:
        if kind not in self._stubs:
            self._stubs[kind] = kind(cast(grpc.Channel, self))
        return cast(T, self._stubs[kind])

    @property
    def is_closed(self) -> bool:
        return self._channels.is_closed

    def backoff(self) -> Backoff:
        """Return the pauses with which to wait `retry_s` for a server to come back."""
        return Backoff(self.retry_s, first_s=0.1, longest_s=0.8)

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it stops raising `Unavailable`, or `retry_s` has gone on that."""
        backoff, failures, is_retry = self.backoff(), 0, False
        while True:
            try:
                return attempt()
            except _InterruptedByFork:
                time.sleep(_AFTER_FORK_S)
            except DeadlineExceeded:
                raise
            except Unavailable as error:
                # A retry inside `attempt` has already used the time.
                if self.offline or self.is_closed or hasattr(error, _GAVE_UP):
                    raise
                failures += 1
                # Every address gets its turn before any waiting.
                if not failures % len(self._addresses) and not backoff.pause():
                    setattr(error, _GAVE_UP, True)
                    raise
            except TensorloftError as error:
                if is_retry:
                    error.add_note(_AFTER_RETRY)
                raise
            is_retry = True

    def whole(self, method: Callable[[Any], Iterator[T]], request: Any) -> list[T]:
        """Return all the responses of a stream, which is asked for again if it is cut off."""
        return self.retrying(lambda: list(method(request)))

    def close(self) -> None:
        self._channels.close()

    def unary_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: Any, timeout: float | None = _UNARY_TIMEOUT_S) -> Any:
            return self.retrying(
                lambda: _Call(self, method, request).invoke("unary_unary", codecs, timeout)
            )

        return call

    def stream_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(requests: Iterable[Any], timeout: float | None = None) -> Any:
            return _Call(self, method, _Requests(requests)).invoke("stream_unary", codecs, timeout)

        return call

    def unary_stream(self, method: str, **codecs: Any) -> Callable[..., Iterator[Any]]:
        def call(request: Any, timeout: float | None = None) -> Iterator[Any]:
            def begin() -> tuple[Any, Iterator[Any]]:
                responses = _Call(self, method, request).receive("unary_stream", codecs, timeout)
                return next(responses, None), responses

            first, rest = self.retrying(begin)
            if first is not None:
                yield first
                yield from rest

        return call

    def stream_stream(self, method: str, **codecs: Any) -> Callable[..., Iterator[Any]]:
        def call(requests: Iterable[Any], timeout: float | None = None) -> Iterator[Any]:
            stream = _Call(self, method, _Requests(requests))
            return stream.receive("stream_stream", codecs, timeout)

        return call


class _InterruptedByFork(Unavailable):
    """The call stood in the way of a fork. Nothing is wrong with the server."""


class _Call:
    """One try of one RPC."""

    _thread = threading.local()

    def __init__(self, connection: Connection, method: str, request: Any) -> None:
        if connection.offline:
            raise Unavailable(OFFLINE)
        self._connection = connection
        self._channels = connection._channels
        self._method = method
        self._request = request
        self._address = connection.address
        self._key = self._channels.key_for(self._address, method)
        self._channel: grpc.Channel | None = None

    def invoke(self, shape: str, codecs: dict[str, Any], timeout: float | None) -> Any:
        metadata = []
        if token := self._connection.credentials.token:
            metadata.append(("authorization", f"Bearer {token}"))
        if workspace := self._connection.workspace:
            metadata.append((WORKSPACE_HEADER, quote(workspace, safe="", errors="replace")))
        if identity := self._connection.identity:
            metadata.append((IDENTITY_HEADER, identity))
        with self.inside_grpc():
            self._channel = self._channels.get(self._key)
            function = getattr(self._channel, shape)(self._method, **codecs)
            if identity or not workspace or shape.endswith("stream"):
                return function(self._request, timeout=timeout, metadata=metadata)
            response, call = function.with_call(self._request, timeout=timeout, metadata=metadata)
            self._learn_identity(call)
            return response

    def _learn_identity(self, call: grpc.Call) -> None:
        trailers = dict(cast(Iterable[tuple[str, str]], call.trailing_metadata() or ()))
        if (workspace := self._connection.workspace) and IDENTITY_HEADER in trailers:
            self._connection.identities.setdefault(workspace, trailers[IDENTITY_HEADER])

    def receive(self, shape: str, codecs: dict[str, Any], timeout: float | None) -> Iterator[Any]:
        responses, pid = self.invoke(shape, codecs, timeout), os.getpid()
        try:
            with open_stream():
                while True:
                    with self.inside_grpc(reads_on=True):
                        if (response := next(responses, None)) is None:
                            self._learn_identity(responses)
                    if response is None:
                        return
                    yield response
        finally:
            if pid == os.getpid():
                with self.inside_grpc(reads_on=True):
                    responses.cancel()

    @contextmanager
    def inside_grpc(self, *, reads_on: bool = False) -> Iterator[None]:
        # Forks wait twice as long for an upload each time that they have interrupted it, so that
        # even a long one ends. Other calls lose little by starting again.
        is_upload = isinstance(self._request, _Requests)
        grace_s = getattr(self._thread, "grace_s", GRACE_S) if is_upload else GRACE_S
        next_grace_s = GRACE_S
        try:
            interrupt = partial(self._channels.interrupt, self._key)
            with inside_grpc(interrupt, grace_s, reads_on=reads_on):
                yield
        except (grpc.RpcError, ValueError) as error:  # The second is for a closed channel.
            if self._channel and self._channels.was_interrupted(self._key, self._channel):
                next_grace_s = 2 * grace_s
                raise _InterruptedByFork("this process forked during the call; try again") from None
            if not isinstance(error, grpc.RpcError):
                raise
            raise self._failure(error) from None
        finally:
            if is_upload:
                self._thread.grace_s = next_grace_s

    def _failure(self, error: grpc.RpcError) -> BaseException:
        if isinstance(self._request, _Requests) and self._request.error:
            return self._request.error
        failure, credentials = _typed_error(error, self._address), self._connection.credentials
        if credentials.is_from_login and str(failure).startswith(_UNREACHABLE):
            failure = Unavailable(
                f"{failure}. That address comes from the saved login; run `tensorloft logout` to "
                "forget it"
            )
        if isinstance(failure, Unauthenticated) and credentials.is_token_left_behind:
            failure = Unauthenticated(
                f"{failure}. This client was pickled without its token; set TENSORLOFT_TOKEN in "
                "the workers, or connect with pickle_token=True"
            )
        if isinstance(failure, Unavailable) and self._address == self._connection.address:
            self._connection._addresses.rotate(-1)
        return failure


class _Requests(Iterator[Any]):
    """A request stream that keeps its own exception, which gRPC would log and replace.

    The stream then ends early but normally, so no handler may take its end for completeness.
    """

    def __init__(self, requests: Iterable[Any]) -> None:
        self._requests = iter(requests)
        self.error: Exception | None = None

    def __next__(self) -> Any:
        try:
            return next(self._requests)
        except StopIteration:
            raise
        except Exception as error:
            self.error = error
            raise StopIteration from None


def _typed_error(error: grpc.RpcError, address: str) -> TensorloftError:
    details, status = error.details() or "", error.code().name
    trailers = dict(cast(Iterable[tuple[str, str]], error.trailing_metadata() or ()))
    if kind := _FOR_REASON.get(trailers.get(_errors.REASON_TRAILER, "")):
        return kind(details)
    # With no reason, the status is from gRPC itself and not from one of our handlers.
    if status == "DEADLINE_EXCEEDED":
        return DeadlineExceeded(f"the server at {address} did not answer in time")
    if status == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return _errors.LimitExceeded(f"the request is too large; send it in parts ({details})")
    if status == "RESOURCE_EXHAUSTED":
        return Unavailable(f"the server at {address} is overloaded; try again ({details})")
    if status == "CANCELLED":
        return Unavailable(
            f"the call to {address} was cut off: it made no progress for too long, or the client "
            "or the server is shutting down"
        )
    if status == "UNIMPLEMENTED":
        return InvalidInput(
            f"the server at {address} does not support this call; upgrade the server ({details})"
        )
    if status == "INTERNAL" and "serializing" in details:
        return InvalidInput(f"a message to or from {address} is malformed ({details})")
    if re.search("(?i)ping timeout|keepalive|timed out|timeout occurred", details):
        return Unavailable(
            f"{_UNREACHABLE} {address}: it does not answer; check the network, and that the server "
            f"is not frozen ({details})"
        )
    if "handshake" in details.lower() or "verification" in details.lower():
        return Unavailable(
            f"cannot agree on TLS with {address}; check that the server uses TLS, that its "
            "certificate has that name, and that the CA file holds the authority that signed it "
            f"({details})"
        )
    return Unavailable(
        f"{_UNREACHABLE} {address}; check that it is running, that this is "
        f"its gRPC port, and whether it needs grpcs:// ({details})"
    )
