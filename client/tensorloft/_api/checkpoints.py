"""A trial's checkpoints: describing new ones, finding them, and resuming from them."""

import logging
import os
from contextlib import suppress
from typing import Any

from tensorloft._api.files import write_files
from tensorloft._api.launch import Launch
from tensorloft._api.loading import load, open_version
from tensorloft._api.logged_values import as_step
from tensorloft._api.save_options import describe_metric
from tensorloft._api.trees import read_versions
from tensorloft._core.errors import InvalidInput, NotFound, Unavailable
from tensorloft._core.progress import Progress
from tensorloft._transport.download import Download
from tensorloft._transport.spool.journal import journals_of
from tensorloft._transport.spool.saves import SpooledTree, newest_checkpoint
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.versions import Version, decode_version, ref_text
from tensorloft.proto.v1 import programs_pb2, runs_pb2
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.runs_pb2 import RESUME_POLICY_MUST

log = logging.getLogger("tensorloft")


def versions(launch: Launch) -> list[Version]:
    return read_versions(launch.session, pb.ListVersionsRequest(trial_id=_settled_id(launch)))


def latest(launch: Launch) -> Version | None:
    message = _latest(launch)
    return decode_version(message) if message else None


def best(launch: Launch, metric: str, mode: str | None) -> Version:
    request = pb.GetBestVersionRequest(
        metric=describe_metric(metric, mode), trial_id=_settled_id(launch)
    )
    return decode_version(launch.session.trees.GetBestVersion(request).version)


# These two have no deadline, since the server may have many checkpoints to read.


def last_finite(launch: Launch) -> Version:
    request = programs_pb2.GetLastFiniteRequest(
        trial_id=_settled_id(launch), attempt_key=launch.attempt_key
    )
    return decode_version(launch.session.programs.GetLastFinite(request, timeout=None).version)


def first_nonfinite(launch: Launch) -> Version:
    request = programs_pb2.GetFirstNonfiniteRequest(
        trial_id=_settled_id(launch), attempt_key=launch.attempt_key
    )
    return decode_version(launch.session.programs.GetFirstNonfinite(request, timeout=None).version)


def resume(
    launch: Launch, like: Any, framework: str, version: str | Version | None
) -> tuple[Any, int | None]:
    found = find_to_resume(launch, version)
    if found is None:
        launch.declare(runs_pb2.ATTEMPT_KIND_STARTS)
        return like, None
    if isinstance(found, SpooledTree):
        tree = decode_tree(found.outline, found.fetch, like=like, framework=framework)
    else:
        tree = load(launch.session, decode_version(found), like=like, framework=framework)
    return tree, note_resumed(launch, found, is_chosen=version is not None)


def resume_step(launch: Launch) -> int | None:
    found = find_to_resume(launch, None)
    return None if found is None else _step(found)


def restore(
    launch: Launch,
    folder: str | os.PathLike[str],
    version: str | Version | None,
    progress: Progress | None,
) -> int | None:
    found = find_to_resume(launch, version)
    if found is None:
        launch.declare(runs_pb2.ATTEMPT_KIND_STARTS)
        return None
    if (step := _step(found)) is None:
        raise InvalidInput(f"{version} has no step to go on from; `pull` it instead")
    if isinstance(found, SpooledTree):
        opened: Download | SpooledTree = found
    else:
        opened = open_version(launch.session, decode_version(found))
    target = os.fsdecode(folder).replace("{step}", str(step))
    write_files(launch.session, opened, target, progress)
    return note_resumed(launch, found, is_chosen=version is not None)


def find_to_resume(
    launch: Launch, version: str | Version | None
) -> pb.Version | SpooledTree | None:
    """Return the version asked for, or else the newest checkpoint of the server and the spool."""
    session = launch.session
    if version is not None:
        return _find(launch, version)
    try:
        stored = _latest(launch)
    except Unavailable as error:
        if spooled := _newest_spooled(launch):
            if not session.options.offline:
                log.warning("resuming from the spool, as the server cannot be asked: %s", error)
            return spooled
        if launch.is_new:
            return None
        if session.options.offline and launch.destination.resume_policy != RESUME_POLICY_MUST:
            log.warning(
                "the spool %s has no checkpoint of %s, so this offline launch starts from the "
                "beginning",
                session.options.spool.path,
                launch.destination.label,
            )
            return None
        raise Unavailable(
            f"cannot tell whether {launch.destination.label} has a checkpoint: the spool has none "
            f'(a new trial can say so with resume="never"), and {error}'
        ) from None
    spooled = _newest_spooled(launch)  # The server has refused it, perhaps for want of room.
    if spooled and (not stored or spooled.header.version.save_time > stored.save_time):
        return spooled
    return stored


def mark_resumed(launch: Launch, version: str | Version | None, step: int | None) -> None:
    if (version is None) == (step is None):
        raise InvalidInput("say where the launch goes on from: give either a version or a step")
    if step is None:
        assert version is not None
        note_resumed(launch, _find(launch, version), is_chosen=True)
        return
    step, found = as_step(step), None
    with suppress(Unavailable, NotFound):
        launch.trial_id()
        found = _find(launch, f"{launch.refresh().tree_name}@step={step}")
    if not found and (spooled := _newest_spooled(launch)) and _step(spooled) == step:
        note_resumed(launch, spooled, is_chosen=False)
    elif found:  # The caller has not named it, and may have had no newer one on its disk.
        note_resumed(launch, found, is_chosen=False)
    else:
        launch.declare(runs_pb2.ATTEMPT_KIND_CONTINUES, runs_pb2.ResumePoint(step=step))


def mark_measuring(launch: Launch, version: str | Version | None) -> None:
    point = None if version is None else _point(_find(launch, version), is_chosen=False)
    launch.declare(runs_pb2.ATTEMPT_KIND_MEASURES, point)


def note_resumed(launch: Launch, found: pb.Version | SpooledTree, is_chosen: bool) -> int | None:
    """Make the launch go on from a checkpoint that it has read, and return the step."""
    launch.declare(runs_pb2.ATTEMPT_KIND_CONTINUES, _point(found, is_chosen))
    return _step(found)


def _point(found: pb.Version | SpooledTree, is_chosen: bool) -> runs_pb2.ResumePoint:
    saved = _described(found)
    return runs_pb2.ResumePoint(
        ref="" if isinstance(found, SpooledTree) else decode_version(found).ref,
        step=_step(found),
        attempt_key=saved.attempt_key,
        save_time=saved.save_time,
        chosen=is_chosen,
    )


def _find(launch: Launch, version: str | Version) -> pb.Version:
    request = pb.GetVersionRequest(ref=ref_text(version))
    launch.settle_for_reading()
    found: pb.Version = launch.session.trees.GetVersion(request).version
    return found


def _described(found: pb.Version | SpooledTree) -> pb.Version | pb.NewVersion:
    return found.header.version if isinstance(found, SpooledTree) else found


def _step(found: pb.Version | SpooledTree) -> int | None:
    saved = _described(found)
    return saved.step if saved.HasField("step") else None


def _latest(launch: Launch) -> pb.Version | None:
    request = pb.GetLatestVersionRequest(
        trial_id=_settled_id(launch), attempt_key=launch.attempt_key
    )
    response = launch.session.trees.GetLatestVersion(request)
    return response.version if response.HasField("version") else None


def _newest_spooled(launch: Launch) -> SpooledTree | None:
    return newest_checkpoint(journals_of(launch.session.options.spool, launch.destination))


def _settled_id(launch: Launch) -> int:
    launch.settle_for_reading()
    return launch.trial_id()
