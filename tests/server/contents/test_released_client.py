"""The first release, which knows no encodings, beside a store that has them."""

import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from tests.server.contents.histories import history, layers, save_all
from tests.support import needs
from tests.support.server import wait_for
from tests.support.trees import blob_files

RELEASE = "aa0b543"
LOAD_ALL = """
import sys, numpy, tensorloft
address, token, source, expected, *lanes = sys.argv[1:]
assert tensorloft.__file__.startswith(source)
for lane in lanes:
    with tensorloft.connect(address, token, lane=lane) as loft:
        for ref, bits in numpy.load(expected).items():
            tree = loft.load(ref)
            assert tree["w"].tobytes() == bits.tobytes(), (lane, ref)
            assert tree["more"].tobytes() == bits[:99].tobytes(), (lane, ref)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Run Python on the release's source, which is taken from the repository's history."""
    folder, parts = tmp_path_factory.mktemp("released"), ("client", "server", "migrations")
    command = [needs.program("git"), "archive", RELEASE, *parts]
    archive = subprocess.run(command, cwd=needs.ROOT, capture_output=True, check=False)
    if archive.returncode:
        needs.missing(f"the commit {RELEASE} is not here; fetch the whole history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="tar")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(str(folder / each) for each in parts)}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    run.source = folder
    return run


def compacted(server, expected):
    """Store versions in every encoding, and write the bits of their weights to `expected`."""
    trees = [{"more": each["w"][:99], "w": each["w"]} for each in history(5) + history(1, 50_000)]
    with server.connect() as loft:
        saved = save_all(loft, trees)
        loft.compact()
        assert layers(loft, "t@5") == ["encoded"] and layers(loft, "t@4") == ["encoded"] * 2
        assert layers(loft, "t@5", "more")
    np.savez(expected, **{ref: tree["w"].view(np.uint16) for ref, tree in saved.items()})


@pytest.mark.parametrize("where", ["folder", "s3", "full disk"])
def test_its_client_loads_every_version_on_each_lane(
    released, start_server, tmp_path, request, where
):
    arguments = request.getfixturevalue("s3_arguments") if where == "s3" else []
    server = start_server("--upload-idle-s", 1, *arguments)
    compacted(server, tmp_path / "bits.npz")
    if where == "full disk":
        server.arguments += ["--reserve-mb", str(10**9)]
        server.restart()
    files, lanes = blob_files(server.data), ["local", "http", "grpc", "auto"][where == "s3" :]
    where_from = server.address, server.token, released.source
    done = released("-c", LOAD_ALL, *where_from, tmp_path / "bits.npz", *lanes)
    assert done.returncode == 0, done.stderr
    with server.connect() as loft:
        assert layers(loft, "t@1")
        wait_for(lambda: loft.gc() and blob_files(server.data) == files, what="the copies to go")


def test_its_server_refuses_the_store_and_its_backup(released, start_server, tmp_path):
    server = start_server()
    compacted(server, tmp_path / "bits.npz")
    with server.connect() as loft:
        loft.backup(tmp_path / "backup")
    server.stop()
    served = released(
        "-m", "tensorloft", "serve", "--data", server.data, "--port", 0, "--http-port", 0
    )
    assert served.returncode and "storage format 2" in served.stderr
    restored = released(
        "-m", "tensorloft", "restore", tmp_path / "backup", "--data", tmp_path / "new"
    )
    assert restored.returncode and "upgrade Tensorloft" in restored.stderr
    assert blob_files(tmp_path / "new") == []
