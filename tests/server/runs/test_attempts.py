"""Launches that resume, roll back, fork, evaluate, run side by side and arrive late."""

from math import nan

import numpy as np
import pytest

import tensorloft
from tensorloft._transport.paging import items
from tensorloft._values.hparams import decode_hparams, encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1 import trees_pb2
from tests.server.runs.launches import CRASHED, FAILED, FINISHED, RUNNING, Run, keeping, ref_of
from tests.support.server import wait_for


@pytest.fixture
def run(loft):
    return Run(loft)


@pytest.mark.parametrize("how", ["resumed", "by hand", "released client"])
def test_a_diverged_checkpoint_never_takes_a_later_launchs_score(run, how):
    reports = how != "released client"
    _, good, _ = run.launch(reports=reports).train({10: 3, 20: 2, 30: nan})
    second = run.launch(good if how == "resumed" else None, reports=reports)
    second.log({30: 1.0})
    second.train({40: 2.5})
    assert (run.best().version.step, run.best().value) == (20, 2)
    request = trees_pb2.PruneVersionsRequest(name="sweep/a", trial_id=run.id, **keeping(1, 1))
    assert run.trees.PruneVersions(request).deleted_count == 2
    assert run.steps() == [20, 40]
    second.train({50: 1.5})
    assert run.best().version.step == 50
    assert len(second.warnings) == (how == "by hand")


def test_a_version_with_no_score_is_named_before_it_is_deleted(run):
    launch, rule = run.launch(), keeping(1, 1)
    launch.log({2: 1})
    launch.save(3, retention=rule)
    launch.train({6: 1}, retention=rule)
    assert run.steps() == [3, 6]
    assert ["sweep/a@1 (step 3)" in each for each in launch.warnings] == [True]
    launch.train({12: 2}, retention=keeping(1, 1, "misspelt"))
    assert run.steps() == [3, 6, 12]
    launch.train({18: 2}, retention=rule)
    assert run.steps() == [6, 18]


def test_a_resume_replaces_every_tag_once_it_has_trained_and_the_rest_can_be_read(run):
    first = run.launch()
    start, last = first.train({10: 1, 30: 2})
    first.log({25: 0.1}, "eval")
    second = run.launch(start)
    assert (run.latest(), run.latest(second), run.curve("eval")) == (last, start, {25: 0.1})
    second.log({40: 0.5}, "eval")
    assert (run.curve("eval"), run.curve(), run.latest()) == ({40: 0.5}, {10: 1}, start)
    assert run.summary() == {"loss": (1, 10, 1, 1, 1), "eval": (1, 40, 0.5, 0.5, 0.5)}
    assert run.curve("eval", attempt_id=run.attempts()[0].id) == {25: 0.1}
    run.launch(last).log({31: 3})
    assert (run.curve("eval"), run.curve()) == ({25: 0.1}, {10: 1, 30: 2, 31: 3})
    assert [each.abandoned for each in run.attempts()] == [False, True, False]


def test_ranks_replace_nothing_of_each_other_and_score_for_each_other(run):
    [start] = run.launch().train({10: 5})
    saver, logger = run.launch(start), run.launch(start)
    saver.log({11: 1}, "speed")
    logger.log({11: 4, 20: 3})
    saver.save(20, retention=keeping(1))
    assert (run.curve(), run.curve("speed")) == ({10: 5, 11: 4, 20: 3}, {11: 1})
    assert (run.best().value, run.steps()) == (3, [20])
    saver.end(FAILED)
    logger.end()
    assert run.trial.state == RUNNING  # The first launch's heartbeat has not run out.


def test_an_evaluator_scores_and_neither_replaces_nor_masks_the_trainer(run):
    trainer = run.launch()
    first, _, last = trainer.train({10: 3, 20: 2, 30: 1})
    trainer.end(FAILED)
    by_hand, resuming, idle = run.launch(), run.launch(first), run.launch(first)
    by_hand.log({20: 0.2, 30: 0.3}, "val")
    assert run.best("val").version.step == 20
    resuming.log({10: 0.1}, "val")
    for each in by_hand, resuming, idle:
        each.end()
    assert (run.best("val").version.step, run.latest().number) == (10, last.number)
    assert (len(run.curve()), len(run.curve("val")), len(run.attempts())) == (3, 3, 4)
    assert run.trial.state == FAILED


def test_what_arrives_late_takes_its_place_and_revives_nothing(run):
    old = run.launch(timeout_s=0.001)
    [start] = old.train({10: 3})
    then = next(run.clock)
    new = run.launch(start)
    new.train({15: 2, 18: 1})
    new.end()
    old.log({20: 9}, at=then)
    old.save(20, at=then, retention=keeping(1))
    assert (run.latest().step, run.curve()) == (18, {10: 3, 15: 2, 18: 1})
    assert [(e.step, e.abandoned) for e in run.versions() if e.step > 15] == [
        (20, True),
        (18, False),
    ]
    assert run.summary()["loss"] == (3, 18, 1, 1, 3)
    wait_for(lambda: [each.state for each in run.attempts()] == [CRASHED, FINISHED])
    new.report(RUNNING)
    assert run.trial.state == FINISHED


def test_a_fork_begins_with_its_parents_line_and_outlives_it(run, loft):
    first = run.launch()
    hparams = {"lr": 1.0, "layers": [1, 2], "seed": 2**70, "note": None, "depth": 3}
    first.log(
        {1: 5},
        hparams=encode_hparams(hparams),
        media=[{"tag": "t", "step": 1, "text": "é", "wall_time": 1}],
    )
    early, wanted, _ = first.train({10: 3, 20: 2, 30: 1})
    second = run.launch(early)
    second.log({20: 7})
    child = Run(loft, name="b", clock=run.clock)
    child.launch(wanted).log({21: 9, 22: 9})
    fork = child.launch(wanted)
    fork.log({21: 4}, hparams=encode_hparams({"depth": 4}))
    second.save(40, retention=keeping(1))
    assert (run.steps(), ref_of(child.latest())) == ([20, 40], ref_of(wanted))
    loft.delete_trial("sweep", "a")
    assert len(child.curve(raw=True)) == 5
    assert child.curve() == {1: 5, 10: 3, 20: 2, 21: 4}
    request = pb.ReadMediaRequest(experiment="sweep", trial="b", tag="t", plugin="text")
    assert [each.text for each in child.runs.ReadMedia(request).points] == ["é"]
    [row] = child.runs.SummarizeTrials(pb.SummarizeTrialsRequest(experiment="sweep")).summaries
    assert repr(decode_hparams(row.hparams)) == repr(dict(sorted({**hparams, "depth": 4}.items())))
    assert row.trial.forked_from == "sweep/a@2"


def test_a_tree_follows_its_trial_and_a_namesake_shares_nothing(loft):
    loft.save("sweep/a", {"w": 1}, step=5)
    run = Run(loft)
    assert run.latest().step == 5
    loft.save("sweep/a", {"w": 2}, step=6)
    run.alias("sweep/a@1", "good")
    run.rename("b")
    assert (run.trial.tree_name, loft.load("sweep/b"), loft.load("sweep/a")) == (
        "sweep/b",
        {"w": 2},
        {"w": 2},
    )
    namesake = Run(loft)
    with pytest.raises(tensorloft.NotFound):
        loft.load(namesake.trial.tree_name)
    assert ref_of(namesake.launch().save(1)) == "sweep/a@3"
    assert ref_of(run.launch(reports=False).save(7)) == "sweep/b@3"
    assert (
        loft.load("sweep/a@1") == loft.load("sweep/b@good") == loft.load("sweep/a@good") == {"w": 1}
    )
    loft.rename_experiment("sweep", "other")
    loft.delete_trial("other", "b")
    assert Run(loft, "other", "b").versions() == []
    assert loft.load("sweep/a@2") == loft.load("other/b@2") == {"w": 2}


def test_every_trial_has_a_tree_of_its_own(loft):
    names = ("a/b", "c"), ("a", "b/c"), ("é" * 150, "x" * 300), ("é" * 150, "x" * 301), ("@", "@")
    saved = [Run(loft, *each).launch().save(1) for each in names]
    assert len({each.name for each in saved}) == len(names)
    assert saved[-1].name == "%40/%40"


def test_an_alias_moves_on_a_condition_keeps_its_version_and_has_a_history(run, loft):
    launch = run.launch()
    launch.train({1: 1, 2: 1})
    for _ in range(2):
        assert run.alias("sweep/a@2", "prod", expected_number=0, request_id="r").aliases == ["prod"]
    with pytest.raises(tensorloft.Conflict, match="points to sweep/a@2"):
        run.alias("sweep/a@1", "prod", expected_number=1)
    run.alias("sweep/a@1", "prod", expected_number=2)
    launch.save(3, retention=keeping(1))
    assert run.steps() == [1, 3]
    with pytest.raises(tensorloft.Conflict, match="unalias"):
        loft.delete("sweep/a@1")
    run.trees.DeleteAlias(trees_pb2.DeleteAliasRequest(ref="sweep/a@prod"))
    loft.delete("sweep/a@1")
    history = run.trees.ListAliasChanges(trees_pb2.ListAliasChangesRequest(ref="sweep/a@prod"))
    assert [each.ref for each in history.changes] == ["sweep/a@2", "sweep/a@1", ""]


def test_a_name_can_be_required_to_be_new_or_to_be_there(run):
    def open_trial(name, resume, request_id=""):
        fields = {"experiment": "sweep", "name": name, "request_id": request_id}
        return run.runs.OpenTrial(pb.OpenTrialRequest(**fields, resume=f"RESUME_POLICY_{resume}"))

    with pytest.raises(tensorloft.NotFound):
        open_trial("b", "MUST")
    assert open_trial("b", "NEVER", "r").created
    assert open_trial("b", "NEVER", "r").created
    assert not open_trial("b", "MUST").created
    with pytest.raises(tensorloft.AlreadyExists):
        open_trial("b", "NEVER", "another")


def test_images_text_and_histograms_read_back_a_page_at_a_time(run):
    values = {
        "images": {"image": {"width": 2, "height": 1, "encoded": b"png"}},
        "text": {"text": "**é**"},
        "histograms": {"histogram": {"edges": [0, 0.1, 2], "counts": [3, 4]}},
    }
    launch = run.launch()
    for plugin, value in values.items():
        logged = [pb.MediaPoint(tag="t", step=step, wall_time=1, **value) for step in range(40)]
        launch.log({}, media=logged)
        place = {"experiment": "sweep", "trial": "a", "tag": "t", "plugin": plugin}
        request = pb.ReadMediaRequest(**place, min_step=2, page_size=25)
        assert list(items(run.runs.ReadMedia, request, "points")) == logged[2:]


def test_the_library_rolls_a_diverged_run_back_and_keeps_its_best_checkpoint(loft):
    rule = {"keep_last": 2, "keep_best": 1, "metric": "loss"}
    with loft.trial("sweep", "a") as trial:
        for step, loss in (10, 3), (20, 2), (30, nan):
            trial.log({"loss": loss}, step=step)
            trial.save({"w": np.float32([loss])}, step, **rule)
        assert trial.resume(version=trial.last_finite())[1] == 20
        for step, loss in (30, 2.6), (40, 2.5), (50, 2.4):
            trial.log({"loss": loss}, step=step)
            trial.save({"w": np.float32([loss])}, step, **rule)
    read = loft.get_trial("sweep", "a")
    assert [each.step for each in read.versions()] == [20, 40, 50]
    assert (read.best("loss").step, read.state, len(read.attempts())) == (20, "finished", 2)
    assert loft.scalars("sweep", "a", "loss").values.tolist() == [3, 2, 2.6, 2.5, 2.4]
