import signal
import stat
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.server import COMMAND


def refused(*arguments):
    done = subprocess.run([*COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_health_needs_no_token(server, workspace):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_only_the_owner_can_read_the_token(server):
    for name in "connection.json", "admin-token":
        assert stat.S_IMODE((server.data / name).stat().st_mode) == 0o600


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_the_token_outlasts_it(start_server, how):
    server = start_server()
    token = server.token
    assert server.stop(how) == 0
    assert not (server.data / "connection.json").exists()
    assert "Traceback" not in server.log()
    assert server.start().token == token


def test_a_taken_port_or_folder_is_named(server, tmp_path):
    assert "--port" in refused("--data", tmp_path, "--port", server.port, "--http-port", 0)
    assert "--http-port" in refused(
        "--data", tmp_path, "--port", 0, "--http-port", server.http_port
    )
    assert "in use" in refused("--data", server.data, "--port", 0, "--http-port", 0)
    assert (server.data / "connection.json").exists()
