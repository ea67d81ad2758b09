"""Runs that the real MLflow wrote, synced from each of its stores."""

import json
import math
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import tensorloft
from tests.support.server import wait_for

FOLDER, DATABASE = STORES = "folder/mlruns", "db/mlflow.db"


@pytest.fixture(scope="module")
def written(write_runs):
    folder, printed = write_runs("mlflow")
    return folder, json.loads(printed.splitlines()[-1])


@pytest.fixture
def copy(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "a copy #1")


def points(loft, tag):
    found = loft.scalars("old", "same", tag, raw=True)
    times = [round(each * 1000) for each in found.wall_times]
    return [list(e) for e in zip(found.steps.tolist(), times, found.values.tolist(), strict=True)]


def add_point(path, step):
    if path.is_dir():
        with next(path.glob("*/*/metrics/val/loss")).open("a") as file:
            file.write(f"1700000003000 2.5 {step}\n")
        return
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "INSERT INTO metrics (key, value, timestamp, run_uuid, step, is_nan) "
            "SELECT key, 2.5, 1700000003000, run_uuid, ?, 0 FROM metrics WHERE key = 'val/loss' "
            "LIMIT 1",
            [step],
        )


@pytest.mark.parametrize("store", STORES)
def test_a_run_equals_what_mlflow_recorded(loft, written, copy, sync, store):
    files = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    notices = "\n".join(sync(copy / store))

    recorded, (good, bad) = written[1][store], loft.trials("old")
    assert [(e.name, e.state) for e in (good, bad)] == [("same", "finished"), ("same-2", "failed")]
    assert good.hparams == {**recorded["params"], "amp": True}
    assert (good.labels, good.note) == (["team=a"], "A note")
    assert good.created.timestamp() == 1_700_000_000
    assert [each.name for each in loft.trials("old", "lr < 0.001")] == ["same"]
    for tag, expected in recorded["metrics"].items():
        for point in expected:  # Its database has the largest float for an infinity.
            point[2] *= math.inf if abs(point[2]) == sys.float_info.max else 1
        assert repr(points(loft, tag)) == repr(expected)
    assert loft.scalars("old", "same", "acc").steps.tolist() == [7]
    assert [(e.step, e.width) for e in loft.images("old", "same", "val/sample")] == [(1, 3), (2, 3)]
    assert len(loft.images("old", "same", "plots/last.png")) == 1
    assert loft.tables("old", "same", "samples.json")[0].rows == [{"prompt": "a", "score": 1}]
    assert "(artifact files: 1; runs that were deleted: 1)" in notices
    assert "2 points of the trial 'same' are hidden" in notices
    assert files == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}


@pytest.mark.parametrize("store", STORES)
def test_a_second_sync_adds_only_what_is_new(loft, written, copy, sync, stored, store):
    sync(written[0] / store)
    trials, series = stored()
    add_point(copy / store, 60)
    sync(copy / store)
    series["same", "val/loss", "scalars"] += 1
    assert stored() == (trials, series)
    assert points(loft, "val/loss")[-1] == [60, 1_700_000_003_000, 2.5]


def test_a_running_run_is_followed(loft, copy):
    path, stop = copy / DATABASE, threading.Event()

    def change(statement):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    change("UPDATE runs SET status = 'RUNNING' WHERE status = 'FINISHED'")
    change("UPDATE metrics SET timestamp = 1000 * strftime('%s') WHERE key = 'acc'")
    with ThreadPoolExecutor(1) as threads:
        following = threads.submit(loft.sync, path, "old", follow=True, stop=stop)
        try:
            wait_for(lambda: [each.state for each in loft.trials()] == ["running", "failed"])
            add_point(path, 60)
            change("UPDATE runs SET status = 'FINISHED' WHERE status = 'RUNNING'")
            wait_for(lambda: loft.trials()[0].state == "finished")
        finally:
            stop.set()
    following.result()
    assert [step for step, *_ in points(loft, "val/loss")] == [0, 10, 20, 30, 40, 50, 60]


def test_damaged_files_are_named_and_the_rest_is_sent(loft, copy, sync):
    metric = next(copy.glob(f"{FOLDER}/*/*/metrics/val/loss"))
    lines = metric.read_bytes().splitlines()
    metric.write_bytes(b"\r\n".join([lines[0], b"\0\0\0", *lines[2:]])[:-1])
    for meta in copy.glob(f"{FOLDER}/*/*/meta.yaml"):
        if "status: 5" in meta.read_text():
            meta.write_text("{")

    notices = "\n".join(sync(copy / FOLDER))

    assert f"{metric} is damaged at offset {len(lines[0]) + 2}" in notices
    assert f"{metric} is cut off" in notices and "meta.yaml is damaged" in notices
    assert [step for step, *_ in points(loft, "val/loss")] == [0, 20, 30, 40]


def test_another_database_is_refused(loft, tmp_path):
    (tmp_path / "mlflow.db").write_text("no database" * 100)
    with pytest.raises(tensorloft.InvalidInput, match="cannot be read as an MLflow database"):
        loft.sync(tmp_path)
    assert loft.experiments() == []
