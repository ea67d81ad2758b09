"""What surrounds every handler: a place in the server, a caller, and one error translation."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Final
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tensorloft._connection import WORKSPACE_HEADER
from tensorloft._errors import (
    REASON_TRAILER,
    InternalError,
    InvalidInput,
    TensorloftError,
    Unavailable,
    wire_error,
)
from tensorloft_server import logs
from tensorloft_server.access.calls import RpcService, principal
from tensorloft_server.access.service import Access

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
_HANDLER_FOR_STREAMING: Final[Mapping[tuple[bool, bool], Callable[..., Any]]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class Guard:
    def __init__(self, access: Access, most_streams: int) -> None:
        self._access = access
        self._streams = threading.Semaphore(most_streams)

    def handlers(self, service: RpcService) -> grpc.GenericRpcHandler:
        methods = {each.name: self._handler(service, each) for each in service.descriptor.methods}
        return grpc.method_handlers_generic_handler(service.descriptor.full_name, methods)

    def _handler(self, service: RpcService, method: MethodDescriptor) -> Any:
        behaviour = getattr(service.servicer, method.name)
        request_class = GetMessageClass(method.input_type)

        def parse(data: bytes) -> Any:
            try:
                return data if method.name in service.unparsed else request_class.FromString(data)
            except DecodeError:
                raise InvalidInput(f"the request is not a {method.input_type.full_name}") from None

        def invoke(request: Any, context: grpc.ServicerContext) -> Any:
            parsed = map(parse, request) if method.client_streaming else parse(request)
            return behaviour(parsed, context)

        def answer(request: Any, context: grpc.ServicerContext) -> bytes:
            with self._call(service, method, context):
                return _serialised(invoke(request, context))

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._call(service, method, context):
                yield from map(_serialised, invoke(request, context))

        make = _HANDLER_FOR_STREAMING[method.client_streaming, method.server_streaming]
        return make(stream if method.server_streaming else answer)

    @contextmanager
    def _call(
        self, service: RpcService, method: MethodDescriptor, context: grpc.ServicerContext
    ) -> Iterator[None]:
        started, outcome = time.perf_counter(), "OK"
        request_id = logs.begin_request()
        try:
            with ExitStack() as held:
                principal.set(self._principal(service, method, context))
                if method.client_streaming or method.server_streaming:
                    if not self._streams.acquire(blocking=False):
                        raise Unavailable("the server has too many open streams; try again")
                    held.callback(self._streams.release)
                yield
        except (GeneratorExit, grpc.RpcError):
            outcome = "CANCELLED"
            raise
        except TensorloftError as error:
            outcome = wire_error(error).reason
            _abort(context, error)
        except Exception:
            outcome = "INTERNAL"
            log.exception("%s failed", method.name)
            _abort(
                context, InternalError(f"the server failed; see request {request_id} in its log")
            )
        finally:
            principal.set(None)
            log.debug(
                "%s %s in %.1f ms", method.name, outcome, (time.perf_counter() - started) * 1e3
            )

    def _principal(
        self, service: RpcService, method: MethodDescriptor, context: grpc.ServicerContext
    ) -> object:
        if method.name in service.public:
            return None
        metadata = {key: str(value) for key, value in context.invocation_metadata()}
        header = next((metadata[name] for name in _TOKEN_HEADERS if name in metadata), "")
        scheme, _, rest = header.strip().partition(" ")
        token = rest.strip() if scheme.lower() == "bearer" else None
        if service.authenticate:
            return service.authenticate(token)
        return self._access.authenticate(token, unquote(metadata.get(WORKSPACE_HEADER, "")) or None)


def _serialised(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def _abort(context: grpc.ServicerContext, error: TensorloftError) -> None:
    wire = wire_error(error)
    text = str(error).encode(errors="replace")[:_ERROR_TEXT_BYTES].decode(errors="ignore")
    context.set_trailing_metadata(((REASON_TRAILER, wire.reason),))
    context.abort(grpc.StatusCode[wire.grpc_status], text)
