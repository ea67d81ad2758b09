"""The gRPC server: its port, threads, services, health and reflection."""

from concurrent.futures import ThreadPoolExecutor
from typing import Final

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tensorloft._connection import KEEPALIVE_MS
from tensorloft._errors import Conflict
from tensorloft._limits import REQUEST_BYTES
from tensorloft._settings import Settings
from tensorloft_server.access import handlers as access
from tensorloft_server.access.calls import RpcService
from tensorloft_server.boards import handlers as boards
from tensorloft_server.boards.determined import handlers as determined
from tensorloft_server.domains import Domains
from tensorloft_server.programs import handlers as programs
from tensorloft_server.rpc.guard import Guard
from tensorloft_server.runs import handlers as runs
from tensorloft_server.runtime import join_address
from tensorloft_server.trees import handlers as trees

_THREADS: Final = 256
# Streams can last, so they leave threads for health checks and other short calls.
_MOST_STREAMS: Final = 160
_OPTIONS: Final = (
    ("grpc.so_reuseport", 0),  # A second server would otherwise share the port silently.
    ("grpc.max_receive_message_length", REQUEST_BYTES.maximum),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 4),
)


def all_services(domains: Domains) -> list[RpcService]:
    return [
        *access.services(domains.access),
        *runs.services(domains.runs),
        *trees.services(domains.trees),
        *programs.services(domains.programs),
        *boards.services(domains.boards),
        *determined.services(domains.runtime, domains.access, domains.runs, domains.boards),
    ]


class RpcListener:
    """Binds when it is made, and answers from `start`."""

    def __init__(self, settings: Settings) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "rpc")
        self._server = grpc.server(
            self._threads, options=_OPTIONS, maximum_concurrent_rpcs=_THREADS
        )
        self._health = health.HealthServicer()
        address = join_address(settings.host, settings.port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                credentials = grpc.ssl_server_credentials([pair])
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Conflict(
                f"cannot listen for gRPC on {address}: the port is in use, or the address is not "
                "this machine's. Stop what uses it, or choose another with --port"
            ) from None

    def start(self, domains: Domains) -> None:
        guard = Guard(domains.access, _MOST_STREAMS)
        services = all_services(domains)
        self._server.add_generic_rpc_handlers([guard.handlers(each) for each in services])
        names = [each.descriptor.full_name for each in services]
        for name in names:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self._server.start()

    def stop(self, grace_s: float) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace_s).wait()
        self._threads.shutdown(cancel_futures=True)
