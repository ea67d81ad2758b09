"""A real disk that is really full: a small tmpfs, in a namespace that only the server is in."""

import errno
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import tensorloft
from tensorloft.proto.v1 import runs_pb2, trees_pb2, uploads_pb2, uploads_pb2_grpc
from tests.deploy.usage import curve
from tests.support import needs
from tests.support.server import COMMAND, ServerProcess, wait_for
from tests.support.trees import MIB, noise, same

PNG = b"\x89PNG\r\n\x1a\n"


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


def free_bytes(server):
    return shutil.disk_usage(server.data).free


def save_until_full(loft, tree_of):
    with pytest.raises(tensorloft.StorageFull, match="tensorloft gc"):
        for seed in range(1000):
            loft.save("t", tree_of(seed))
    assert len(loft.versions("t")) == seed > 3
    return seed


def log_images(loft, trial_id, sequence, size_bytes, count):
    """Send one batch as the library does, which would keep a refused one in its spool."""
    files = (noise([trial_id, sequence, each], size_bytes).tobytes() for each in range(count))
    media = [
        {"tag": "sample", "step": sequence * count + number, "image": {"encoded": PNG + file}}
        for number, file in enumerate(files)
    ]
    batch = runs_pb2.LogRequest(trial_id=trial_id, writer_id="w", sequence=sequence, media=media)
    loft._session.runs.Log(batch)


def test_a_disk_filled_by_checkpoints_recovers_by_deleting_and_gc(cramped):
    with cramped.connect() as loft:
        count = save_until_full(loft, lambda seed: noise(seed, 8 * MIB))
        assert free_bytes(cramped) > 24 * MIB
        loft.prune("t", keep_last=1)
        assert loft.gc(empty_trash=True).freed_bytes == (count - 1) * 8 * MIB
        assert (
            same(loft.load("t"), noise(count - 1, 8 * MIB))
            and loft.fsck(deep=True, trash=True) == []
        )
        loft.save("t", noise(count, 16 * MIB))


def test_gc_frees_packs_that_are_still_partly_in_use_on_a_full_disk(cramped):
    def tree_of(seed):
        return [noise([seed, 0], 3 * MIB), noise([seed, 1], MIB)]

    with cramped.connect() as loft:
        count = save_until_full(loft, tree_of)
        for seed in range(count):
            loft.save("kept", tree_of(seed)[0])
        loft.delete("t", all_versions=True)
        assert loft.gc(empty_trash=True).freed_bytes == count * MIB
        assert all(same(loft.load(f"kept@{n + 1}"), tree_of(n)[0]) for n in range(count))


@pytest.mark.parametrize("size_bytes", [1000, 256 << 10], ids=["in the catalog", "in the blobs"])
@pytest.mark.parametrize("to_the_brim", [False, True])
def test_a_disk_filled_by_images_recovers_by_deleting_and_gc(cramped, size_bytes, to_the_brim):
    count = 2 * MIB // size_bytes
    with cramped.connect() as loft:
        kept, greedy = (loft.trial("sweep", name).id for name in ("kept", "greedy"))
        log_images(loft, kept, 1, size_bytes, 3)
        with pytest.raises(tensorloft.StorageFull, match="tensorloft gc"):
            for sequence in range(1, 100):
                log_images(loft, greedy, sequence, size_bytes, count)
        logged_bytes = (sequence - 1) * count * size_bytes
        assert free_bytes(cramped) > 24 * MIB and loft.usage()[0].used_bytes > logged_bytes > 0
        if to_the_brim:
            fill(cramped.data.with_name("filler"))
        before_bytes = free_bytes(cramped)

        loft.delete_trial("sweep", "greedy")
        loft.gc(empty_trash=True)
        # With that much room again, the server takes 16 MiB of it back for the next time.
        assert free_bytes(cramped) - before_bytes > logged_bytes - 16 * MIB * to_the_brim
        assert (
            len(loft.images("sweep", "kept", "sample")) == 3
            and loft.fsck(deep=True, trash=True) == []
        )
        if not to_the_brim:
            log_images(loft, kept, 2, size_bytes, count)
            loft.save("t", noise(0, 16 * MIB))


def test_a_catalog_with_no_room_for_its_rebuild_says_so_and_loses_nothing(cramped, tmp_path):
    cramped.stop()
    shutil.rmtree(cramped.data)
    cramped.data.mkdir()
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as connection:
        connection.execute("PRAGMA journal_mode=WAL")  # It cannot shrink, as in storage format 1.
    shutil.copy(tmp_path / "old.sqlite", cramped.data / "catalog.sqlite")
    with cramped.start().connect() as loft:
        for name, batch_count in ("kept", 7), ("greedy", 4):
            trial_id = loft.trial("sweep", name).id
            for sequence in range(1, batch_count + 1):
                log_images(loft, trial_id, sequence, 3500, 1000)
        fill(cramped.data.with_name("filler"))
        loft.delete_trial("sweep", "greedy")
        loft.gc(empty_trash=True)
        assert "must be rebuilt once" in cramped.log()
        assert (
            len(loft.images("sweep", "kept", "sample")) == 7000
            and loft.fsck(deep=True, trash=True) == []
        )


def test_a_full_disk_takes_from_the_trash_what_it_needs_and_the_oldest_first(cramped):
    with cramped.connect() as loft:
        save_until_full(loft, lambda seed: noise(seed, 8 * MIB))
        for number in 2, 1, 3:
            loft.delete(f"t@{number}")
        with pytest.raises(tensorloft.StorageFull):  # All of the trash would not be enough.
            loft.save("u", noise(100, 60 * MIB))
        assert len(loft.trash()) == 3

        loft.save("u", noise(101, 8 * MIB))
        assert [each.name for each in loft.trash()] == ["t@3", "t@1"]
        assert [each.target for each in loft.access.audit(action="trash.empty")] == ["disk full"]
        assert loft.undelete("t@1") and same(loft.load("t@1"), noise(0, 8 * MIB))


def test_a_full_disk_costs_no_other_workspace_its_trash(cramped):
    cramped.arguments += ["--gc-interval-s", "0.1"]
    cramped.restart().cli("workspace", "add", "theirs")
    with cramped.connect() as loft, cramped.connect(workspace="theirs") as theirs:
        theirs.delete(theirs.save("t", noise(1000, 16 * MIB)))
        save_until_full(loft, lambda seed: noise(seed, 4 * MIB))
        assert [each.refusal_reason for each in loft.usage()] == ["disk full", ""]
        assert [each.name for each in theirs.trash()] == ["t@1"]
        theirs.save("u", noise(1001, 8 * MIB))
        assert theirs.trash() == []


def test_a_trash_whose_bytes_are_on_another_disk_is_not_emptied_in_vain(cramped, tmp_path_factory):
    cramped.stop()
    shutil.rmtree(cramped.data)
    cramped.arguments += ["--blobs", str(tmp_path_factory.mktemp("blobs"))]
    with cramped.start().connect() as loft:
        trial_id = loft.trial("sweep", "a").id
        loft.delete(loft.save("t", noise(0, 16 * MIB)))
        with pytest.raises(tensorloft.StorageFull):
            for sequence in range(1, 100):
                log_images(loft, trial_id, sequence, 4000, 500)
        assert loft.undelete("t@1") and same(loft.load("t"), noise(0, 16 * MIB))


def test_writes_under_way_count_when_the_trash_is_needed(cramped):
    cramped.arguments += ["--reserve-mb", "4"]
    with cramped.restart().connect() as loft:
        loft.delete(loft.save("old", noise(0, 48 * MIB)))
        uploads = loft._session.connection.stub(uploads_pb2_grpc.UploadServiceStub)
        for left in 1, 0:  # Either blob alone would fit.
            upload_id = loft._session.trees.PlanSave(trees_pb2.PlanSaveRequest()).upload_id
            sizes = {"size_bytes": 18 * MIB, "part_bytes": 8 * MIB}
            lane = uploads_pb2.WRITE_LANE_HTTP
            uploads.BeginBlob(uploads_pb2.BeginBlobRequest(upload_id=upload_id, lane=lane, **sizes))
            assert len(loft.trash()) == left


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
        assert loft.fsck(deep=True, trash=True) == []

        assert loft.delete("t", all_versions=True) == 5
        assert loft.gc(empty_trash=True).freed_bytes == 40 * MIB
        assert same(loft.load(loft.save("t", noise(9))), noise(9))
