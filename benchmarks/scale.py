"""Trees of ten times the size, a load's memory, and a server that sixteen clients stream from."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorloft
from benchmarks import workloads
from benchmarks.harness import Bench, Bound, Row, peak_mb
from benchmarks.servers import Server, metered
from benchmarks.workloads import Tree, loading, saving

LANES = "grpc", "http", "local"
STREAMING_CLIENTS = 16


def run(bench: Bench) -> Iterator[Row]:
    model = workloads.model()
    with bench.server() as server:
        leaves = workloads.small_leaves(5000), workloads.small_leaves(50_000)
        yield from _growth(bench, server, "50,000 leaves, against 5,000", *leaves, ["auto"])
        yield from _growth(bench, server, "2.7 GB, against 0.27", model, _tenfold(model), LANES)
        yield Bound("The server's peak memory meanwhile", peak_mb(server.pid), 500, "MB")
        most_mb = 1.1 * 10 * workloads.size_bytes(model) / 1e6 + 100
        for lane in LANES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(_peak_of_a_load, server.address, server.token, lane).result()
            yield Bound(
                f"The client's peak memory, loading 2.7 GB by `{lane}`", found, most_mb, "MB"
            )
        yield from _under_load(server)
        with metered(server) as client:
            next(client.loft.stream("small"))
            share = 100 * client.moved_bytes / workloads.size_bytes(model)
        yield Bound("Arrived when `stream` gives the model's first tensor", share, 25, "% of it")


def _tenfold(model: Tree) -> Tree:
    tree = {f"{copy}.{name}": array.copy() for copy in range(10) for name, array in model.items()}
    for number, array in enumerate(tree.values()):
        array.reshape(-1).view("uint64")[1] = number
    return tree


def _growth(
    bench: Bench, server: Server, what: str, small: Tree, large: Tree, lanes: list[str]
) -> Iterator[Row]:
    small_gib = 0.1 + workloads.size_bytes(small) / 2**30
    large_gib = 0.3 + workloads.size_bytes(large) / 2**30
    with server.connect() as loft:
        one, ten = saving(loft, "small", small, small), saving(loft, "large", large, large)
        # The loads below check what the larger has saved.
        ten = replace(ten, warm_gib=large_gib, check=lambda _: None)
        yield bench.growth(f"Save {what}", one, ten, small_gib)
    for lane in lanes:
        with server.connect(lane=lane) as loft:
            one = loading("small", partial(loft.load, "small"), small)
            ten = replace(loading("large", partial(loft.load, "large"), large), warm_gib=large_gib)
            yield bench.growth(f"Load {what}, by `{lane}`", one, ten, small_gib)


def _peak_of_a_load(address: str, token: str, lane: str) -> float:
    with tensorloft.connect(address, token, lane=lane) as loft:
        loading(lane, partial(loft.load, "large"), {}).work()
    return peak_mb()


def _stream_until(address: str, token: str, seconds: float) -> None:
    end = time.monotonic() + seconds

    def stream(_: int) -> None:
        with tensorloft.connect(address, token, lane="grpc") as loft:
            while time.monotonic() < end:
                assert sum(1 for _ in loft.stream("small")) == 272

    with ThreadPoolExecutor(STREAMING_CLIENTS) as threads:
        list(threads.map(stream, range(STREAMING_CLIENTS)))


def _under_load(server: Server) -> Iterator[Row]:
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        server.connect(retry_s=0) as loft,
    ):
        loft.boards.launch(trial_ids=[loft.trial("sweep", "a").id])
        check = health_pb2_grpc.HealthStub(channel).Check
        calls: dict[str, Callable[[], object]] = {
            "health check": lambda: check(health_pb2.HealthCheckRequest()).status == 1,
            "list of boards": lambda: len(loft.boards.list()) == 1,
        }
        slowest_s, over = dict.fromkeys(calls, 0.0), threading.Event()
        streaming = process.submit(_stream_until, server.address, server.token, 5)
        streaming.add_done_callback(lambda _: over.set())
        while not over.wait(0.05):
            for name, call in calls.items():
                began = time.perf_counter()
                assert call()
                slowest_s[name] = max(slowest_s[name], time.perf_counter() - began)
        streaming.result()
    for name, seconds in slowest_s.items():
        work = f"Slowest {name} while {STREAMING_CLIENTS} clients stream the model"
        yield Bound(work, 1000 * seconds, 1000, "ms")
