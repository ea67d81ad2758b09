"""Files stream: the client's memory does not grow with their size."""

import filecmp
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.client.formats.files import entry, gguf_bytes, safetensors_bytes
from tests.support import needs

SCRIPT = """
import sys, tensorloft
from benchmarks.harness import peak_mb
address, token, workspace, source, out = sys.argv[1:]
with tensorloft.connect(address, token, workspace) as loft:
    loft.save("warm", {})
    before = peak_mb()
    loft.pull(loft.push(source, "m"), out)
print(peak_mb() - before)
"""
MOST_MB = 160


def write_sparse(path, header, size_bytes):
    """A file of zeros that takes no room, with marks so that a wrong offset would show."""
    with path.open("wb") as file:
        file.write(header)
        for at in range(0, size_bytes, 9_999_991):
            file.seek(len(header) + at)
            file.write(str(at).encode())
        file.truncate(len(header) + size_bytes)


def growth_mb(server, workspace, source, out):
    if sys.platform != "linux":
        needs.missing("peak memory is read from /proc")
    command = [sys.executable, "-c", SCRIPT, server.address, server.token, workspace, source, out]
    return float(subprocess.check_output(command, cwd=needs.ROOT))


@pytest.mark.parametrize(
    "size_bytes", [320 << 20, pytest.param(2100 << 20, marks=pytest.mark.soak)]
)
@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_large_file_makes_the_trip_in_little_memory(
    server, workspace, loft, tmp_path, suffix, size_bytes
):
    if suffix == "gguf":
        header = gguf_bytes([("w", [1024, size_bytes // 4096], 0, 0)])
    else:
        text = json.dumps({"w": entry("U8", [size_bytes], 0, size_bytes)}, separators=(",", ":"))
        header = safetensors_bytes(text.encode() + b" " * (-len(text) % 8))
    source, out = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    write_sparse(source, header, size_bytes)

    assert growth_mb(server, workspace, source, out) < MOST_MB
    assert filecmp.cmp(source, out, shallow=False)
    out.unlink()
    loft.delete("m", all_versions=True)


def test_a_folder_of_large_files_makes_the_trip_in_little_memory(server, workspace, loft, tmp_path):
    (source := tmp_path / "in").mkdir()
    size_bytes = 170 << 20
    header = safetensors_bytes({"w": entry("U8", [size_bytes], 0, size_bytes)})
    write_sparse(source / "model.safetensors", header, size_bytes)
    write_sparse(source / "optimizer.pt", b"opaque", size_bytes)

    out = tmp_path / "out"
    # A push's streams take about 115 MB. One whole file on top would be 293.
    assert growth_mb(server, workspace, source, out) < 220
    for name in "model.safetensors", "optimizer.pt":
        assert filecmp.cmp(source / name, out / name, shallow=False)
        (out / name).unlink()
    loft.delete("m", all_versions=True)


@pytest.mark.soak
def test_a_large_fortran_array_is_transposed_in_little_memory(server, workspace, tmp_path):
    array = np.arange(12_000**2, dtype=np.uint32).reshape(12_000, -1).T
    np.save(source := tmp_path / "in.npy", array)
    assert growth_mb(server, workspace, source, out := tmp_path / "out.npz") < MOST_MB
    assert np.array_equal(np.load(out)["arr_0"], array)
