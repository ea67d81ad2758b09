"""The life of the server process, and what it shows an operator."""

import json
import os
import signal
import stat

import click
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import tensorloft
from tensorloft._cli.serve import serve_command
from tensorloft.proto.v1 import trees_pb2, trees_pb2_grpc
from tests.deploy.usage import refused
from tests.support.server import wait_for
from tests.support.services import fetch, free_port


def health(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.ServingStatus.Name(reply.status)


def settings_for(*arguments):
    return serve_command.make_context("serve", list(arguments)).params


def test_health_needs_no_token(server):
    assert health(server) == "SERVING"
    assert fetch(f"{server.http}/healthz")[0] == fetch(f"{server.http}/readyz")[0] == 200


def test_only_the_owner_can_read_the_token(server):
    for name in "connection.json", "admin-token":
        assert stat.S_IMODE((server.data / name).stat().st_mode) == 0o600


def test_a_signal_stops_it_cleanly_and_the_token_outlasts_it_and_an_editor(start_server):
    server = start_server()
    token = server.token
    assert server.stop(signal.SIGINT) == 0
    assert not (server.data / "connection.json").exists()
    (server.data / "admin-token").write_text(f"{token} \r\n\r\n", "utf-8-sig")
    assert server.start().token == token
    assert server.stop(signal.SIGTERM) == 0
    assert "Traceback" not in server.log()
    assert "without TLS" not in server.log()


def test_a_taken_port_or_folder_is_named(server, tmp_path):
    assert "--port" in refused(tmp_path, "--port", server.port)
    assert "--http-port" in refused(tmp_path, "--http-port", server.http_port)
    assert "in use" in refused(server.data)
    assert (server.data / "connection.json").exists()


def test_a_database_that_is_down_is_named_without_its_password(tmp_path):
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/loft"
    complaint = refused(tmp_path, "--database", url)
    assert "Connection refused" in complaint
    assert "hunter2" not in complaint


def test_a_draining_server_is_not_ready_but_still_serves(start_server):
    server = start_server("--drain-s", 600, "--host", "0.0.0.0")
    assert "without TLS" in server.log()
    server.process.terminate()
    wait_for(lambda: health(server) == "NOT_SERVING")
    status, body = fetch(f"{server.http}/readyz")
    assert (status, json.loads(body)["problems"]) == (503, ["stopping"])
    with server.connect() as loft:
        assert loft.trees() == []
    assert server.stop() == -signal.SIGTERM  # The second signal does not wait.


def test_metrics_count_calls_and_need_a_token(server, loft):
    def missing_versions():
        text = fetch(f"{server.http}/metrics", server.token)[1].decode()
        method = "tensorloft.v1.TreeService.GetTreeDef"
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.labels == {"listener": "grpc", "method": method, "outcome": "NOT_FOUND"}
        )

    before = missing_versions()
    with pytest.raises(tensorloft.NotFound):
        loft._session.connection.stub(trees_pb2_grpc.TreeServiceStub).GetTreeDef(
            trees_pb2.GetTreeDefRequest(ref="nothing")
        )
    assert missing_versions() == before + 1
    assert fetch(f"{server.http}/metrics")[0] == 401


def test_json_logs_carry_the_id_that_the_caller_sees(start_server):
    server = start_server("--log-format", "json", "--log-level", "debug")
    fetch(f"{server.http}/healthz", **{"X-Request-Id": "from-the-proxy"})
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        trees_pb2_grpc.TreeServiceStub(channel).ListTrees(trees_pb2.ListTreesRequest())
    server.stop()
    lines = {each.get("request_id"): each for each in map(json.loads, server.log().splitlines())}
    assert lines["from-the-proxy"]["method"] == "/healthz"
    assert lines[dict(caught.value.trailing_metadata())["x-request-id"]]["outcome"] == (
        "UNAUTHENTICATED"
    )
    assert server.token not in server.log()


def test_a_dead_proxy_in_the_environment_is_not_used(server, cli):
    proxy = f"http://127.0.0.1:{free_port()}"
    names = "http_proxy", "https_proxy", "grpc_proxy"
    listing = cli("ls", "--json", env={**dict.fromkeys(names, proxy), "no_proxy": ""})
    assert json.loads(listing.stdout) == []


def test_a_client_moves_on_to_the_address_that_answers(server):
    dead = f"127.0.0.1:{free_port()}"
    with tensorloft.connect([dead, server.address], server.token, retry_s=0) as loft:
        loft.trees()
        assert server.address in repr(loft)
    for address in dead, f"127.0.0.1:{server.http_port}":
        with (
            tensorloft.connect(address, server.token, retry_s=0) as loft,
            pytest.raises(tensorloft.Unavailable, match=f"{address}.*gRPC port"),
        ):
            loft.trees()


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("port", "\ufeff 80\r", 80),
        ("port", '"80"', 80),
        ("host", "LocalHost ", "localhost"),
        ("host", "[::1]", "::1"),
        ("host", " ", "127.0.0.1"),
        ("log_level", "DEBUG\r", "debug"),
        ("public_url", " HTTPS://Loft.example.test/ ", "https://loft.example.test"),
        ("database", "", None),
        ("data", "~/loft\r", os.path.expanduser("~/loft")),
    ],
)
def test_a_setting_is_read_however_it_was_typed(name, typed, meant, monkeypatch):
    assert str(settings_for(f"--{name.replace('_', '-')}", typed)[name]) == str(meant)
    monkeypatch.setenv(f"TENSORLOFT_{name.upper()}", typed)
    assert str(settings_for()[name]) == str(meant)


@pytest.mark.parametrize(
    ("option", "typed"),
    [
        ("--host", "127.0.0.1:7070"),
        ("--public-url", "loft.example.test"),
        ("--public-url", "https://example.test/loft?a=b"),
        ("--public-url", "https://example.test/../loft"),
        ("--grace-s", "nan"),
        ("--port", "tcp://10.0.0.1:7070"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(option, typed):
    with pytest.raises(click.BadParameter) as caught:
        settings_for(option, typed)
    assert option in caught.value.format_message()
