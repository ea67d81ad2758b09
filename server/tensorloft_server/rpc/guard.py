"""What surrounds every handler: a slot in the server, a caller, and one error translation."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Final
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tensorloft._core.errors import (
    REASON_TRAILER,
    InternalError,
    InvalidInput,
    TensorloftError,
    Unavailable,
    wire_error,
)
from tensorloft._core.protocol import IDENTITY_HEADER, WORKSPACE_HEADER
from tensorloft_server.access.calls import RpcService, current_caller, principal
from tensorloft_server.access.service import Access
from tensorloft_server.rpc.admission import Admission, Slot
from tensorloft_server.rpc.watchers import Watcher, Watchers
from tensorloft_server.runtime import metrics, request_ids
from tensorloft_server.runtime.feeds import Wait, map_news

log = logging.getLogger(__name__)

# The last three are where clients written for Determined put their token.
_TOKEN_HEADERS: Final = (
    "authorization",
    "x-user-token",
    "grpcgateway-authorization",
    "x-allocation-token",
)
# gRPC percent-encodes the text, and replaces a status whose trailers pass 8 KiB.
_ERROR_TEXT_BYTES: Final = 2000
_RECEIVED: Final = metrics.GRPC_BYTES.labels("received")
_SENT: Final = metrics.GRPC_BYTES.labels("sent")


class Guard:
    """Wraps each handler in admission, authentication, metrics and error translation."""

    def __init__(self, access: Access, admission: Admission, watchers: Watchers) -> None:
        self._access = access
        self._admission = admission
        self._watchers = watchers

    def handlers(self, service: RpcService) -> grpc.GenericRpcHandler:
        served = [each for each in service.descriptor.methods if not each.GetOptions().deprecated]
        methods = {each.name: self._handler(service, each) for each in served}
        return grpc.method_handlers_generic_handler(service.descriptor.full_name, methods)

    def _handler(self, service: RpcService, method: MethodDescriptor) -> Any:
        behaviour = getattr(service.servicer, method.name)
        request_class = GetMessageClass(method.input_type)

        def parse(data: bytes) -> Any:
            try:
                return data if method.name in service.unparsed else request_class.FromString(data)
            except DecodeError:
                raise InvalidInput(
                    f"the request is not a valid {method.input_type.full_name}"
                ) from None

        def invoke(messages: Iterator[bytes], slot: Slot) -> Any:
            requests = map(parse, _received(messages, slot))
            request = requests if method.client_streaming else next(requests, None)
            if request is None:
                raise InvalidInput(
                    f"the call ended before its {method.input_type.full_name} was sent"
                )
            return behaviour(request, slot.context)

        def answer(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with self._call(service, method, Slot(context)) as slot:
                response = _serialised(invoke(messages, slot))
            self._watchers.poll_soon()
            return response

        def stream(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._call(service, method, Slot(context)) as slot:
                for response in map(_serialised, invoke(messages, slot)):
                    with slot.waiting():
                        yield response

        def watched(messages: Iterator[bytes], slot: Slot) -> Generator[bytes | Wait, None, None]:
            with (
                self._call(service, method, slot),
                self._admission.watching(current_caller().user_id),
            ):
                for response in map_news(_serialised, invoke(messages, slot)):
                    with nullcontext() if isinstance(response, Wait) else slot.waiting():
                        yield response

        def watch(
            messages: Iterator[bytes],
            context: grpc.ServicerContext,
            send: Callable[[bytes | None], None],
        ) -> None:
            slot = Slot(context)
            self._watchers.add(Watcher(slot, watched(messages, slot), send))

        # On the wire one request is a stream of one. Taking it so keeps the wait for it in here.
        if method.name in service.watches:
            # The call outlives this handler, and so leaves `maximum_concurrent_rpcs` as well.
            watch.experimental_non_blocking = True  # type: ignore[attr-defined]
            return grpc.stream_stream_rpc_method_handler(watch)
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(answer)

    @contextmanager
    def _call(self, service: RpcService, method: MethodDescriptor, slot: Slot) -> Iterator[Slot]:
        started, outcome, context = time.perf_counter(), "OK", slot.context
        metadata = {key: str(value) for key, value in context.invocation_metadata()}
        request_id = request_ids.begin_request(metadata.get(request_ids.REQUEST_ID_HEADER, ""))
        kind = "stream" if method.client_streaming or method.server_streaming else "call"
        kind = "watch" if method.name in service.watches else kind
        try:
            with self._admission.holding(slot, kind):
                public = method.name in service.public
                principal.set(None if public else self._principal(service, metadata, context))
                yield slot
        except (GeneratorExit, grpc.RpcError):
            outcome = "CANCELLED"
            raise
        except Exception as error:
            answer = _answer_to(error, method.name, request_id)
            outcome = wire_error(answer).reason
            _abort(context, answer)
        finally:
            principal.set(None)
            outcome = "STALLED" if slot.stalled else outcome
            metrics.record_request("grpc", method.full_name, outcome, time.perf_counter() - started)

    def _principal(
        self, service: RpcService, metadata: Mapping[str, str], context: grpc.ServicerContext
    ) -> object:
        header = next((metadata[name] for name in _TOKEN_HEADERS if name in metadata), "")
        scheme, _, rest = header.strip().partition(" ")
        token = rest.strip() if scheme.lower() == "bearer" else None
        if service.authenticate:
            return service.authenticate(token)
        workspace = unquote(metadata.get(WORKSPACE_HEADER, "")) or None
        caller = self._access.authenticate(token, workspace, metadata.get(IDENTITY_HEADER, ""))
        if workspace and IDENTITY_HEADER not in metadata:
            context.set_trailing_metadata(((IDENTITY_HEADER, caller.workspace_identity),))
        return caller


def _answer_to(error: Exception, method: str, request_id: str) -> TensorloftError:
    """Return what the caller is told. A failure that is the server's own is logged."""
    if isinstance(error, TensorloftError):
        return error
    if isinstance(error, MemoryError):
        lack = "memory"
    elif isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        lack = "memory or threads"
    else:
        log.error("%s failed", method, exc_info=error)
        return InternalError(f"the server failed; see request {request_id} in the server's log")
    log.warning("%s ran out of %s", method, lack)
    return Unavailable(f"the server ran out of {lack}; try again, or give the server more {lack}")


def _received(messages: Iterator[bytes], slot: Slot) -> Iterator[bytes]:
    while True:
        with slot.waiting():
            message = next(messages, None)
        if message is None:
            return
        _RECEIVED.inc(len(message))
        yield message


def _serialised(response: Message | bytes) -> bytes:
    data = response if isinstance(response, bytes) else response.SerializeToString()
    _SENT.inc(len(data))
    return data


def _abort(context: grpc.ServicerContext, error: TensorloftError) -> None:
    wire = wire_error(error)
    text = str(error).encode(errors="replace")[:_ERROR_TEXT_BYTES].decode(errors="ignore")
    context.set_trailing_metadata(
        (
            (REASON_TRAILER, wire.reason),
            (request_ids.REQUEST_ID_HEADER, request_ids.request_id.get()),
        )
    )
    context.abort(grpc.StatusCode[wire.grpc_status], text)
