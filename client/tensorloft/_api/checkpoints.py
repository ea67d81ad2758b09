"""A trial's checkpoints: describing new ones, finding them, and resuming from them."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from tensorloft._api.files import write_files
from tensorloft._api.launch import Launch
from tensorloft._api.loading import load, open_version
from tensorloft._api.logged_values import as_scalars
from tensorloft._api.trees import read_versions
from tensorloft._core.errors import InvalidInput, Unavailable
from tensorloft._core.names import utf8, whole_number
from tensorloft._core.progress import Progress
from tensorloft._transport.download import Download
from tensorloft._transport.spool.journal import journals_of
from tensorloft._transport.spool.saves import SpooledTree, newest_checkpoint
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.versions import Version, decode_version, metadata_json, ref_text
from tensorloft.proto.v1 import programs_pb2, runs_pb2
from tensorloft.proto.v1 import trees_pb2 as pb

log = logging.getLogger("tensorloft")


def describe_checkpoint(
    step: int | None,
    metadata: Mapping[str, Any] | None,
    metrics: Mapping[str, Any] | None,
    keep_last: int | None,
    keep_best: int | None,
    metric: str | None,
    mode: str,
) -> pb.NewVersion:
    """Check what a trial says of a checkpoint, before any work is done for it."""
    new = pb.NewVersion(
        step=None if step is None else whole_number(step, "the step"),
        metadata_json=metadata_json(metadata),
        metrics=None if metrics is None else dict(as_scalars(metrics)),
    )
    if keep_last is None and keep_best is None:
        return new
    if keep_best and not metric:
        raise InvalidInput('keep_best needs a metric to rank by, such as metric="loss"')
    keep_last = 1 if keep_last is None else keep_last
    new.retention.keep_last = whole_number(keep_last, "keep_last", range(1, 2**32))
    new.retention.keep_best = whole_number(keep_best or 0, "keep_best", range(2**32))
    new.retention.metric.CopyFrom(_metric(metric or "", mode))
    return new


def versions(launch: Launch) -> list[Version]:
    return read_versions(launch.session, pb.ListVersionsRequest(trial_id=_settled_id(launch)))


def latest(launch: Launch) -> Version | None:
    message = _latest(launch)
    return decode_version(message) if message else None


def best(launch: Launch, metric: str, mode: str) -> Version:
    request = pb.GetBestVersionRequest(metric=_metric(metric, mode), trial_id=_settled_id(launch))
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
        return like, None
    if isinstance(found, SpooledTree):
        tree = decode_tree(found.outline, found.fetch, like=like, framework=framework)
    else:
        tree = load(launch.session, decode_version(found), like=like, framework=framework)
    return tree, note_resumed(launch, found)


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
        return None
    if (step := _step(found)) is None:
        raise InvalidInput(f"{version} has no step to go on from; `pull` it instead")
    if isinstance(found, SpooledTree):
        opened: Download | SpooledTree = found
    else:
        opened = open_version(launch.session, decode_version(found))
    target = os.fsdecode(folder).replace("{step}", str(step))
    write_files(launch.session, opened, target, progress)
    return note_resumed(launch, found)


def find_to_resume(
    launch: Launch, version: str | Version | None
) -> pb.Version | SpooledTree | None:
    """Return the version asked for, or else the newest checkpoint of the server and the spool."""
    session = launch.session
    if version is not None:
        request = pb.GetVersionRequest(ref=ref_text(version))
        launch.settle_for_reading()
        return session.trees.GetVersion(request).version
    try:
        stored = _latest(launch)
    except Unavailable as error:
        if spooled := _newest_spooled(launch):
            if not session.options.offline:
                log.warning("resuming from the spool, as the server cannot be asked: %s", error)
            return spooled
        if launch.is_new:
            return None
        raise Unavailable(
            f"cannot tell whether {launch.destination.label} has a checkpoint: the spool has none "
            f'(a new trial can say so with resume="never"), and {error}'
        ) from None
    spooled = _newest_spooled(launch)  # The server has refused it, perhaps for want of room.
    if spooled and (not stored or spooled.header.version.save_time > stored.save_time):
        return spooled
    return stored


def note_resumed(launch: Launch, found: pb.Version | SpooledTree) -> int | None:
    """Make the launch go on from a checkpoint that it has read, and return the step."""
    step, key = _step(found), _described(found).attempt_key
    ref = "" if isinstance(found, SpooledTree) else decode_version(found).ref
    launch.note_resumed(runs_pb2.ResumePoint(ref=ref, step=step, attempt_key=key))
    return step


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


def _metric(tag: str, mode: str) -> pb.Metric:
    if mode not in ("min", "max"):
        raise InvalidInput(f'the mode is {mode!r}; use "min" or "max"')
    utf8(tag, "the metric")
    return pb.Metric(tag=tag, maximize=mode == "max")
