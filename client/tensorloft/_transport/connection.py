"""The channel behind every stub: credentials, deadlines, retries, failover and typed errors."""

import itertools
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Final, TypeVar, cast
from urllib.parse import quote

import grpc

from tensorloft._core import errors as _errors
from tensorloft._core.errors import DeadlineExceeded, InvalidInput, TensorloftError, Unavailable
from tensorloft._core.files import read_pem
from tensorloft._core.protocol import KEEPALIVE_MS, WORKSPACE_HEADER
from tensorloft._transport.credentials import Credentials

T = TypeVar("T")

_UNARY_TIMEOUT_S: Final = 120.0
_UNREACHABLE: Final = "cannot reach a Tensorloft server at"
_AFTER_RETRY: Final = "An earlier try of this call got no answer."
# These take turns on channels of their own, where a stream's reader is not woken by another thread.
_BULK_METHODS: Final = ("/ReadBlob", "/UploadPieces")
_BULK_CHANNELS: Final = 2
_BULK_OPTIONS: Final = (("SingleThreadedUnaryStream", 1),)
_CHANNEL_OPTIONS: Final = (
    ("grpc.enable_http_proxy", 0),  # `http_proxy` would capture even a loopback address.
    ("grpc.enable_retries", 0),  # Ours are below; gRPC's would buffer what is uploaded.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # In fact how long connecting may take.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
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

    def __init__(self, credentials: Credentials, workspace: str | None, retry_s: float) -> None:
        self.credentials = credentials
        self.workspace = workspace
        self.retry_s = retry_s
        self._metadata: tuple[tuple[str, str], ...] = ()
        if credentials.token:
            self._metadata += (("authorization", f"Bearer {credentials.token}"),)
        if workspace:
            self._metadata += ((WORKSPACE_HEADER, quote(workspace, safe="", errors="replace")),)
        self._tls = _tls_credentials(credentials)
        self._options: list[tuple[str, Any]] = [*_CHANNEL_OPTIONS]
        if credentials.tls_name:
            self._options.append(("grpc.ssl_target_name_override", credentials.tls_name))
        self._preferred = credentials.addresses[0]
        self._stubs: dict[object, Any] = {}
        self._closed = False
        self._forget_channels()

    @property
    def address(self) -> str:
        """The server that the next call goes to."""
        return self._preferred

    def stub(self, kind: Callable[[grpc.Channel], T]) -> T:
        if kind not in self._stubs:
            self._stubs[kind] = kind(cast(grpc.Channel, self))
        return cast(T, self._stubs[kind])

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it stops raising `Unavailable`, or `retry_s` has gone on that."""
        give_up_at, failures = None, 0
        while True:
            try:
                return attempt()
            except DeadlineExceeded:
                raise
            except Unavailable:
                give_up_at = give_up_at or time.monotonic() + self.retry_s
                failures += 1
                rounds, rest = divmod(failures, len(self.credentials.addresses))
                if rest:
                    continue  # Every address gets its turn before any waiting.
                left_s = give_up_at - time.monotonic()
                if self._closed or left_s <= 0:
                    raise
                time.sleep(min(left_s, random.uniform(0.5, 1) * 0.05 * 2 ** min(rounds, 4)))
            except TensorloftError as error:
                if failures:
                    error.add_note(_AFTER_RETRY)
                raise

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            with self._lock:
                for channel in self._channels.values():
                    channel.close()
                self._channels.clear()

    def unary_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: Any, timeout: float | None = _UNARY_TIMEOUT_S) -> Any:
            return self.retrying(
                partial(self._request, "unary_unary", method, codecs, request, timeout)
            )

        return call

    def stream_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(requests: Iterable[Any], timeout: float | None = None) -> Any:
            return self._request("stream_unary", method, codecs, _Requests(requests), timeout)

        return call

    def unary_stream(self, method: str, **codecs: Any) -> Callable[..., Iterator[Any]]:
        def call(request: Any, timeout: float | None = None) -> Iterator[Any]:
            def begin() -> tuple[Any, Iterator[Any]]:
                responses = self._receive("unary_stream", method, codecs, request, timeout)
                return next(responses, None), responses

            first, rest = self.retrying(begin)
            if first is not None:
                yield first
                yield from rest

        return call

    def stream_stream(self, method: str, **codecs: Any) -> Callable[..., Iterator[Any]]:
        def call(requests: Iterable[Any], timeout: float | None = None) -> Iterator[Any]:
            return self._receive("stream_stream", method, codecs, _Requests(requests), timeout)

        return call

    def _request(
        self, shape: str, method: str, codecs: dict[str, Any], request: Any, timeout: float | None
    ) -> Any:
        address = self._preferred
        try:
            invoke = getattr(self._channel(address, method), shape)(method, **codecs)
            return invoke(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._failure(error, address, request) from None

    def _receive(
        self, shape: str, method: str, codecs: dict[str, Any], request: Any, timeout: float | None
    ) -> Iterator[Any]:
        address = self._preferred
        invoke = getattr(self._channel(address, method), shape)(method, **codecs)
        responses = invoke(request, timeout=timeout, metadata=self._metadata)
        try:
            yield from responses
        except grpc.RpcError as error:
            raise self._failure(error, address, request) from None
        finally:
            responses.cancel()

    def _failure(self, error: grpc.RpcError, address: str, request: Any) -> BaseException:
        if isinstance(request, _Requests) and request.error:
            return request.error
        failure = _typed_error(error, address)
        if self.credentials.is_from_login and str(failure).startswith(_UNREACHABLE):
            failure = Unavailable(
                f"{failure}. That is the saved login's, which `tensorloft logout` forgets"
            )
        if isinstance(failure, Unavailable) and address == self._preferred:
            addresses = self.credentials.addresses
            self._preferred = addresses[(addresses.index(address) + 1) % len(addresses)]
        return failure

    def _channel(self, address: str, method: str) -> grpc.Channel:
        if self._pid != os.getpid():
            self._forget_channels()  # A channel does not survive a fork.
        with self._lock:
            if self._closed:
                raise InvalidInput("this connection is closed; call tensorloft.connect() again")
            is_bulk = method.endswith(_BULK_METHODS)
            key = address, next(self._turns) if is_bulk else 0
            if key not in self._channels:
                options = [*self._options, *(_BULK_OPTIONS if is_bulk else ())]
                self._channels[key] = (
                    grpc.secure_channel(address, self._tls, options)
                    if self._tls
                    else grpc.insecure_channel(address, options)
                )
            return self._channels[key]

    def _forget_channels(self) -> None:
        self._lock = threading.Lock()
        self._channels: dict[tuple[str, int], grpc.Channel] = {}
        self._turns = itertools.cycle(range(1, _BULK_CHANNELS + 1))
        self._pid = os.getpid()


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


def _tls_credentials(credentials: Credentials) -> grpc.ChannelCredentials | None:
    if not credentials.tls:
        return None
    try:
        roots = read_pem(credentials.ca_file) if credentials.ca_file else None
    except OSError as error:
        raise InvalidInput(f"cannot read the CA file: {error}") from None
    if roots is not None and b"-----BEGIN CERTIFICATE-----" not in roots:
        raise InvalidInput(f"the CA file {credentials.ca_file} holds no PEM certificate")
    return grpc.ssl_channel_credentials(roots)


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
            f"the call to {address} was cut off: it stood still too long, or one side is stopping"
        )
    if status == "UNIMPLEMENTED":
        return InvalidInput(f"the server at {address} lacks this call; upgrade it ({details})")
    if status == "INTERNAL" and "serializing" in details:
        return InvalidInput(f"a message to or from {address} is malformed ({details})")
    if "handshake" in details.lower() or "verification" in details.lower():
        return Unavailable(
            f"cannot agree on TLS with {address}; check that it uses TLS, that its certificate "
            f"has that name, and that the CA file vouches for it ({details})"
        )
    return Unavailable(
        f"{_UNREACHABLE} {address}; check that it is running, that this is "
        f"its gRPC port, and whether it needs grpcs:// ({details})"
    )
