import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


@pytest.fixture(scope="package")
def write_runs(tmp_path_factory):
    """Run one of the `jobs` with a tracker kept offline. Return its folder and what it printed."""

    def write(package):
        if not importlib.util.find_spec(package):
            needs.missing(f"the package {package} is not installed")
        folder, home = tmp_path_factory.mktemp(package), tmp_path_factory.mktemp("home")
        homes = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(home))
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("jobs") / f"{package}_runs.py"],
            cwd=folder,
            env={**os.environ, **OFFLINE, **homes},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return folder, done.stdout

    return write


@pytest.fixture
def sync(loft):
    """Sync a path to the experiment "old", and return the notices."""

    def sync(path, experiment="old"):
        loft.sync(path, experiment, notice=(notices := []).append)
        return notices

    return sync


@pytest.fixture
def stored(loft):
    """Return all that an experiment has, to compare it with another."""

    def stored(experiment="old"):
        trials = [(e.name, e.state, e.hparams, e.labels, e.note) for e in loft.trials(experiment)]
        listed = (each for each in loft.series(experiment) if each.plugin != "hparams")
        series = {(each.trial, each.tag, each.plugin): each.point_count for each in listed}
        return trials, series

    return stored
