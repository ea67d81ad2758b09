"""The `http` lane, to a bucket that is busy, slow, or behind a firewall."""

import socket
import threading
import time
from contextlib import ExitStack, closing
from itertools import repeat
from types import SimpleNamespace

import pytest

import tensorloft
from tensorloft._core import backoff
from tensorloft._transport.lanes import http, sockets
from tests.deploy import bucket_proxy as faults
from tests.deploy.bucket_proxy import PASSING_FAULTS, SLOW_DOWN, BucketProxy, answering
from tests.support.relay import Relay
from tests.support.server import ServerProcess, wait_for
from tests.support.trees import MIB, noise, same

NAME = "bucket.localhost"
EXPIRIES = [answering(403, "AccessDenied", "Request has expired"), answering(400, "ExpiredToken")]


@pytest.fixture(scope="module")
def shared_proxy(s3):
    with BucketProxy(s3) as own:
        yield own


@pytest.fixture
def proxy(shared_proxy):
    """What clients reach the bucket through. The server does not."""
    shared_proxy.misbehave([])
    return shared_proxy


@pytest.fixture(scope="module")
def server(s3, shared_proxy, tmp_path_factory, private_home):
    arguments = "--blobs", s3.new_prefix()
    arguments += "--s3-public-url", f"http://{NAME}:{shared_proxy.server_port}"
    with ServerProcess(tmp_path_factory.mktemp("http") / "data", *arguments) as own:
        yield own
    assert "Traceback" not in own.log(), own.log()


@pytest.fixture(autouse=True)
def dns(shared_proxy, monkeypatch):
    """The loopback addresses that the bucket's name stands for, and how often it was looked up."""
    resolve = socket.getaddrinfo
    state = SimpleNamespace(addresses=[shared_proxy.server_address], lookup_count=0)

    def patched(host, *arguments, **options):
        if host != NAME:
            return resolve(host, *arguments, **options)
        state.lookup_count += 1
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", each) for each in state.addresses]

    monkeypatch.setattr(socket, "getaddrinfo", patched)
    monkeypatch.setattr(sockets, "_silent", {})
    return state


@pytest.fixture
def pauses(monkeypatch):
    """This thread's pauses are noted and counted against `retry_s`, but take no time."""
    noted = []

    class Clock(threading.local):
        sleep, monotonic = staticmethod(time.sleep), staticmethod(time.monotonic)

    clock = Clock()
    clock.sleep, clock.monotonic = noted.append, lambda: sum(noted) + 1e-6 * len(noted)
    monkeypatch.setattr(backoff, "time", clock)
    return noted


@pytest.fixture
def relay(server):
    with Relay(server) as own:
        yield own


@pytest.fixture
def connect(relay, workspace):
    with ExitStack() as clients:
        yield lambda lane="auto", retry_s=60: clients.enter_context(
            relay.connect(workspace=workspace, lane=lane, retry_s=retry_s)
        )


@pytest.fixture
def dropping():
    """Sixteen addresses that drop what is sent to them, as their backlogs are full."""
    with ExitStack() as held:
        addresses = []
        for _ in range(16):
            listener = held.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
            addresses.append(listener.getsockname())
            held.enter_context(closing(socket.create_connection(addresses[-1])))
        yield addresses


def test_a_save_and_a_load_outlast_nine_faults_with_growing_pauses(proxy, connect, relay, pauses):
    loft, tensor = connect(), noise(0, MIB)
    for use in lambda: loft.save("t", tensor), lambda: loft.load("t"):
        proxy.misbehave(PASSING_FAULTS)
        pauses.clear()
        result = use()
        assert len(proxy.requests) == 10
        assert len(set(pauses)) == 9 and pauses[0] <= 0.1 and 2 <= pauses[-1] <= 4
    assert same(result, tensor)
    assert relay.moved_bytes < 100_000


def test_auto_goes_by_grpc_after_ten_tries(proxy, connect, pauses):
    loft = connect(retry_s=3600)
    proxy.misbehave(repeat(SLOW_DOWN))
    assert same(loft.load(loft.save("t", noise(0, MIB))), noise(0, MIB))
    assert [each.method for each in proxy.requests] == ["PUT"] * 10 + ["GET"] * 10


@pytest.mark.parametrize("retry_s", [0, 5, 100])
def test_a_chosen_lane_tries_for_retry_s(proxy, connect, pauses, caplog, retry_s):
    loft = connect("http", retry_s)
    proxy.misbehave(repeat(SLOW_DOWN))
    loft.save("t", noise(0, MIB))
    assert "503 SlowDown" in caplog.text
    assert sum(pauses) == pytest.approx(retry_s, abs=0.01)
    with pytest.raises(tensorloft.Unavailable, match="503 SlowDown"):
        loft.load("t")
    assert sum(pauses) == pytest.approx(2 * retry_s, abs=0.01)
    assert len(proxy.requests) == len(pauses) + 2


def test_a_chosen_lane_waits_for_a_bucket_that_restarts(proxy, connect, dns, pauses):
    connect().save("t", noise(0, MIB))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dns.addresses = [closed.getsockname()]
        with pytest.raises(tensorloft.Unavailable, match="does not answer"):
            connect("http", retry_s=5).load("t")
    assert sum(pauses) == pytest.approx(5, abs=0.01)


def test_the_wait_that_a_bucket_asks_for_is_kept(proxy, connect, pauses):
    proxy.misbehave([answering(429, **{"Retry-After": 7}), answering(400, "RequestTimeout")])
    connect().save("t", noise(0, MIB))
    assert [round(each) for each in pauses] == [7, 0]


def test_a_range_that_is_cut_off_goes_on_from_there_however_often(proxy, connect, pauses):
    loft = connect()
    loft.save("t", noise(0, MIB))
    proxy.misbehave(repeat(faults.cutting_at(MIB // 16)))
    assert same(loft.load("t"), noise(0, MIB))
    wanted = [f"bytes={at}-{MIB - 1}" for at in range(0, MIB, MIB // 16)]
    assert [each.range for each in proxy.requests] == wanted


@pytest.mark.parametrize("expiry", EXPIRIES)
def test_an_expired_url_is_replaced(proxy, connect, relay, expiry):
    loft = connect()
    proxy.misbehave([expiry])
    loft.save("t", noise(0, MIB))
    assert len({each.target for each in proxy.requests}) == 2
    proxy.misbehave([expiry])
    assert same(loft.load("t"), noise(0, MIB))
    assert len(proxy.requests) == 2
    assert relay.moved_bytes < 100_000


@pytest.mark.parametrize("refusal", [answering(403, "AccessDenied", early=True), EXPIRIES[0]])
def test_a_bucket_that_refuses_this_client_is_left_and_named(proxy, connect, refusal):
    proxy.misbehave(repeat(refusal))
    loft = connect()
    assert same(loft.load(loft.save("t", noise(0, 4 * MIB))), noise(0, 4 * MIB))
    assert len(proxy.requests) <= 4
    with pytest.raises(tensorloft.Unavailable, match="403 AccessDenied"):
        connect("http").load("t")


def test_a_slow_transfer_is_left_to_finish(proxy, connect, monkeypatch):
    monkeypatch.setattr(http, "_SILENCE_TIMEOUT_S", 1)
    loft = connect()
    proxy.misbehave(repeat(faults.moving_at(0.8 * MIB)))
    assert same(loft.load(loft.save("t", noise(0, 3 * MIB // 2))), noise(0, 3 * MIB // 2))
    assert [each.method for each in proxy.requests] == ["PUT", "GET"]


def test_a_stalled_transfer_is_tried_again(proxy, connect, relay, monkeypatch):
    monkeypatch.setattr(http, "_SILENCE_TIMEOUT_S", 0.5)
    loft = connect()
    proxy.misbehave([faults.stalling, faults.never_answering], "PUT")
    loft.save("t", noise(0, 4 * MIB))
    proxy.misbehave([faults.stalling], "GET")
    assert same(loft.load("t"), noise(0, 4 * MIB))
    assert relay.moved_bytes < 100_000


def test_all_of_a_hosts_addresses_share_one_timeout(dns, dropping, monkeypatch):
    waits, select = [], sockets.selectors.DefaultSelector.select

    def noting(selector, timeout_s):
        waits.append(timeout_s)
        return select(selector, timeout_s)

    monkeypatch.setattr(sockets.selectors.DefaultSelector, "select", noting)
    dns.addresses = dropping
    with pytest.raises(TimeoutError):
        sockets.connect(NAME, 80, None, 0.4)
    assert len(waits) == 16
    assert sum(max(each, 0) for each in waits) <= 0.4


def test_one_address_that_answers_is_enough(proxy, connect, relay, dns, dropping):
    dns.addresses = [*dropping[:2], proxy.server_address, *dropping[2:]]
    loft = connect()
    assert same(loft.load(loft.save("t", noise(0, MIB))), noise(0, MIB))
    assert relay.moved_bytes < 100_000


def test_a_firewall_is_waited_for_once_and_found_open_in_the_background(
    proxy, connect, dns, dropping, monkeypatch
):
    monkeypatch.setattr(http, "_CONNECT_TIMEOUT_S", 0.3)
    dns.addresses = dropping
    connect("grpc").save("t", noise(0, MIB))
    for seed in range(1, 4):
        loft = connect()
        assert same(loft.load("t@1"), noise(0, MIB))
        loft.save("t", noise(seed, MIB))
    assert dns.lookup_count == 1

    dns.addresses = [proxy.server_address]
    monkeypatch.setattr(sockets, "_silent", dict.fromkeys(sockets._silent, 0))
    wait_for(lambda: same(connect().load("t@1"), noise(0, MIB)) and proxy.requests)
