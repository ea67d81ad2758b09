"""Loading and saving, beside Arrow Flight, bare grpcio, bare TCP, safetensors and Orbax."""

import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import load_file, save_file

from benchmarks import transports, workloads
from benchmarks.bare_saves import bare_saving
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row, Timing, peak_mb
from benchmarks.servers import Server, metered
from benchmarks.snapshots import snapshots
from benchmarks.workloads import Tree, assert_equal, loading, saving
from tensorloft import Loft, Version

LANES = "local", "http", "grpc"
STREAMS = 1, 2, 4
MODEL_GIB = 0.5
CLOSE_RACE_S = 8
"""How long to go on with a race whose result is near its target."""
LAYER = "model.layers.7."


def run(bench: Bench) -> Iterator[Row]:
    logging.getLogger("absl").setLevel(logging.ERROR)
    model = workloads.model()
    with bench.server() as server, server.connect() as loft:
        loft.save("model", model)
        yield from _loads(bench, server, model)
        yield from _saves(bench, server, model)
        yield from _small_leaves(bench, loft)
        yield Bound("The server's peak memory meanwhile", peak_mb(server.pid), 500, "MB")


def _loads(bench: Bench, server: Server, model: Tree) -> Iterator[Row]:
    raw, file, folder = (bench.scratch / name for name in ("raw", "model.safetensors", "orbax"))
    with raw.open("wb") as bare_file:
        bare_file.writelines(array.view(np.uint8) for array in model.values())
    save_file(model, file)
    orbax = _orbax()
    orbax.save(folder, model)
    with ExitStack() as stack:
        peers = stack.enter_context(transports.serving(raw))

        def ours(lane: str) -> Contestant:
            loft = stack.enter_context(server.connect(lane=lane))
            return loading(lane, partial(loft.load, "model"), model)

        def moving(name: str, move: Callable[[int], np.ndarray]) -> Contestant:
            """With the number of streams that is fastest here."""
            each = [_moving(name, move, streams, model) for streams in STREAMS]
            brief = (replace(one, check=lambda _: None, most_rounds=2) for one in each)
            trials = bench.race(*brief, rounds=2, warm_gib=MODEL_GIB)
            return min(zip(each, trials, strict=True), key=lambda pair: min(pair[1].seconds))[0]

        grpc, bare, checked, http, flight, tcp = bench.race(
            ours("grpc"),
            moving("Bare grpcio", peers.by_grpc),
            _moving("Bare grpcio with checksums", partial(peers.by_grpc, check=True), 2, model),
            ours("http"),
            moving("Arrow Flight", peers.by_flight),
            moving("Bare TCP", peers.by_tcp),
            warm_gib=MODEL_GIB,
            least_s=CLOSE_RACE_S,
        )
        yield Ratio("Load the model, `grpc` lane", grpc, bare, target=0.7, aim=1)
        yield Ratio("Load the model, `grpc` lane", grpc, checked)
        yield Ratio("Load the model, `grpc` lane", grpc, flight)
        yield Ratio("Load the model, `http` lane", http, flight, target=1.1)
        yield Ratio("Load the model, `http` lane", http, tcp, aim=0.9)
        local, auto, safetensors, restore = bench.race(
            ours("local"),
            ours("auto"),
            loading("safetensors load_file", partial(load_file, file), model),
            loading("Orbax", partial(orbax.restore, folder), model),
            warm_gib=MODEL_GIB,
            least_s=CLOSE_RACE_S / 2,
        )
    yield Ratio("Load the model, `local` lane", local, safetensors, target=2, aim=4)
    yield Ratio("Load the model, `auto` lane", auto, restore, target=3, aim=5)


def _saves(bench: Bench, server: Server, model: Tree) -> Iterator[Row]:
    file, layer = bench.scratch / "saved", [name for name in model if name.startswith(LAYER)]
    with ExitStack() as stack:
        lanes = {lane: stack.enter_context(server.connect(lane=lane)) for lane in LANES}
        local, bare, safetensors, one_layer = bench.race(
            saving(lanes["local"], "model", model, model),
            bare_saving(bench.scratch / "bare", model),
            _safetensors_saving(file, model),
            saving(lanes["local"], "model", model, layer),
            warm_gib=MODEL_GIB,
            least_s=4 * CLOSE_RACE_S,  # A disk varies more than a processor.
        )
        work = "Save the model, all new bytes, durable, `{}` lane".format
        yield Ratio(work("local"), local, bare, target=0.75, aim=1)
        yield Ratio(work("local"), local, safetensors, aim=1.3)
        yield Ratio("Save it with one layer changed", one_layer, safetensors, target=3, aim=8)
        http, orbax, grpc = bench.race(
            saving(lanes["http"], "model", model, model),
            _orbax_saving(bench.scratch / "saved.orbax", model),
            saving(lanes["grpc"], "model", model, model),
            least_s=4 * CLOSE_RACE_S,
        )
    yield Ratio(work("http"), http, orbax, target=1.2, aim=2)
    yield Ratio(work("grpc"), grpc, orbax)
    delta, bytes_per_change = _deltas(bench, server)
    yield Ratio("Save the next step with `delta=True`", delta, safetensors)
    yield Bound("Sent for each changed value, with `delta=True`", bytes_per_change, 1.6, "bytes")


def _deltas(bench: Bench, server: Server) -> tuple[Timing, float]:
    """Each round saves the next step of a real run. What is sent is counted on the wire."""
    files, sent_bytes, changed = snapshots(), 0, 0
    steps = map(load_file, itertools.cycle(files + files[-2:0:-1]))
    tree = next(steps)
    with server.connect() as loft, metered(server) as client:

        def prepare() -> None:
            nonlocal tree, changed
            loft.prune("policy", keep_last=1)
            loft.gc(empty_trash=True)
            before, tree = tree, next(steps)
            changed += workloads.changed_values(before, tree)
            client.moved_bytes = 0

        def save() -> Version:
            return client.loft.save("policy", tree, delta=True)

        def check(version: Version) -> None:
            nonlocal sent_bytes
            sent_bytes += client.moved_bytes
            assert version.sent_bytes
            assert_equal(loft.load(version), tree)

        loft.save("policy", tree)
        save()  # It sends nothing, and keeps the copy that the next one is compared with.
        [timing] = bench.race(Contestant("tensorloft", save, check, prepare), warm_gib=MODEL_GIB)
    return timing, sent_bytes / changed


def _small_leaves(bench: Bench, loft: Loft) -> Iterator[Row]:
    tree, theirs = workloads.small_leaves(5000), workloads.small_leaves(5000)
    folder, file = bench.scratch / "small", bench.scratch / "small.safetensors"
    race, slow_rounds = partial(bench.race, warm_gib=0.1), (bench.rounds + 1) // 2
    # What Orbax has saved is checked by its loads below.
    by_orbax = replace(_orbax_saving(folder, theirs), check=lambda _: None, most_rounds=slow_rounds)
    ours, orbax, safetensors = race(
        saving(loft, "small", tree, tree), by_orbax, _safetensors_saving(file, theirs), least_s=11
    )
    yield Ratio("Save 5,000 leaves of 1 KiB", ours, orbax, target=10, aim=40)
    yield Ratio("Save 5,000 leaves of 1 KiB", ours, safetensors)
    by_orbax = loading("Orbax", partial(_orbax().restore, folder), theirs)
    ours, orbax, safetensors = race(
        loading("tensorloft", partial(loft.load, "small"), tree),
        replace(by_orbax, most_rounds=1),
        loading("safetensors load_file", partial(load_file, file), theirs),
    )
    yield Ratio("Load 5,000 leaves of 1 KiB", ours, orbax, target=10, aim=40)
    yield Ratio("Load 5,000 leaves of 1 KiB", ours, safetensors)


def _moving(name: str, move: Callable[[int], np.ndarray], streams: int, model: Tree) -> Contestant:
    """The tensors are views of one buffer, and the peer need not say which they are."""
    ends = list(itertools.accumulate(array.nbytes for array in model.values()))

    def load() -> Tree:
        parts = np.split(move(streams), ends[:-1])
        return {
            key: part.view(like.dtype).reshape(like.shape)
            for (key, like), part in zip(model.items(), parts, strict=True)
        }

    return loading(f"{name}, {streams} stream{'s' * (streams > 1)}", load, model)


def _orbax() -> ocp.Checkpointer:
    """Without compression, which only slows it on weights."""
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_compression=False))


def _orbax_saving(folder: Path, tree: Tree) -> Contestant:
    orbax = _orbax()
    return Contestant(
        "Orbax",
        lambda: orbax.save(folder, tree),
        lambda _: assert_equal(orbax.restore(folder), tree),
        lambda: shutil.rmtree(folder, ignore_errors=True),
    )


def _safetensors_saving(path: Path, tree: Tree) -> Contestant:
    def save() -> None:
        save_file(tree, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return Contestant(
        "safetensors with fsync",
        save,
        lambda _: assert_equal(load_file(path), tree),
        lambda: path.unlink(missing_ok=True),
    )
