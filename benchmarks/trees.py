"""Loading and saving, beside Arrow Flight, bare TCP, safetensors and Orbax."""

import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import load_file, save_file

from benchmarks import transports, workloads
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row, fastest, peak_mb
from benchmarks.servers import Server, metered
from benchmarks.snapshots import snapshots
from benchmarks.workloads import Tree, assert_equal, loading, saving
from tensorloft import Loft

LANES = "local", "http", "grpc"
STREAMS = 1, 2, 4
LAYER = "model.layers.7."


def run(bench: Bench) -> Iterator[Row]:
    logging.getLogger("absl").setLevel(logging.ERROR)
    model = workloads.model()
    with bench.server() as server, server.connect() as loft:
        loft.save("model", model)
        yield from _loads(bench, server, model)
        yield from _saves(bench, server, loft, model)
        yield from _small_leaves(bench, loft)
        yield from _deltas(bench, server)
        yield Bound("Server's peak memory meanwhile", peak_mb(server.pid), 500, "MB")


def _loads(bench: Bench, server: Server, model: Tree) -> Iterator[Row]:
    raw, file, folder = (bench.scratch / name for name in ("raw", "model.safetensors", "orbax"))
    raw.write_bytes(b"".join(array.tobytes() for array in model.values()))
    save_file(model, file)
    orbax = _orbax()
    orbax.save(folder, model)
    usual, compressed = ocp.PyTreeCheckpointer(), bench.scratch / "compressed"
    usual.save(compressed, model)
    with ExitStack() as stack:
        peers = stack.enter_context(transports.serving(raw))
        lanes = {
            lane: stack.enter_context(server.connect(lane=lane))
            for lane in ("grpc", "http", "local", "auto")
        }
        grpc, http, local, auto, safetensors, restore, as_usual, *moves = bench.race(
            *(loading(lane, partial(loft.load, "model"), model) for lane, loft in lanes.items()),
            loading("safetensors load_file", partial(load_file, file), model),
            loading("Orbax", partial(orbax.restore, folder), model),
            loading("Orbax, default settings", partial(usual.restore, compressed), model),
            *(_moving("Arrow Flight", peers.by_flight, streams, model) for streams in STREAMS),
            *(_moving("Bare TCP", peers.by_tcp, streams, model) for streams in STREAMS),
        )
    flight, tcp = fastest(moves[: len(STREAMS)]), fastest(moves[len(STREAMS) :])
    yield Ratio("Load the model, `grpc` lane", grpc, flight, target=0.7, aim=1)
    yield Ratio("Load the model, `http` lane", http, flight, target=1.1)
    yield Ratio("Load the model, `http` lane", http, tcp, aim=0.9)
    yield Ratio("Load the model, `local` lane", local, safetensors, target=2, aim=4)
    yield Ratio("Load the model, `auto` lane", auto, restore, target=3, aim=5)
    yield Ratio("Load the model, `auto` lane", auto, as_usual)
    yield Ratio("Load the model, `grpc` lane", grpc, restore)


def _saves(bench: Bench, server: Server, loft: Loft, model: Tree) -> Iterator[Row]:
    with ExitStack() as stack:
        lanes = [stack.enter_context(server.connect(lane=lane)) for lane in LANES]
        local, http, grpc, orbax, safetensors = bench.race(
            *(saving(each, "model", model, model) for each in lanes),
            _orbax_saving(bench.scratch / "saved", model),
            _safetensors_saving(bench.scratch / "saved.safetensors", model),
        )
    work = "Save the model, all new bytes, durable, `{}` lane".format
    yield Ratio(work("local"), local, safetensors, target=0.9, aim=1.3)
    yield Ratio(work("http"), http, orbax, target=1.2, aim=2)
    yield Ratio(work("grpc"), grpc, orbax)
    ours, safetensors = bench.race(
        saving(loft, "model", model, [name for name in model if name.startswith(LAYER)]),
        _safetensors_saving(bench.scratch / "saved.safetensors", model),
    )
    yield Ratio("Save it with one layer changed", ours, safetensors, target=3, aim=8)


def _deltas(bench: Bench, server: Server) -> Iterator[Row]:
    """Each round saves the next step of a real run. What is sent is counted on the wire."""
    files = snapshots()
    steps = map(load_file, files)
    before, sent_bytes, changed = next(steps), 0, 0
    with metered(server) as client:
        client.loft.save("metered", before, delta=True)
        for tree in itertools.islice(steps, 3):
            client.moved_bytes = 0
            version = client.loft.save("metered", tree, delta=True)
            assert version.sent_bytes
            sent_bytes += client.moved_bytes
            changed += workloads.changed_values(before, tree)
            assert_equal(client.loft.load(version), before := tree)
        client.loft.delete("metered", all_versions=True)
    yield Bound("Sent for each changed value, with `delta=True`", sent_bytes / changed, 1.6, "B")

    steps, tree = map(load_file, itertools.cycle(files + files[-2:0:-1])), {}
    with server.connect() as loft:

        def prepare() -> None:
            loft.prune("policy", keep_last=1)
            loft.gc(empty_trash=True)
            tree.update(next(steps))

        loft.save("policy", next(steps), delta=True)
        ours, safetensors = bench.race(
            Contestant(
                "tensorloft",
                lambda: loft.save("policy", tree, delta=True),
                lambda version: assert_equal(loft.load(version), tree),
                prepare,
            ),
            _safetensors_saving(bench.scratch / "saved.safetensors", before),
        )
    yield Ratio("Save the next step with `delta=True`", ours, safetensors)


def _small_leaves(bench: Bench, loft: Loft) -> Iterator[Row]:
    tree, folder, rounds = workloads.small_leaves(5000), bench.scratch / "small", 3
    ours, orbax = bench.race(
        saving(loft, "small", tree, tree), _orbax_saving(folder, tree), rounds=rounds
    )
    yield Ratio("Save 5,000 leaves of 1 KiB", ours, orbax, target=10, aim=40)
    checkpointer = _orbax()
    checkpointer.save(folder, tree, force=True)
    ours, orbax = bench.race(
        loading("tensorloft", partial(loft.load, "small"), tree),
        loading("Orbax", partial(checkpointer.restore, folder), tree),
        rounds=rounds,
    )
    yield Ratio("Load 5,000 leaves of 1 KiB", ours, orbax, target=10, aim=40)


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
