"""Compacted history: its size beside the files and ZipNN, and how fast it loads."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors.numpy import load_file
from zipnn import ZipNN

from benchmarks.harness import Bench, Bound, Ratio, Row, peak_mb
from benchmarks.snapshots import snapshots
from benchmarks.workloads import loading
from tensorloft import Loft


def run(bench: Bench) -> Iterator[Row]:
    files = snapshots(10)
    zipped = [_zipnn_bytes(path) for path in files]
    files_bytes, last = sum(path.stat().st_size for path in files), len(files)
    with bench.server("--compact-idle-s", 0) as server, server.connect(lane="http") as loft:
        for path in files:
            loft.save("model", load_file(path))
        loft.compact("model")
        # Every blob, and so the newest version too, which stays plain.
        share = 100 * _stored_bytes(loft) / files_bytes
        yield Bound("Ten successive versions, compacted", share, 13, "% of the files")
        share = 100 * _stored_bytes(loft) / sum(zipped)
        yield Bound("Ten successive versions, compacted", share, 100, "% of ZipNN on each")

        with bench.server("--compact-idle-s", 0) as other, other.connect(lane="http") as plain:
            newest = load_file(files[-1])
            plain.save("model", newest)
            as_plain = loading("Stored plain", partial(plain.load, "model"), newest)
            ours, peer = bench.race(
                loading("newest", partial(loft.load, "model"), newest), as_plain
            )
            yield Ratio("Load the newest version, `http` lane", ours, peer, target=0.9)
            races = [
                bench.race(
                    loading(ref, partial(loft.load, ref), load_file(path)), as_plain, rounds=3
                )
                for ref, path in ((f"model@{n}", files[n - 1]) for n in range(1, last))
            ]
            ours, peer = max(races, key=lambda race: race[0].median_s / race[1].median_s)
            yield Ratio("Load the slowest compacted version, `http` lane", ours, peer, 0.25, 0.5)

            plain.save("model", {})
            plain.compact("model")
            share = 100 * _stored_bytes(plain) / files[-1].stat().st_size
            yield Bound("One old version with no neighbour", share, 68, "% of the file")
            share = 100 * _stored_bytes(plain) / zipped[-1]
            yield Bound("One old version with no neighbour", share, 103, "% of ZipNN")
            as_plain = loading("Stored plain", partial(loft.load, "model"), newest)
            ours, peer = bench.race(
                loading("alone", partial(plain.load, "model@1"), newest), as_plain
            )
            yield Ratio("Load a version with no neighbour, `http` lane", ours, peer, 0.25, 0.5)
        yield Bound("The server's peak memory, compacting", peak_mb(server.pid), 500, "MB")


def _stored_bytes(loft: Loft) -> int:
    return sum(row.stored_bytes for row in loft.usage())


def _zipnn_bytes(path: Path) -> int:
    # It reorders its input in place, so that is a copy.
    data = bytearray().join(array.tobytes() for array in load_file(path).values())
    return len(ZipNN(input_format="byte", bytearray_dtype="bfloat16").compress(data))
