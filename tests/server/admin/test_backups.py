import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorloft
from tensorloft._core.settings import Settings
from tensorloft.proto.v1 import admin_pb2
from tensorloft_server.serve.offline import move
from tests.deploy.usage import LOSSES, curve, use_everything
from tests.support.backends import arguments_for
from tests.support.server import SERVER_FORKS, wait_for
from tests.support.trees import MIB, find_stored, flip, noise, same


def offline(*arguments):
    """Run a command that needs no server, and return its complaint, if it has one."""
    done = SERVER_FORKS.run("-m", "tensorloft", *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


def tree_at(step):
    return [noise([1, step], MIB // 4), noise([2, step // 4])]


@pytest.mark.parametrize("backends", ["sqlite+folder", "postgres+s3"])
def test_a_backup_under_load_restores_to_a_sound_store(start_server, tmp_path, backends, request):
    server = start_server("--gc-interval-s", 0.05, *arguments_for(backends, request))
    over, steps = threading.Event(), {"a": 0, "b": 0}

    def train(name):
        with server.connect() as loft, loft.trial("sweep", name) as trial:
            while not over.is_set():
                step = steps[name] + 1
                trial.log({"loss": step}, step=step)
                trial.flush()
                trial.save(tree_at(step), step, keep_last=3)
                steps[name] = step

    with ThreadPoolExecutor(2) as threads:
        writers = [threads.submit(train, name) for name in steps]
        try:
            for goal in 5, 15:
                wait_for(lambda goal=goal: min(steps.values()) > goal or writers[0].done())
                acknowledged = dict(steps)
                server.cli("backup", tmp_path / "backup")
        finally:
            over.set()
        for each in writers:
            each.result()

    assert not offline("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    restored = start_server(data=tmp_path / "restored")
    with restored.connect(token=server.token) as loft:
        assert loft.fsck(deep=True, trash=True) == []
        for name, step in acknowledged.items():
            versions = loft.versions(f"sweep/{name}")
            assert all(same(loft.load(each), tree_at(each.step)) for each in versions)
            logged = list(loft.scalars("sweep", name, "loss").values)
            assert logged == list(range(1, len(logged) + 1))
            assert len(logged) >= versions[-1].step >= step
            assert loft.save(f"sweep/{name}", 0).number == versions[-1].number + 1


def test_a_second_backup_copies_only_new_blobs_and_drops_old_ones(start_server, tmp_path):
    folder = tmp_path / "backup"
    with start_server().connect() as loft:
        loft.save("kept", noise(0, 8 * MIB))
        loft.save("dead", noise(1, 4 * MIB))
        assert loft.backup(folder) > 12 * MIB
        loft.delete("dead@1")
        loft.gc(empty_trash=True)
        loft.save("new", noise(2, MIB))
        assert MIB < loft.backup(folder) < 2 * MIB
    files = [each for each in folder.rglob("*") if each.is_file()]
    assert 9 * MIB < sum(each.stat().st_size for each in files) < 10 * MIB
    assert all(each.stat().st_mode & 0o077 == 0 for each in files)


def test_nothing_is_collected_while_a_backup_is_taken(start_server):
    with start_server().connect() as loft:
        loft.save("t", noise(0, 64 * MIB))
        backup = loft._session.admin.Backup([admin_pb2.BackupRequest()])
        next(backup)
        loft.delete("t@1")
        assert (loft.gc(empty_trash=True).paused, loft.gc(empty_trash=True).freed_bytes) == (
            True,
            0,
        )
        assert list(backup)[-1].summary.damaged_piece_count == 0
        assert loft.gc(empty_trash=True).freed_bytes == 64 * MIB


def test_backup_and_restore_overwrite_nothing_and_pass_no_damage_on(start_server, tmp_path):
    server, other, folder = start_server(), start_server(), tmp_path / "backup"
    with server.connect() as loft, other.connect() as stranger:
        loft.save("t", noise(0))
        with pytest.raises(tensorloft.InvalidInput, match="not part of a backup"):
            loft.backup(tmp_path)
        loft.backup(folder)
        with pytest.raises(tensorloft.Conflict, match="another store"):
            stranger.backup(folder)

    assert "inside the backup" in offline("restore", folder, "--data", folder)
    assert "in use" in offline("restore", folder, "--data", other.data)
    other.stop()
    assert "already holds a store" in offline("restore", folder, "--data", other.data)
    assert "no complete backup" in offline("restore", other.data, "--data", tmp_path / "new")
    place = find_stored(folder, noise(0))
    flip(*place)
    assert "missing or damaged" in offline("restore", folder, "--data", tmp_path / "new")
    flip(*place)
    assert not offline("restore", folder, "--data", tmp_path / "new")
    with start_server(data=tmp_path / "new").connect() as loft:
        assert same(loft.load("t"), noise(0))


def test_a_damaged_copy_is_reported_until_a_later_backup_replaces_it(start_server, tmp_path):
    server, folder = start_server(), tmp_path / "backup"
    with server.connect() as loft:
        loft.save("t", noise(0))
        place = find_stored(server.data, noise(0))
        flip(*place)
        for _ in range(2):
            with pytest.raises(tensorloft.CorruptData, match="already damaged"):
                loft.backup(folder)
        assert "restored, but 1 of" in offline("restore", folder, "--data", tmp_path / "first")
        flip(*place)
        loft.backup(folder)
    assert not offline("restore", folder, "--data", tmp_path / "second")
    assert find_stored(tmp_path / "second", noise(0))


@pytest.mark.parametrize("damage", [{"catalog": {}}, {"catalog": 0}, {"last_sound": {}}])
def test_a_damaged_list_is_named(loft, tmp_path, damage):
    listed = {"layout_version": 1, "store_id": "s", "catalog": None, "blobs": {}}
    (tmp_path / "backup.json").write_text(json.dumps(listed | damage))
    with pytest.raises(tensorloft.CorruptData, match=r"backup\.json is damaged"):
        loft.repair(tmp_path)


def test_one_backup_at_a_time_goes_into_a_folder(start_server, tmp_path):
    refusals = []

    def another(*_):
        with pytest.raises(tensorloft.Conflict, match=r"another backup .* is running") as raised:
            loft.backup(tmp_path / "backup")
        refusals.append(raised)

    with start_server().connect() as loft:
        loft.backup(tmp_path / "backup", progress=another)
    assert refusals and not offline("restore", tmp_path / "backup", "--data", tmp_path / "new")


def test_a_store_that_changes_is_not_moved(start_server, tmp_path):
    server = start_server()
    database, blobs = f"sqlite:///{server.data}/catalog.sqlite", str(server.data / "blobs")
    source = Settings(data=tmp_path / "elsewhere", database=database, blobs=blobs)
    (tmp_path / "new").mkdir()
    with server.connect() as loft, pytest.raises(tensorloft.Conflict, match="changed"):
        loft.save("t", noise(0))
        move(source, Settings(data=tmp_path / "new"), lambda *_: loft.save("t", noise(1)))


def test_a_laptops_store_moves_to_postgresql_and_s3(start_server, postgres_url, s3_arguments):
    laptop = start_server()
    ref, board = use_everything(laptop)
    with laptop.connect() as loft:
        tree = loft.load(ref)
        loft.delete_experiment(loft.trial("deleted", "a").experiment)
    moving = "move", "--data", laptop.data, "--to-database", postgres_url, "--to-blobs"
    assert "in use" in offline(*moving, s3_arguments[1])
    laptop.stop()
    assert not offline(*moving, s3_arguments[1])
    assert "already holds a store" in offline(*moving, s3_arguments[1])

    team = start_server("--database", postgres_url, *s3_arguments)
    assert curve(team.http, laptop.token, board) == LOSSES
    with team.connect(token=laptop.token) as loft:
        assert same(loft.load(ref), tree)
        assert loft.save("model", tree).sent_bytes == 0
        assert loft.trial("new", "a").id == 3
        assert loft.fsck(deep=True, trash=True) == []
    with laptop.start().connect() as loft:
        assert same(loft.load(ref), tree)
