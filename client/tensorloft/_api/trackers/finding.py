"""Telling other trackers' files from the rest of a log folder, and listing their runs."""

import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorloft._api.trackers import mlflow_databases, mlflow_folders, wandb_runs
from tensorloft._api.trackers.tracked_runs import Remarks, TrackedRun
from tensorloft._core.errors import InvalidInput


class Found(NamedTuple):
    """A run that has not been read yet."""

    key: tuple[Path, str]
    version: object
    """Differs once a run that was not running has changed."""
    open: Callable[[], TrackedRun | None]
    """Returns None for a run that its tracker has deleted."""


def is_tracker_file(path: Path) -> bool:
    return wandb_runs.is_log(path.name) or mlflow_databases.is_database(path)


class TrackerFiles:
    """Gathers W&B's logs, MLflow's run folders and its databases during the walk of a folder."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def claim(self, folder: Path, names: Collection[str]) -> bool:
        """Take what is a tracker's among a folder's files, and say whether the whole folder is."""
        if mlflow_databases.NAME in names:
            self.paths.append(folder / mlflow_databases.NAME)
        if mlflow_folders.is_run_folder(folder, names):
            self.paths.append(folder)
            return True
        logs = [folder / name for name in sorted(names) if wandb_runs.is_log(name)]
        self.paths += logs
        return bool(logs) and folder.name.startswith(("run-", "offline-run-", "latest-run"))

    def runs(self, remarks: Remarks, unreadable: Callable[[str], object]) -> Iterator[Found]:
        """Yield the runs, or raise `InvalidInput` if a package that they need is missing."""
        paths = dict.fromkeys(Path(os.path.realpath(each)) for each in self.paths)
        # Of two namesakes, the older keeps the name. MLflow's folders alone have random names.
        for path in sorted(paths, key=lambda e: mlflow_folders.start_ms(e) if e.is_dir() else 0):
            is_folder = path.is_dir()
            if is_folder:
                mlflow_folders.yaml_module()
            elif not mlflow_databases.is_database(path):
                wandb_runs.record_type()
            try:
                yield from _runs_in(path, is_folder, remarks)
            except (InvalidInput, OSError) as error:
                unreadable(f"{path} is not sent: {error}")


def _runs_in(path: Path, is_folder: bool, remarks: Remarks) -> Iterator[Found]:
    def open_folder() -> TrackedRun | None:
        return None if mlflow_folders.is_deleted(path) else mlflow_folders.FolderRun(path, remarks)

    if is_folder:
        yield Found((path, ""), (path / mlflow_folders.META).stat().st_mtime_ns, open_folder)
    elif mlflow_databases.is_database(path):
        for run_id, version, is_deleted in mlflow_databases.list_runs(path):
            open_row = partial(mlflow_databases.DatabaseRun, path, run_id, remarks)
            yield Found((path, run_id), version, (lambda: None) if is_deleted else open_row)
    else:
        yield Found((path, ""), path.stat().st_size, partial(wandb_runs.WandbRun, path, remarks))
