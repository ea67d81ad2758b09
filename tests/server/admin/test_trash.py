"""What people delete can be had back, until its time is up or an admin runs gc."""

import json

import numpy as np
import pytest

from tensorloft import AlreadyExists, Conflict, InvalidInput, NotFound
from tensorloft.proto.v1 import runs_pb2, trash_pb2
from tests.server.contents.histories import all_load, history, layers, save_all
from tests.support.people import new_person
from tests.support.server import wait_for
from tests.support.trees import MIB, noise, same

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def train(loft, name="a", steps=(1, 2), experiment="sweep", offset=0):
    with loft.trial(experiment, name) as trial:
        for step in steps:
            trial.log({"loss": step + offset}, step=step)
            trial.log_image("sample", IMAGE, step=step)
            trial.save({"w": np.full(4, step + offset)}, step=step)
    return trial


def weights(loft, name="a", experiment="sweep"):
    """The value that the trial would resume from, and the one that its tree's name gives."""
    trial = loft.get_trial(experiment, name)
    return loft.load(trial.latest())["w"][0], loft.load(f"{experiment}/{name}")["w"][0]


def test_a_version_comes_back_as_it_was(loft):
    saved = [loft.save("t", noise(seed), step=seed, metadata={"seed": seed}) for seed in range(3)]
    assert loft.delete("t@3") == 1
    assert loft.trees() == saved[1:2] and loft.versions("t") == saved[:2]
    assert same(loft.load("t"), noise(1))
    for read in loft.load, loft.stats, lambda ref: loft.alias(ref, "best"), loft.delete:
        with pytest.raises(NotFound):
            read("t@3")
    with pytest.raises(NotFound, match="trash restore t@3"):
        loft.load("t@3")
    [entry] = loft.trash()
    assert (entry.kind, entry.name, entry.deleted_by) == ("version", "t@3", "admin")
    assert entry.size_bytes == saved[2].size_bytes and (entry.expires - entry.deleted).days == 7

    assert loft.undelete(" t@3 ") == 1
    assert loft.versions("t") == saved and same(loft.load("t"), noise(2)) and not loft.trash()
    with pytest.raises(NotFound, match="trash list"):
        loft.undelete("t@3")


def test_a_trees_name_undoes_its_last_deletion_alone(loft):
    for number in range(4):
        loft.save("t", [number])
    loft.delete("t@1")
    loft.delete("t", all_versions=True)
    assert loft.trees() == [] and loft.save("t", [4]).number == 5
    assert loft.undelete("t") == 3
    assert [each.number for each in loft.versions("t")] == [2, 3, 4, 5]
    assert loft.prune("t", keep_last=1) == loft.undelete("t") == 3


def test_compaction_takes_the_newest_version_in_use_for_the_newest(loft):
    saved = save_all(loft, history(3))
    loft.compact("t"), loft.delete("t@3"), loft.compact("t")
    assert layers(loft, "t@2") == []
    loft.undelete("t@3"), loft.compact("t")
    assert layers(loft, "t@3") == [] != layers(loft, "t@2") and all_load(loft, saved)


def test_a_deleted_versions_save_id_and_bytes_make_a_new_version(loft):
    for number in 1, 2:
        made = loft.save("t", noise(0), rank=0, world_size=1, save_id="job")
        assert made.number == number
        loft.delete(made)
    kept = loft.save("u", noise(0))
    assert kept.sent_bytes == 0 and loft.gc(empty_trash=True).emptied_count >= 2
    assert same(loft.load(kept), noise(0))


def test_a_trial_comes_back_with_its_id_curves_media_and_checkpoints(loft):
    trial, _ = train(loft), train(loft, "b")
    before = loft.trials("sweep"), loft.versions("sweep/a"), trial.attempts()
    loft.delete_trial("sweep", "a")
    assert [each.name for each in loft.trials(None)] == ["b"]
    assert [each.trial_id for each in loft.versions("sweep/a")] == [None, None]
    with pytest.raises(NotFound, match=f"trash restore trial:{trial.id}`"):
        trial.attempts()

    assert loft.undelete("sweep/a") == 1
    assert (loft.trials("sweep"), loft.versions("sweep/a"), trial.attempts()) == before
    assert [each.step for each in loft.images("sweep", "a", "sample")] == [1, 2]
    with loft.trial("sweep", "a", resume="must") as again:
        assert again.resume({"w": np.zeros(4, int)})[1] == 2


def test_a_trial_whose_name_was_taken_comes_back_under_another(loft):
    train(loft)
    loft.alias("sweep/a@1", "first")
    loft.delete_trial("sweep", "a")
    train(loft, steps=[1], offset=100)
    with pytest.raises(AlreadyExists, match="--as"):
        loft.undelete("sweep/a")

    loft.undelete("sweep/a", name="old")
    assert weights(loft, "old") == (2, 2) and weights(loft) == (101, 101)
    assert loft.load("sweep/old@first")["w"][0] == loft.load("sweep/a@1")["w"][0] == 1
    assert list(loft.scalars("sweep", "old", "loss").values) == [1, 2]


def test_trials_of_one_name_take_turns_and_never_mix_their_checkpoints(loft):
    train(loft)
    loft.delete_trial("sweep", "a")
    train(loft, steps=[1], offset=100)
    loft.delete_trial("sweep", "a")
    second, first = loft.trash()
    for entry, value, count in (first, 2, 2), (second, 101, 1), (first, 2, 2):
        loft.undelete(entry)
        assert weights(loft) == (value, value) and len(loft.versions("sweep/a")) == count
        loft.delete_trial("sweep", "a")


def test_a_new_name_takes_no_checkpoints_of_a_later_trial_that_was_deleted_too(loft):
    for offset in 0, 100:
        train(loft, offset=offset), loft.delete_trial("sweep", "a")
    loft.undelete(loft.trash()[1], name="first")
    assert weights(loft, "first") == (2, 2) and len(loft.versions("sweep/first")) == 2
    assert [each.ref for each in loft.versions("sweep/a")] == ["sweep/a@3", "sweep/a@4"]


def test_an_experiment_comes_back_with_the_trials_that_it_had(loft):
    train(loft), train(loft, "b"), train(loft, "c", offset=10)
    loft.delete_trial("sweep", "b")
    loft.delete_experiment("sweep")
    assert loft.experiments() == loft.trials(None) == []
    with pytest.raises(Conflict, match="restore the experiment first"):
        loft.undelete("sweep/b")
    train(loft, offset=100)

    loft.undelete("sweep", name="before")
    assert [each.name for each in loft.trials("before")] == ["a", "c"]
    loft.undelete("before/b")
    assert [weights(loft, name, "before") for name in "abc"] == [(2, 2), (2, 2), (12, 12)]
    assert weights(loft) == (102, 102)


def test_a_deleted_checkpoint_follows_its_trial_through_a_rename_and_the_trash(loft):
    trial = train(loft, steps=[1, 2, 3])
    loft.delete("sweep/a@2")
    loft.rename_trial("sweep", "a", "b")
    loft.delete_trial("sweep", "b")
    with pytest.raises(NotFound, match="trash restore sweep/a@2"):
        loft.load("sweep/a@2")
    loft.undelete("sweep/a@2"), loft.undelete("sweep/b")
    found = loft.versions("sweep/b")
    assert [(each.step, each.trial_id) for each in found] == [(n, trial.id) for n in (1, 2, 3)]


def test_one_name_restores_a_trial_and_its_tree_together(loft):
    train(loft)
    loft.delete_trial("sweep", "a"), loft.delete("sweep/a", all_versions=True)
    assert loft.undelete("sweep/a") == 3 and weights(loft) == (2, 2)


def test_a_name_undoes_the_last_deletion_under_it_and_no_earlier_one(loft):
    train(loft), loft.delete_trial("sweep", "a"), train(loft, offset=100)
    loft.delete("sweep/a", all_versions=True)
    assert loft.undelete("sweep/a") == 2 and weights(loft) == (102, 102)

    train(loft, "b"), loft.prune("sweep/b", keep_last=1), loft.delete_trial("sweep", "b")
    assert loft.undelete("sweep/b") == len(loft.versions("sweep/b")) == 1

    train(loft, experiment="model"), loft.delete_experiment("model")
    loft.save("model", [1]), loft.delete("model", all_versions=True)
    assert loft.undelete("model") == 1 and [each.name for each in loft.experiments()] == ["sweep"]
    assert loft.undelete("model") == 1 and weights(loft, experiment="model") == (2, 2)


def test_an_experiment_goes_and_comes_back_with_its_checkpoints_as_one_entry(loft, cli):
    train(loft, steps=[1, 2, 3]), train(loft, "b"), train(loft, experiment="kept")
    loft.delete("sweep/a@1"), loft.alias("sweep/b@1", "production")
    before = loft.versions("sweep/a"), loft.versions("sweep/b")
    cli("experiment", "delete", "sweep", "--checkpoints")
    assert [each.ref for each in loft.trees()] == ["kept/a@2", "sweep/b@1"]
    entries = [(each.name, each.checkpoint_count, each.size_bytes) for each in loft.trash()]
    assert entries == [("sweep", 3, 96), ("sweep/a@1", 0, 32)]
    with pytest.raises(Conflict, match="deleted with its experiment"):
        loft.undelete("sweep/a")

    assert loft.undelete("sweep") == 1
    assert (loft.versions("sweep/a"), loft.versions("sweep/b")) == before
    assert [each.name for each in loft.trash()] == ["sweep/a@1"]
    loft.delete_experiment("sweep", checkpoints=True), loft.gc(empty_trash=True)
    assert [each.ref for each in loft.trees()] == ["kept/a@2", "sweep/b@1"] and not loft.trash()


def test_a_trial_deleted_with_its_checkpoints_keeps_them_apart_from_its_namesakes(loft):
    train(loft), loft.delete_trial("sweep", "a", checkpoints=True)
    assert loft.trees() == [] and loft.undelete("sweep/a@1") == 1
    assert [each.checkpoint_count for each in loft.trash()] == [1]
    assert loft.undelete("sweep/a") == 1 and weights(loft) == (2, 2)

    loft.delete_trial("sweep", "a", checkpoints=True)
    train(loft, steps=[1], offset=100)
    loft.undelete("sweep/a", name="old")
    assert weights(loft, "old") == (2, 2) and weights(loft) == (101, 101)


def test_many_trials_come_back_though_new_ones_have_all_their_trees(loft):
    names = [f"r{number}" for number in range(25)]  # More than two transactions take.

    def fill(value):
        for name in names:
            loft._session.runs.OpenTrial(runs_pb2.OpenTrialRequest(experiment="sweep", name=name))
            loft.save(f"sweep/{name}", [value, name], step=1)

    fill("old"), loft.delete_experiment("sweep", checkpoints=True), fill("new")
    assert loft.undelete("sweep", name="before") == 1 and loft.trash() == []
    for experiment, value in ("before", "old"), ("sweep", "new"):
        for name in names:
            [version] = loft.versions(f"{experiment}/{name}")
            assert version.trial_id == loft.get_trial(experiment, name).id
            assert loft.load(version) == [value, name]


def test_a_trial_that_went_with_its_experiment_names_that(loft):
    train(loft), train(loft, "b"), loft.delete("sweep/a@1"), loft.delete_experiment("sweep")
    for name in "sweep/a", "sweep/b":
        with pytest.raises(Conflict, match=f"trash restore {loft.trash()[0].id}`"):
            loft.undelete(name)
    loft.delete("sweep/b", all_versions=True)
    assert loft.undelete("sweep/b") == 2 and loft.undelete("sweep/a@1") == 1


def test_a_running_job_goes_on_once_its_experiment_is_back(loft):
    with loft.trial("sweep", "a") as trial:
        loft.delete_experiment("sweep")
        trial.log({"loss": 1}, step=1)
        with pytest.raises(NotFound, match=f"trash restore {loft.trash()[0].id}`"):
            trial.flush()
        loft.undelete("sweep")
        trial.log({"loss": 2}, step=2), trial.save({"w": np.full(4, 2)}, step=2)
    assert list(loft.scalars("sweep", "a", "loss").values) == [1, 2] and weights(loft) == (2, 2)


def test_the_trees_of_a_large_experiment_follow_its_new_name(loft):
    names = [f"r{number}" for number in range(30)]  # More than one transaction takes.
    for name in names:
        loft.save(f"sweep/{name}", [name], step=1)
        loft._session.runs.OpenTrial(runs_pb2.OpenTrialRequest(experiment="sweep", name=name))
    loft.delete_experiment("sweep")
    train(loft, "r29", steps=[1], offset=100)
    loft.undelete("sweep", name="old")
    assert [loft.load(f"old/{name}")[0] for name in names] == names
    assert weights(loft, "r29") == (101, 101)

    loft.alias("old/r28@1", "best"), loft.alias(loft.save("new/r28", ["other"]), "best")
    loft.rename_experiment("old", "new")
    found = [loft.get_trial("new", name).latest().name for name in names]
    assert found == [f"old/{name}" if name == "r28" else f"new/{name}" for name in names]


def test_nobody_can_take_anothers_work_past_the_trash(server, loft, workspace):
    train(loft), loft.save("t", [1])
    ada = new_person(server, roles={workspace: "editor"})
    with server.connect(token=ada.token, workspace=workspace) as hers:
        hers.save("t", [2])
        assert hers.delete("t", all_versions=True, permanent=True) == 2
        with hers.trial("sweep", "a") as trial:
            trial.resume()
            for step in 3, 4:
                trial.save({"w": np.zeros(4)}, step=step, keep_last=1)
    assert {(each.name, each.deleted_by) for each in loft.trash()} == {
        (name, ada.name) for name in ("t@1", "sweep/a@1", "sweep/a@2")
    }


def test_each_workspace_has_its_own_trash(server, loft):
    train(loft)
    loft.delete_experiment("sweep"), loft.delete("sweep/a@1")
    with server.connect() as elsewhere:
        for entry in loft.trash():
            assert entry not in elsewhere.trash()
            with pytest.raises(NotFound):
                elsewhere.undelete(entry)


@pytest.mark.parametrize("name", ["a@b", "100% _'\"", "trial:1", " spaced ", "é/日本"])
def test_any_name_is_found_in_the_trash(loft, name):
    loft.trial(name, name).close()
    loft.delete_trial(name, name), loft.delete_experiment(name)
    assert loft.undelete(name) == loft.undelete(f"{name}/{name}") == 1
    assert [each.name for each in loft.trials(name)] == [name]


def test_bad_targets_get_plain_errors(loft):
    loft.delete(loft.save("t", [1]))
    for target in "", "\0", "t@best", "t@0", "version:" + "9" * 18, "x" * 10_000:
        with pytest.raises(NotFound):
            loft.undelete(target)
    with pytest.raises(InvalidInput, match="its original ref"):
        loft.undelete("t@1", name="u")
    with pytest.raises(InvalidInput, match="string"):
        loft.undelete(1)


def test_pages_miss_no_entry_of_one_deletion(loft):
    for number in range(5):
        loft.save("t", [number])
    loft.delete("t", all_versions=True)
    request, names = trash_pb2.ListTrashRequest(page_size=2), []
    for _ in range(3):
        page = loft._session.trash.ListTrash(request)
        names += [each.name for each in page.entries]
        request.page_token = page.next_page_token
    assert names == [f"t@{n}" for n in range(5, 0, -1)] and not request.page_token


def test_gc_empties_the_trash_and_leaves_the_rest(loft):
    train(loft, steps=range(250)[::50]), train(loft, "b"), train(loft, experiment="kept")
    loft.save("t", noise(0, MIB))
    loft.delete("t@1"), loft.delete_trial("sweep", "b"), loft.delete_experiment("sweep")
    assert loft.gc(empty_trash=True).freed_bytes >= MIB and loft.trash() == []
    with pytest.raises(NotFound):
        loft.undelete("sweep")
    assert loft.usage_by("experiment") and weights(loft, experiment="kept") == (2, 2)
    assert len(loft.images("kept", "a", "sample")) == 2 and len(loft.versions("sweep/a")) == 5


def test_the_trash_empties_when_its_time_is_up_and_not_before(start_server):
    server = start_server("--gc-interval-s", 0.05)
    with server.connect() as loft:
        train(loft)
        loft.delete(loft.save("t", noise(0, MIB))), loft.delete_trial("sweep", "a")
        loft.delete(loft.save("garbage", noise(1, MIB)), permanent=True)
        wait_for(lambda: loft.usage()[0].stored_bytes < 2 * MIB)
        assert len(loft.trash()) == 2
    server.arguments += ["--trash-days", str(1 / 86_400)]
    with server.restart().connect() as loft:
        wait_for(lambda: loft.trash() == [] and loft.usage()[0].stored_bytes < MIB)
        assert loft.fsck(deep=True, trash=True) == []
        assert {each.target for each in loft.access.audit(action="trash.empty")} == {"expired"}


def test_a_backup_has_the_trash(start_server, tmp_path):
    server = start_server()
    with server.connect() as loft:
        train(loft)
        loft.delete_experiment("sweep"), loft.delete("sweep/a@2")
        loft.backup(tmp_path / "backup")
    server.cli("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    with start_server(data=tmp_path / "restored").connect() as loft:
        loft.undelete("sweep"), loft.undelete("sweep/a@2")
        assert weights(loft) == (2, 2) and len(loft.images("sweep", "a", "sample")) == 2


def test_the_commands_say_how_to_undo_and_that_works(cli, loft):
    assert "empty" in cli("trash", "list").stderr
    train(loft, "it's")
    assert "trash restore 'sweep/it'\"'\"'s'" in cli("trial", "delete", "sweep", "it's").stderr
    loft.save("t", noise(0))
    assert "trash restore t@1" in cli("rm", "t@1").stderr
    version, trial = json.loads(cli("trash", "list", "--json").stdout)
    assert (version["name"], trial["name"], trial["size_bytes"]) == ("t@1", "sweep/it's", None)
    assert trial["id"] in cli("trash", "list").stdout

    cli("trash", "restore", "t@1"), cli("trash", "restore", trial["id"], "--as", "b")
    assert same(loft.load("t"), noise(0)) and weights(loft, "b") == (2, 2)
    assert not cli("rm", "t@1", "--permanent").stderr and loft.trash() == []
