"""When checkpoints are measured, which ones are compared, and how the results are read."""

import json
import sqlite3
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tensorloft import InvalidInput, NotFound
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import dotted
from tensorloft_server.programs.findings import records, review, rules
from tensorloft_server.programs.findings.backlog import Backlog
from tensorloft_server.programs.findings.figures import FIGURES, Entry, Figures, TensorList
from tensorloft_server.programs.findings.meter import Reading
from tensorloft_server.programs.findings.sketches import Sketch
from tensorloft_server.programs.model_parts import Part, in_model_order, parts_of
from tensorloft_server.programs.summaries import Summary
from tests.server.runs.local_store import opened
from tests.support.server import wait_for
from tests.support.walks import Walk


def kinds(trial):
    return [(each.kind, each.step) for each in trial.findings()]


def count_rows(server, table):
    with sqlite3.connect(server.data / "catalog.sqlite") as catalog:
        return catalog.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_an_alarm_is_announced_once_with_nobody_asking_and_its_figures_go_with_the_trial(
    start_server,
):
    server = start_server()
    with server.connect() as loft:
        with loft.trial("sweep", "a") as trial:
            walk = Walk().save(trial, range(10, 70, 10), spike_at=50, keep_last=1)
            wait_for(lambda: "a finding of kind spike at step 50" in server.log())
            walk.save(trial, [70, 80], keep_last=1)
            assert kinds(trial) == [("spike", 50)]
        assert server.log().count("has a finding") == 1
        assert count_rows(server, "checkpoint_figures") == 8
        loft.delete_trial("sweep", "a")
        loft.gc(empty_trash=True)
    assert count_rows(server, "checkpoint_figures") == count_rows(server, "tensor_lists") == 0


def test_with_measuring_off_a_question_measures_what_is_stored(small_server, small_loft):
    before = count_rows(small_server, "measured_checkpoints")
    with small_loft.trial("unmeasured", "a") as trial:
        Walk().save(trial, range(10, 70, 10), spike_at=50)
        small_loft.gc()  # It would wait for the background.
        assert count_rows(small_server, "measured_checkpoints") == before
        assert kinds(trial) == [("spike", 50)]


def test_a_checkpoint_is_compared_with_its_parent_and_not_with_an_abandoned_one(loft):
    with loft.trial("sweep", "a") as trial:
        trial.resume()
        Walk().save(trial, range(10, 70, 10), spike_at=50)
        assert kinds(trial) == [("spike", 50)]
    with loft.trial("sweep", "a") as trial:
        state, _ = trial.resume(version="sweep/a@step=40")
        Walk(seed=1, state=state).save(trial, [70, 80])
        assert kinds(trial) == []
    with loft.trial("sweep", "a") as trial:  # Back to the branch that had the spike.
        state, _ = trial.resume(version="sweep/a@6")
        Walk(seed=2, state=state).save(trial, [70])
        assert kinds(trial) == [("spike", 50)]


def test_a_new_run_of_the_same_name_is_not_compared_with_the_earlier_one(loft):
    for steps in [10, 20], [50, 60]:
        with loft.trial("sweep", "a") as trial:
            trial.mark_started()
            trial.save({"w": np.full(9, steps[0], np.float32)}, steps[0])
            trial.save({"w": np.full(9, 50, np.float32)}, steps[1])
    [finding] = trial.findings()
    assert "2 checkpoints from step 50 to step 60" in finding.message


def test_masks_scores_and_the_first_step_of_a_warm_up_are_no_findings(loft):
    walk = Walk()
    extras = {"causal": np.float32([[0, -np.inf]]), "observer.min_val": np.float32([np.inf])}
    extras["callbacks"] = {"best": np.float32([np.nan])}
    with loft.trial("sweep", "a") as trial:
        for step in 0, 1, 2, 3, 4:
            state = walk.step() if step > 1 else walk.state
            trial.save({**state, **extras, "val_loss": np.float32(np.nan)}, step)
        assert trial.findings() == []


def test_a_run_without_weights_or_whose_tensors_change_is_judged_too(loft):
    walk = Walk()
    with loft.trial("sweep", "a") as trial:
        assert trial.findings() == []
        trial.save({"note": "text"}, 0)
        assert trial.findings() == []
        for step in range(10, 70, 10):
            grown = {"head": np.full((step, 2), 0.5 if step < 60 else np.nan), "no": np.zeros(0)}
            trial.save({**walk.step(spike=step == 50), **grown}, step)
        assert kinds(trial) == [("spike", 50), ("nonfinite", 60)]


def test_the_command_takes_a_trial_or_an_experiment(cli, loft):
    for name, spike_at in ("good", None), ("odd/\u202e", 50):
        with loft.trial("sweep", name) as trial:
            Walk().save(trial, range(10, 70, 10), spike_at=spike_at)
    assert cli("findings", "sweep", "good", "--check").stderr == "Nothing was found.\n"
    done = cli("findings", "sweep", "--check", check=False)
    assert done.returncode == 3
    assert done.stdout.startswith("Alarm: spike at step 50 of sweep/odd/\\u202e\n  layers.2.w ")
    [row] = json.loads(cli("findings", "sweep/odd/\u202e", "--json").stdout)
    assert (row["kind"], row["step"], row["paths"]) == ("spike", 50, ["layers.2.w"])
    assert "good" in cli("findings", "sweep/god", check=False).stderr


def part_at_step_30(loft, experiment, **rule):
    for name in "a", "b":
        walk = Walk()
        with loft.trial(experiment, name) as trial:
            trial.log_hparams({"lr": 0.1, "nan": np.nan, "fused": name == "b"} | {name: 1})
            for step in range(10, 60, 10):
                state = walk.step()
                if name == "b" and step == 30:
                    state["layers"][1]["w"] *= 1.01
                    state["layers"][3]["w"] *= 2
                trial.save({**state, "host": name}, step, **rule)


@pytest.mark.parametrize("rule", [{}, {"keep_last": 1}])
def test_the_first_difference_of_two_runs_has_its_step_tensors_and_hyperparameters(loft, cli, rule):
    part_at_step_30(loft, "twins", **rule)

    found = loft.first_difference("twins/a", "twins/b")

    assert (found.step, found.last_equal_step) == (30, 20)
    assert found.paths == [("layers", 3, "w"), ("layers", 1, "w")]
    assert found.relative_norms == pytest.approx([1, 0.01], rel=0.3 if rule else 1e-4)
    assert found.hparams == {"a": (1, None), "b": (None, 1), "fused": (False, True)}
    assert found.refs == (None if rule else ("twins/a@3", "twins/b@3"))
    assert loft.first_difference(loft.get_trial("twins", "a"), "twins/a") is None
    printed = cli("first-difference", "twins/a", "twins/b").stdout
    assert printed.startswith("The runs first differ at step 30, in 2 tensors.")
    assert json.loads(cli("first-difference", "twins/a", "twins/b", "--json").stdout)["step"] == 30


def test_equal_checkpoints_are_not_read(small_loft, without_blobs):
    part_at_step_30(small_loft, "unread")
    small_loft.diff("unread/a@3", "unread/b@3")
    with without_blobs():
        assert small_loft.first_difference("unread/a", "unread/b").step == 30


def test_runs_that_cannot_be_compared_are_not_called_equal(loft):
    loft.save("a", np.ones(2), step=1), loft.save("b", np.zeros(2), step=2)
    with pytest.raises(NotFound, match="no checkpoint at the same step"):
        loft.first_difference("a", "b")
    with pytest.raises(NotFound, match="no tree named 'c'"):
        loft.first_difference("a", "c")
    with pytest.raises(InvalidInput, match="whole run"):
        loft.first_difference("a@1", "b")
    loft.save("a", np.ones(2), step=2)
    assert loft.first_difference("a", "b").paths == [()]


@pytest.mark.parametrize("where", [np.s_[:], np.s_[7], np.s_[:, 64], np.s_[5, 5]], ids=str)
def test_a_sketch_gives_the_norm_of_a_change_of_any_form(where):
    change, sketch = np.zeros((1024, 512)), Sketch()
    change[where] = 3
    list(sketch.adding(change.reshape(8, -1)))
    assert np.linalg.norm(sketch.sums) == pytest.approx(np.linalg.norm(change), rel=0.3)


def test_a_tensors_part_is_told_from_its_name():
    expected = {
        "model.attn.v.weight": Part.WEIGHT,
        "encoder.mu.weight": Part.WEIGHT,
        "model.target_embedding.weight": Part.WEIGHT,
        "bn1.running_var": Part.BUFFER,
        "batch_stats.BatchNorm_0.mean": Part.BUFFER,
        "ema_params.w": Part.BUFFER,
        "1.0.mu.Dense_0.kernel": Part.OPTIMIZER,
        "1.0.nu.Dense_0.kernel": Part.OPTIMIZER,
        "optimizer_states.0.state.3.sum": Part.OPTIMIZER,
        "anything.state.3.exp_avg_sq": Part.OPTIMIZER,
        "callbacks.ModelCheckpoint.kth_value": Part.OTHER,
    }
    paths = [(name,) for name in expected]
    assert parts_of(paths, [(2,)] * len(paths)) == list(expected.values())


@pytest.mark.parametrize("is_sorted", [False, True])
def test_layers_come_in_the_models_order_even_if_their_names_were_sorted(is_sorted):
    layers = [f"model.layers.{n}.w" for n in range(12)]
    names = ["model.embed_tokens.w", *layers, "model.norm.w", "lm_head.w"]
    names = names if is_sorted else names[::-1]
    tree = dict.fromkeys(sorted(names) if is_sorted else names, np.zeros(1))
    outline = Outline(encode_tree(tree).manifest)
    assert [dotted(outline.paths[n]) for n in in_model_order(outline)] == names


def test_a_trial_that_saves_too_fast_has_checkpoints_skipped_and_holds_up_no_other():
    measured, started, may_go = [], threading.Event(), threading.Event()

    def measure(version, *_):
        started.set()
        may_go.wait()
        measured.append(version.id)

    backlog = Backlog(threading.Event(), measure, lambda _: None, lambda: False)
    for number, trial_id in enumerate([1] * 10 + [2]):
        backlog.add_saved(SimpleNamespace(id=number, trial_id=trial_id, size_bytes=2**29), b"row")
        started.wait()
    may_go.set()
    backlog.hurry(60)
    backlog.stop()
    assert measured == [0, 8, 10, 9]


def test_checkpoints_measured_during_a_review_keep_their_sketches_until_their_own(
    tmp_path, monkeypatch
):
    def add(*steps):
        """As for checkpoints that retention has deleted, whose one value grows by 1 a step."""
        for step in steps:
            saved = {"attempt_id": None, "saved_at": step, "created_us": step}
            version = SimpleNamespace(id=step, trial_id=store.trial.id, step=step, **saved)
            values, sketches = np.array([(step, step, 0)], FIGURES), np.eye(1, 64, dtype="<f4")
            figures = Figures(TensorList([Entry(("w",), "float32", (1,))]), values, sketches)
            kept.add(version, Reading(figures, {"w": Summary()}))

    def judge_while_more_are_measured(*arguments):
        add(*range(3, 13))
        return rules.judge(*arguments)

    monkeypatch.setattr(records, "_SKETCH_BYTES", 0)
    monkeypatch.setattr(review, "judge", judge_while_more_are_measured)
    with opened(tmp_path) as store:
        kept = records.Records(store.catalog)
        reviewer = review.Reviewer(store.catalog, kept)
        add(1, 2)
        reviewer.review(store.trial.id)
        line = reviewer.review(store.trial.id).measured
        with store.catalog.read() as connection:
            updates = kept.updates(connection, line)
            sketched = [e.step for e in line if kept.figures(connection, e).sketches is not None]
    assert [updates[step]["norm"].item() for step in range(2, 13)] == [1] * 11
    assert sketched == [9, 10, 11, 12]
