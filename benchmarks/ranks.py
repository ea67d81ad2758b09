"""One version of 100,000 tensors, saved by 64 ranks, beside their uploads alone and one process."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import workloads
from benchmarks.harness import Bench, Bound, Ratio, Row, Timing, peak_mb, warm_memory
from benchmarks.servers import Server
from benchmarks.workloads import Tree, assert_equal
from tensorloft import Version

TENSORS = 100_000
RANKS = 64
LATE_S = 25


def run(bench: Bench) -> Iterator[Row]:
    tree = workloads.small_leaves(TENSORS)
    with bench.server() as other, other.connect() as loft:
        warm_memory(1)
        alone_s = -other.cpu_s()
        loft.save("model", tree)
        alone_s += other.cpu_s()
    with bench.server() as other, ThreadPoolExecutor(RANKS) as threads:
        warm_memory(1)
        apart_s = -other.cpu_s()
        list(threads.map(partial(_save_apart, other, tree), range(RANKS)))
        apart_s += other.cpu_s()
    with bench.server() as server, ThreadPoolExecutor(RANKS) as threads:
        warm_memory(1)
        before_s = server.cpu_s()
        saves = [threads.submit(_save_part, server, tree, rank) for rank in range(1, RANKS)]
        time.sleep(LATE_S)
        assert not any(each.done() for each in saves)
        warm_memory(1)
        [version] = {_save_part(server, tree, 0), *(each.result() for each in saves)}
        together_s, most_mb = server.cpu_s() - before_s, peak_mb(server.pid)
        with server.connect() as loft:
            assert_equal(loft.load(version), tree)
    work = f"The server's CPU for {TENSORS:,} tensors from {RANKS} ranks, one {LATE_S} s late"
    ours = Timing("tensorloft", [together_s])
    # The ranks cannot cost less than their uploads. Waiting, joining and checking come on top.
    yield Ratio(work, ours, Timing(f"The {RANKS} parts as separate versions", [apart_s]), 0.45, 1)
    yield Ratio(work, ours, Timing("One process", [alone_s]), aim=1 / 1.5)
    yield Bound("The server's peak memory meanwhile", most_mb, 1000, "MB")


def _part(tree: Tree, rank: int) -> Tree:
    return {name: tree[name] for name in list(tree)[rank::RANKS]}


def _save_part(server: Server, tree: Tree, rank: int) -> Version:
    with server.connect() as loft:
        return loft.save("model", _part(tree, rank), rank=rank, world_size=RANKS, save_id="job")


def _save_apart(server: Server, tree: Tree, rank: int) -> Version:
    with server.connect() as loft:
        return loft.save(f"part{rank}", _part(tree, rank))
