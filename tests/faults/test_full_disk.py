"""A real disk that is really full: a small tmpfs, in a namespace that only the server is in."""

import errno
import subprocess
from pathlib import Path

import pytest

import tensorloft
from tests.deploy.usage import curve
from tests.support import needs
from tests.support.server import COMMAND, ServerProcess, wait_for
from tests.support.trees import MIB, noise, same


@pytest.fixture
def disk(tmp_path):
    """Yield a folder on a disk of 96 MiB, as a path by which any process of ours can reach it."""
    script = 'mount -t tmpfs -o size=96m disk "$0" && echo && exec cat'
    command = needs.program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, tmp_path
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            needs.missing("this system does not let a user mount a tmpfs in a namespace")
        yield holder.pid, Path(f"/proc/{holder.pid}/root{tmp_path}")


@pytest.fixture
def cramped(disk, tmp_path):
    pid, outside = disk
    enter = needs.program("nsenter"), f"--target={pid}", "--user", "--mount"
    # The later --data wins: the server sees the folder under its plain name.
    server = ServerProcess(
        outside / "data",
        *("--data", tmp_path / "data"),
        command=(*enter, "--preserve-credentials", *COMMAND),
    )
    server.log_path = tmp_path / "log"
    with server:
        yield server
    assert "Traceback" not in server.log(), server.log()


def fill(path):
    with pytest.raises(OSError) as raised, path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC


def test_saves_stop_short_of_filling_the_disk(cramped):
    with cramped.connect() as loft:
        with pytest.raises(tensorloft.StorageFull, match="tensorloft gc"):
            for seed in range(100):
                loft.save("t", noise(seed, 8 * MIB))
        assert len(loft.versions("t")) == seed > 3
        with loft.trial("sweep", "a") as trial:
            trial.log({"loss": 1}, step=1)
        for number in 1, 2:  # The database's journal grows meanwhile.
            loft.delete(f"t@{number}")
        loft.gc()
        loft.save("t", noise(seed, 8 * MIB))


@pytest.mark.parametrize("restarted", [False, True])
def test_reads_and_deletes_work_on_a_disk_that_something_else_has_filled(cramped, restarted):
    with cramped.connect() as loft:
        for seed in range(5):
            loft.save("t", noise(seed, 8 * MIB))
        with loft.trial("sweep", "a") as trial:
            trial.log({"loss": 1}, step=1)
        board = loft.boards.launch(trial_ids=[trial.id])
        fill(cramped.data.with_name("filler"))
        with pytest.raises(tensorloft.StorageFull):  # Once the database's own slack has gone.
            for number in range(10_000):
                loft.trial("sweep", f"filler{number}")
        with pytest.raises(tensorloft.StorageFull):
            loft.save("t", noise(9))
    if restarted:
        cramped.kill()
        cramped.start()

    for lane in "grpc", "http":
        with cramped.connect(lane=lane) as loft:
            assert same(loft.load("t@1"), noise(0, 8 * MIB))
    with cramped.connect() as loft:
        assert list(loft.scalars("sweep", "a", "loss").values) == [1]
        assert loft.stats("t@1")[()].shape == (2 * MIB,)
        assert loft.compute("t.shape[0]", {"t": "t@1"}).value == 2 * MIB
        assert wait_for(lambda: curve(cramped.http, cramped.token, board), 20) == [1]
        assert loft.fsck(deep=True) == []

        assert loft.delete("t", all_versions=True) == 5
        assert loft.gc().freed_bytes == 40 * MIB
        assert same(loft.load(loft.save("t", noise(9))), noise(9))
