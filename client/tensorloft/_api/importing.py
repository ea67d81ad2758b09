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
from tensorloft._formats.run_folders import TRAINER_STATE, TrainerState, checkpoint_folders
from tensorloft._formats.unpacking import has_bytes_of
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.structure.folders import FILES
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
    folders = checkpoint_folders(as_local_path(folder), tell)
    state = TrainerState.of(newest := folders[max(folders)])
    trial = open_trial()  # Its attempt begins only once there is something to add.
    stored = {each.step: each for each in trial.versions() if not each.abandoned}
    if shared := [step for step in folders if step in stored]:
        _check_same(session, stored[shared[-1]], folders[shared[-1]])
    latest = trial.latest()
    done = -1 if latest is None or latest.step is None else latest.step
    for step, path in folders.items():
        if step < done and step not in stored:  # It would pass for a rollback.
            tell(f"skipped {path.name}/: the trial is already at step {done}")
    if not (new := [step for step in folders if step > done]):
        return []
    if (
        latest
        and state
        and (before := _stored_state(session, latest))
        and not state.follows(before)
    ):
        raise AlreadyExists(
            f"the training log in {newest} differs from the log in {latest.ref}, so the folder is "
            "from another run; import it under another name"
        )
    with trial:
        if latest:
            trial.mark_resumed(latest)
        curves, pushed = state.curves() if state else {}, []
        for step in new:  # In the order of the run, since a curve is cut where a save was made.
            for at in (each for each in curves if done < each <= step):
                trial.log(curves[at], at)
            done, path = step, folders[step]
            pushed.append(trial.push(path, step, exclude=patterns, notice=tell, progress=progress))
        return pushed


def _stored_state(session: Session, version: Version) -> TrainerState | None:
    paths = [file.path for file in open_version(session, version).outline.manifest.folder.files]
    if TRAINER_STATE not in paths:
        return None
    wanted = LeafSelection(paths.index(TRAINER_STATE), None)
    [data] = open_version(session, version, (FILES,)).fetch([wanted])
    return TrainerState.parse(data.tobytes(), f"{TRAINER_STATE} of {version.ref}")


def _check_same(session: Session, version: Version, folder: Path) -> None:
    manifest = open_version(session, version).outline.manifest
    present = [file for file in manifest.folder.files if os.path.exists(folder / file.path)]
    if not present or not all(has_bytes_of(folder / file.path, file) for file in present):
        raise AlreadyExists(
            f"{version.ref} has the same step as {folder} but different files, so the folder is "
            "from another run; import it under another name"
        )
