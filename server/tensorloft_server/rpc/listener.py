"""The gRPC server: its port, threads, services, health and reflection."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorloft._core.errors import Conflict
from tensorloft._core.files import read_pem
from tensorloft._core.limits import MIB, REQUEST_BYTES
from tensorloft._core.protocol import CLIENT_PING_MS, KEEPALIVE_MS
from tensorloft._core.settings import Settings
from tensorloft_server.access import handlers as access
from tensorloft_server.access.calls import RpcService
from tensorloft_server.admin import handlers as admin
from tensorloft_server.boards import handlers as boards
from tensorloft_server.boards.determined import handlers as determined
from tensorloft_server.domains import Domains
from tensorloft_server.programs import handlers as programs
from tensorloft_server.rpc.admission import SLOTS, WATCHES, Admission
from tensorloft_server.rpc.guard import Guard
from tensorloft_server.rpc.watchers import Watchers
from tensorloft_server.runs import handlers as runs
from tensorloft_server.runs.records import handlers as records
from tensorloft_server.runtime.endpoints import join_address
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.trees import handlers as trees
from tensorloft_server.trees import upload_handlers, watch_handlers
from tensorloft_server.webhooks import handlers as webhooks

# The spare ones answer health checks, and refuse the calls that find no slot.
_THREADS: Final = sum(SLOTS.values()) + 32
_WINDOW_BYTES: Final = 4 * MIB
_OPTIONS: Final = (
    ("grpc.so_reuseport", 0),  # A second server would otherwise share the port silently.
    ("grpc.max_receive_message_length", REQUEST_BYTES.maximum),
    # Left to grow its windows, gRPC buffers uploads by the hundred megabytes when the disk lags.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.max_frame_size", _WINDOW_BYTES),
    # After a restart every watcher calls at once, and gRPC would cancel calls past 1,000 at random.
    ("grpc.server.max_pending_requests", WATCHES + _THREADS),
    ("grpc.server.max_pending_requests_hard_limit", WATCHES + _THREADS),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", CLIENT_PING_MS // 2),
)


def all_services(domains: Domains) -> list[RpcService]:
    return [
        *access.services(domains.access),
        *webhooks.services(domains.webhooks),
        *runs.services(domains.runs),
        *records.services(domains.records),
        *trees.services(domains.trees),
        *upload_handlers.services(domains.trees),
        *watch_handlers.services(domains.watches, domains.patches),
        *programs.services(domains.programs),
        *admin.services(domains.admin),
        *boards.services(domains.boards),
        *determined.services(domains.runtime, domains.access, domains.runs, domains.boards),
    ]


class RpcListener:
    """The gRPC port, which binds when it is made and answers from `start`."""

    def __init__(self, settings: Settings) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "rpc")
        self._server = grpc.server(
            self._threads, options=_OPTIONS, maximum_concurrent_rpcs=_THREADS
        )
        self._health = health.HealthServicer()
        self._admission = Admission(settings.stall_timeout_s)
        self._monitor: Periodic | None = None
        self._watchers: Watchers | None = None
        address = join_address(settings.host, settings.port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = read_pem(settings.tls_key), read_pem(settings.tls_cert)
                credentials = grpc.ssl_server_credentials([pair])
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Conflict(
                f"cannot listen for gRPC on {address}: the port is in use, or the address does not "
                "belong to this machine. Stop the program that uses the port, or choose another "
                "port with --port"
            ) from None

    def start(self, domains: Domains) -> None:
        services = all_services(domains)
        names = [each.descriptor.full_name for each in services]
        descriptor: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
        reflection_service = RpcService(
            descriptor,
            reflection.ReflectionServicer([*names, health.SERVICE_NAME, reflection.SERVICE_NAME]),
            public={"ServerReflectionInfo"},
        )
        self._watchers = Watchers(domains.runtime)
        self._watchers.start()
        guard = Guard(domains.access, self._admission, self._watchers)
        self._server.add_generic_rpc_handlers(
            [*map(guard.handlers, [*services, reflection_service])]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reported = None

        def watch() -> None:
            nonlocal reported
            self._admission.end_stalled()
            reply = health_pb2.HealthCheckResponse
            status = reply.SERVING if domains.runtime.readiness.is_ready() else reply.NOT_SERVING
            if status != reported:
                reported = status
                for name in health.OVERALL_HEALTH, *names:
                    self._health.set(name, status)

        watch()
        self._monitor = Periodic("watching calls", 0.5, watch)
        self._monitor.start()
        self._server.start()

    def stop(self, grace_s: float) -> None:
        if self._monitor:
            self._monitor.stop()
        self._health.enter_graceful_shutdown()
        self._server.stop(grace_s).wait()
        self._threads.shutdown(cancel_futures=True)
        if self._watchers:
            self._watchers.stop()
