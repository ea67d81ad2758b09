"""Runs that the real wandb wrote, synced; and a script of W&B's, moved here."""

import io
import math
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorloft
from tensorloft._api.trackers import copying
from tests.support import events, needs
from tests.support.server import wait_for

SCRIPT = Path(__file__).with_name("jobs") / "wandb_script.py"
LOSSES = [0.1, 1 / 3, math.nan, math.inf, -math.inf, 5e-324, -0.0]
CHANGED_LINES = {
    "import wandb": "import tensorloft",
    "run = wandb.init(": 'run = tensorloft.connect().trial("digits", "baseline", hparams=config, '
    'labels=["linear"], note="First")',
    'run.log({"sample"': 'run.log({"sample": tensorloft.Image(picture, caption=f"epoch {epoch}")})',
    'run.log({"predictions"': 'run.log({"predictions": [dict(guess=a, truth=b) for a, b in rows]})',
    "run.finish()": "run.close()",
}


@pytest.fixture(scope="module")
def written(write_runs):
    return write_runs("wandb")[0] / "wandb"


@pytest.fixture
def log(written, tmp_path):
    """The log of the Trainer's kind of run, in a copy of its folder that a test may change."""
    source = (written / "latest-run").resolve()
    return next(shutil.copytree(source, tmp_path / "wandb" / source.name).glob("*.wandb"))


def curve(loft, tag, name="baseline", experiment="old"):
    found = loft.scalars(experiment, name, tag)
    return list(zip(found.steps.tolist(), found.values.tolist(), strict=True))


def pixels(image):
    return np.asarray(needs.module("PIL.Image").open(io.BytesIO(image.encoded))).tolist()


def test_a_script_changes_only_its_import_init_log_and_finish_lines(
    loft, server, workspace, written, sync, stored, monkeypatch
):
    before = [line for line in SCRIPT.read_text().splitlines()[1:] if line]
    after = [
        next(
            (line.partition(a)[0] + b for a, b in CHANGED_LINES.items() if a in line),
            line,
        )
        for line in before
    ]
    assert len(before) == 22 and "wandb" not in "".join(after)
    assert sum(a != b for a, b in zip(before, after, strict=True)) == len(CHANGED_LINES)
    monkeypatch.setenv("TENSORLOFT_ADDRESS", server.address)
    monkeypatch.setenv("TENSORLOFT_TOKEN", server.token)
    monkeypatch.setenv("TENSORLOFT_WORKSPACE", workspace)
    exec("\n".join(after), names := {})
    names["run"].loft.close()

    # It gives the trial that W&B's own record of the unchanged script gives.
    sync(*set(written.glob("offline-run-*")) - {(written / "latest-run").resolve()})
    assert stored("digits") == stored("old")
    hparams = {"epochs": 3, "lr": 0.1, "model/width": 4}
    assert stored("old")[0] == [("baseline", "finished", hparams, ["linear"], "First")]
    ours, theirs = (
        [
            *(curve(loft, tag, experiment=each) for tag in ("train/loss", "val/loss", "epoch")),
            [(e.step, e.text) for e in loft.texts(each, "baseline", "status")],
            [(e.step, e.caption, pixels(e)) for e in loft.images(each, "baseline", "sample")],
            [(e.step, e.columns, e.rows) for e in loft.tables(each, "baseline", "predictions")],
        ]
        for each in ("digits", "old")
    )
    assert ours == theirs and list(map(len, ours)) == [24, 3, 24, 3, 3, 3]


def test_a_run_has_what_was_logged_on_the_axes_that_it_defined(loft, log, sync):
    notices = sync(log.parent.parent)

    [trial] = loft.trials("old")
    assert (trial.state, trial.labels, trial.note) == ("failed", ["a", "b", "group=g"], "Edited")
    hparams = {"lr": 1e-4, "seed": 2**62 + 1, "opt/name": "adam", "added": True}
    assert trial.hparams == {**hparams, "hf_token": "***"}
    losses = loft.scalars("old", "baseline", "train/loss")
    assert losses.steps.tolist() == [10, 20, 30, 40, 50, 60, 70]
    assert repr(losses.values.tolist()) == repr(LOSSES)
    assert trial.created.timestamp() <= losses.wall_times[0] < log.stat().st_mtime
    assert curve(loft, "nested/x")[-1] == (70, 7)
    assert curve(loft, "eval/loss") == [(70, 0.25)]
    assert curve(loft, "late") == [(4096, 1.5)]
    assert curve(loft, "by_epoch") == [(7, 1)]
    assert curve(loft, "summary/best") == [(70, 0.1)]
    images = [(e.step, e.caption, pixels(e)[0][0]) for e in loft.images("old", "baseline", "batch")]
    assert images == [(70, "c1", [1, 1, 1]), (70, "c2", [2, 2, 2])]
    [histogram] = loft.histograms("old", "baseline", "weights")
    assert (histogram.edges.tolist(), histogram.counts.tolist()) == ([0, 0.5, 1], [1, 2])
    assert loft.texts("old", "baseline", "long")[0].text == "x" * 70_000
    reader = loft.get_trial("old", "baseline")
    assert reader.output() == "a line of output\n100%\na warning\n"
    assert [each.exit_code for each in reader.attempts()] == [1]
    assert "some data is not imported (values of the type html-file: 1)" in notices
    assert any("'epoch' has values that are not whole" in each for each in notices)


def test_each_project_is_an_experiment_and_namesakes_stay_apart(loft, written, cli):
    assert "digits, lm" in cli("sync", written).stderr
    assert [(e.experiment, e.name) for e in loft.trials(order_by="created")] == [
        ("digits", "baseline"),
        ("lm", "baseline"),
    ]
    assert sorted(e.name for e in loft.sync(written, "old").trials) == ["baseline", "baseline-2"]


def test_a_second_sync_of_any_copy_stores_nothing_and_undoes_no_edit(
    loft, written, log, sync, stored
):
    sync(written / "latest-run")
    loft.get_trial("old", "baseline").annotate(["best"])
    loft.rename_trial("old", "baseline", "kept")
    before = stored(), loft.trials("old")[0].updated
    assert sync(log) == []
    assert (stored(), loft.trials("old")[0].updated) == before
    assert loft.get_trial("old", "kept").output().count("a warning") == 1


def test_the_folders_of_one_run_are_attempts_of_one_trial(loft, written, sync):
    sync(written.with_name("resumed"))
    assert curve(loft, "loss", "twice") == [(1, 4), (2, 4), (3, 1)]
    assert len(loft.get_trial("old", "twice").attempts()) == 2


def test_a_run_that_resumed_offline_goes_on_unless_it_gives_its_steps(loft, written, sync):
    for _ in range(2):
        sync(written.with_name("resumed"))
        assert curve(loft, "loss", "on") == list(enumerate([0, 0, 1, 1, 3, 3]))


def test_syncs_side_by_side_store_each_point_once(log, sync, stored, monkeypatch):
    sync(log, "alone")
    monkeypatch.setattr(copying, "_BATCH_BYTES", 200)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(sync, [log] * 3))
    assert stored() == stored("alone")


def test_a_growing_log_is_followed(loft, log, sync, stored):
    sync(log, "whole")
    data, stop = log.read_bytes(), threading.Event()
    log.write_bytes(b"")
    with ThreadPoolExecutor(1) as threads:
        following = threads.submit(loft.sync, log.parent.parent, "old", follow=True, stop=stop)
        try:
            log.write_bytes(data[:40_000])  # It ends inside the long text.
            wait_for(lambda: len(loft.experiments()) == 2 and len(loft.series("old")) > 3)
            assert loft.trials("old")[0].state == "running"
            log.write_bytes(data)
            wait_for(lambda: loft.trials("old")[0].state == "failed")
        finally:
            stop.set()
    assert [each.name for each in following.result().trials] == ["baseline"]
    assert stored() == stored("whole")


def test_a_cut_off_log_keeps_what_came_before_and_is_completed_later(
    loft, log, sync, stored, monkeypatch
):
    data, now = log.read_bytes(), time.time
    log.write_bytes(data[:40_000])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() + 1000)
        assert any("is cut off or damaged at offset" in each for each in sync(log))
    assert loft.trials("old")[0].state == "crashed"
    assert len(curve(loft, "train/loss")) == 7

    log.write_bytes(data)
    sync(log), sync(log, "whole")
    assert stored() == stored("whole")


def test_damage_is_named_and_read_past(loft, log, sync):
    data = bytearray(log.read_bytes())
    data[data.rindex(b"0.3333333333333333")] = ord("9")
    log.write_bytes(data)
    shutil.rmtree(log.parent / "files" / "media" / "images")

    notices = "\n".join(sync(log))

    assert f"{log} is damaged at offset" in notices and "unreadable or too large: 2" in notices
    assert [step for step, _ in curve(loft, "train/loss")] == [10, 30, 40, 50, 60, 70]


def test_a_file_outside_the_run_is_not_sent(loft, log, sync, tmp_path):
    for each in (log.parent / "files" / "media" / "images").iterdir():
        each.symlink_to(shutil.move(each, tmp_path))
    assert "unreadable or too large: 2" in "\n".join(sync(log))
    assert "batch" not in [each.tag for each in loft.series("old")]


def test_what_cannot_be_read_at_all_is_an_error(loft, log, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
        with pytest.raises(tensorloft.InvalidInput, match=r"install `tensorloft\[wandb\]`"):
            loft.sync(log.parent)
    log.write_text("<html>Sign in</html>")
    with pytest.raises(tensorloft.InvalidInput, match="begins with b'<html>S'"):
        loft.sync(log.parent)
    assert loft.experiments() == []


def test_event_files_beside_a_wandb_folder_are_sent_alone(loft, log, sync, tmp_path):
    events.append(tmp_path / "run", events.scalar(1, 0.5))
    [notice] = sync(tmp_path)
    assert "sync their own folder" in notice
    assert [each.name for each in loft.trials("old")] == ["run"]
