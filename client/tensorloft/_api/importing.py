"""Bringing in a folder of checkpoints as a trial."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tensorloft._api.loading import open_version
from tensorloft._api.session import Session
from tensorloft._api.trial import Trial
from tensorloft._core.errors import AlreadyExists
from tensorloft._core.progress import Progress
from tensorloft._formats.disk import as_local_path
from tensorloft._formats.run_folders import TRAINER_STATE, checkpoint_folders, trainer_curves
from tensorloft._formats.unpacking import has_bytes_of
from tensorloft._values.versions import Version

log = logging.getLogger("tensorloft")


def import_run(
    session: Session,
    folder: str | os.PathLike[str],
    open_trial: Callable[[], Trial],
    exclude: str | Iterable[str],
    notice: Callable[[str], object] | None,
    progress: Progress | None,
) -> list[Version]:
    tell = notice or log.warning
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    folders = _finished(checkpoint_folders(as_local_path(folder)), tell)
    curves = trainer_curves(folders[max(folders)])
    trial = open_trial()  # Its attempt begins only once there is something to add.
    stored = {each.step: each for each in trial.versions() if not each.abandoned}
    if shared := [step for step in folders if step in stored]:
        _check_same(session, stored[shared[-1]], folders[shared[-1]])
    latest = trial.latest()
    done = -1 if latest is None or latest.step is None else latest.step
    for step, path in folders.items():
        if step < done and step not in stored:  # It would pass for a rollback.
            tell(f"skipped {path.name}/: the trial has gone on to step {done}")
    if not (new := [step for step in folders if step > done]):
        return []
    with trial:
        if latest:
            trial.mark_resumed(latest)
        for step, values in curves.items():
            if step > done:
                trial.log(values, step)
        return [
            trial.push(folders[step], step, exclude=patterns, notice=tell, progress=progress)
            for step in new
        ]


def _finished(folders: dict[int, Path], tell: Callable[[str], object]) -> dict[int, Path]:
    """A Trainer writes its state last, so a newest folder without one was cut short."""
    *earlier, newest = (os.path.exists(path / TRAINER_STATE) for path in folders.values())
    if any(earlier) and not newest:
        tell(f"skipped {folders.pop(max(folders)).name}/: it has no {TRAINER_STATE} yet")
    return folders


def _check_same(session: Session, version: Version, folder: Path) -> None:
    manifest = open_version(session, version).outline.manifest
    present = [file for file in manifest.folder.files if os.path.exists(folder / file.path)]
    if not present or not all(has_bytes_of(folder / file.path, file) for file in present):
        raise AlreadyExists(
            f"{version.ref} is of the same step as {folder} but has other files, so that is "
            "another run; import it under another name"
        )
