"""Compacted history: its size beside the files and ZipNN, and how fast it loads."""

import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from safetensors.numpy import load_file

from benchmarks.harness import Bench, Bound, Ratio, Row, Skipped, peak_mb
from benchmarks.snapshots import snapshots
from benchmarks.workloads import loading
from tensorloft import Loft


def run(bench: Bench) -> Iterator[Row]:
    files = snapshots(10)
    race = partial(bench.race, warm_gib=0.5, least_s=3)
    with bench.server("--compact-idle-s", 0) as server, server.connect(lane="http") as loft:
        for path in files:
            loft.save("model", load_file(path))
        loft.compact("model")
        # Every blob, and so the newest version too, which stays plain.
        history_bytes = loft.usage()[0].stored_bytes
        share = 100 * history_bytes / sum(path.stat().st_size for path in files)
        yield Bound("Ten successive versions, compacted", share, 13, "% of the files")

        loft.access.add_workspace("plain")
        with server.connect(lane="http", workspace="plain") as plain:
            newest = load_file(files[-1])
            plain.save("model", newest)
            as_plain = loading("Stored plain", partial(plain.load, "model"), newest)
            as_is = loading("newest", partial(loft.load, "model"), newest)
            ours, peer = race(as_is, as_plain, least_s=12)
            yield Ratio("Load the newest version, `http` lane", ours, peer, target=0.9)
            number = max(range(1, len(files)), key=partial(_cpu_s_to_load, loft))
            load = partial(loft.load, f"model@{number}")
            ours, peer = race(
                loading("old", load, load_file(files[number - 1])), as_plain, least_s=10
            )
            yield Ratio("Load the slowest compacted version, `http` lane", ours, peer, 0.25, 0.5)

            plain.save("model", {})
            plain.compact("model")
            alone_bytes = next(row.stored_bytes for row in loft.usage() if row.workspace == "plain")
            share = 100 * alone_bytes / files[-1].stat().st_size
            yield Bound("One old version with no neighbour", share, 68, "% of the file")
            ours, peer = race(
                loading("alone", partial(plain.load, "model@1"), newest),
                loading("Stored plain", partial(loft.load, "model"), newest),
            )
            yield Ratio("Load a version with no neighbour, `http` lane", ours, peer, 0.25, 0.5)
        yield Bound("The server's peak memory, compacting", peak_mb(server.pid), 500, "MB")
    if not find_spec("zipnn"):
        yield Skipped(
            "The same sizes beside ZipNN", "`zipnn` is not installed; it needs a compiler"
        )
        return
    zipped = [_zipnn_bytes(path) for path in files]
    share = 100 * history_bytes / sum(zipped)
    yield Bound("Ten successive versions, compacted", share, 100, "% of ZipNN on each")
    share = 100 * alone_bytes / zipped[-1]
    yield Bound("One old version with no neighbour", share, 103, "% of ZipNN")


def _cpu_s_to_load(loft: Loft, number: int) -> float:
    """Return the time outside the kernel, which is that of decoding, and varies least."""
    before_s = os.times().user
    loft.load(f"model@{number}")
    return os.times().user - before_s


def _zipnn_bytes(path: Path) -> int:
    from zipnn import ZipNN

    # It reorders its input in place, so that is a copy.
    data = bytearray().join(array.tobytes() for array in load_file(path).values())
    return len(ZipNN(input_format="byte", bytearray_dtype="bfloat16").compress(data))
