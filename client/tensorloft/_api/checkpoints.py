"""A trial's checkpoints: describing new ones, finding them, and resuming from them."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tensorloft._api.files import write_files
from tensorloft._api.launch import Launch
from tensorloft._api.loading import only_in_spool, open_version
from tensorloft._api.logged_values import as_step
from tensorloft._api.save_options import describe_metric
from tensorloft._api.trees import read_versions
from tensorloft._core.backoff import Backoff
from tensorloft._core.errors import Conflict, InvalidInput, NotFound, Unavailable
from tensorloft._core.progress import Progress
from tensorloft._transport.download import Download
from tensorloft._transport.paging import items
from tensorloft._transport.spool.journal import journals_of
from tensorloft._transport.spool.receipts import Receipt, receipts_like
from tensorloft._transport.spool.saves import SpooledTree, newest_checkpoint
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.versions import Version, decode_version, ref_text
from tensorloft.proto.v1 import programs_pb2, runs_pb2
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.runs_pb2 import RESUME_POLICY_MUST, RESUME_POLICY_NEVER

log = logging.getLogger("tensorloft")

T = TypeVar("T")


def versions(launch: Launch) -> list[Version]:
    return read_versions(launch.session, pb.ListVersionsRequest(trial_id=_settled_id(launch)))


def latest(launch: Launch) -> Version | None:
    launch.settle_for_reading()
    message = _ask_for_latest(launch, launch.attempt_key)
    return decode_version(message) if message else None


def best(launch: Launch, metric: str, mode: str | None) -> Version:
    request = pb.GetBestVersionRequest(
        metric=describe_metric(metric, mode), trial_id=_settled_id(launch)
    )
    response = launch.session.trees.GetBestVersion(request)
    if response.direction_unknown:
        log.warning(
            "the metric name %r does not say whether lower or higher is better, so `best` returns "
            'the checkpoint with the lowest value; pass mode="min" or "max"',
            metric,
        )
    return decode_version(response.version)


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
    def decode(opened: Download | SpooledTree) -> Any:
        return decode_tree(opened.outline, opened.fetch, like=like, framework=framework)

    return _go_on(launch, version, decode) or (like, None)


def resume_step(launch: Launch) -> int | None:
    found = find_to_resume(launch, None)
    return None if found is None else _step(found)


def restore(
    launch: Launch,
    folder: str | os.PathLike[str],
    version: str | Version | None,
    progress: Progress | None,
) -> int | None:
    def write(opened: Download | SpooledTree) -> None:
        if (step := opened.version.step) is None:
            raise InvalidInput(
                f"{version} has no step to resume from; download it with `pull` instead"
            )
        target = os.fsdecode(folder).replace("{step}", str(step))
        write_files(launch.session, opened, target, progress)

    return (_go_on(launch, version, write) or (None, None))[1]


def _go_on(
    launch: Launch, version: str | Version | None, read: Callable[[Download | SpooledTree], T]
) -> tuple[T, int | None] | None:
    """Read the checkpoint to go on from, if there is one, and declare the launch."""

    def read_and_declare(found: pb.Version | SpooledTree | None) -> tuple[T, int | None] | None:
        result = None
        if found is None:
            launch.declare(runs_pb2.ATTEMPT_KIND_STARTS)
        else:
            value = read(_opened(launch, found))
            result = value, note_resumed(launch, found, is_chosen=version is not None)
        if version is None and launch.origin is not None and not launch.is_new:
            with suppress(Unavailable):
                _check_other_ranks(launch, found)
        return result

    if isinstance(found := find_to_resume(launch, version), SpooledTree):
        with suppress(NotFound):  # It has been sent meanwhile, and its file removed.
            return read_and_declare(found)
        found = find_to_resume(launch, version)
    return read_and_declare(found)


def _opened(launch: Launch, found: pb.Version | SpooledTree) -> Download | SpooledTree:
    if isinstance(found, SpooledTree):
        return found
    return open_version(launch.session, decode_version(found))


def _check_other_ranks(launch: Launch, found: pb.Version | SpooledTree | None) -> None:
    """Raise `Conflict` if a checkpoint in one rank's spool has made ranks resume differently.

    Each rank declares before it looks, so of two that differ at least one sees the other.
    """
    if launch.session.outbox.link.outage or launch.session.options.offline:
        return
    launch.settle_for_reading(wait_s=0)
    step = (found and _step(found)) or 0
    request = runs_pb2.ListAttemptsRequest(trial_id=launch.trial_id())
    for other in items(launch.session.runs.ListAttempts, request, "attempts"):
        trains = other.kind in (runs_pb2.ATTEMPT_KIND_STARTS, runs_pb2.ATTEMPT_KIND_CONTINUES)
        if not trains or other.state != runs_pb2.ATTEMPT_STATE_RUNNING:
            continue
        if other.resumed_step > step and not other.abandoned:  # From its spool, or only just sent?
            newest = other.resumed_from and _ask_for_latest(launch, attempt_key="")
            differs = not other.resumed_from or bool(newest and newest.step == other.resumed_step)
        else:  # Did it miss the checkpoint that this process had in its spool?
            began = other.begin_time.ToMicroseconds() / 1e6
            is_later = found is not None and began > _described(found).save_time
            differs = other.resumed_step < step and launch.found_spooled_saves and is_later
        if differs:
            raise Conflict(
                f"this process resumes {launch.destination.label} from step {step}, but a process "
                f"on {other.origin.host or 'another host'} resumed from step {other.resumed_step}, "
                "because the newer checkpoint was only in one machine's spool. Start the job again "
                "once the server has that checkpoint, or pass the same `version` on every rank"
            )


def find_to_resume(
    launch: Launch, version: str | Version | None
) -> pb.Version | SpooledTree | None:
    """Return the version asked for, or else the newest checkpoint of the server and the spool."""
    if version is not None:
        return _find(launch, version)
    backoff = None
    while True:
        try:
            launch.settle_for_reading(wait_s=0)
            spooled = _newest_spooled(launch)  # First, or it could be sent between the two looks.
            stored = _ask_for_latest(launch, launch.attempt_key)
        except Unavailable as error:
            backoff = backoff or Backoff(_begin_waiting(launch, error), first_s=0.2, longest_s=2)
            if not backoff.pause():
                return _without_server(launch, error)
        else:
            if spooled and (not stored or spooled.header.version.save_time > stored.save_time):
                return spooled  # The server has refused it, perhaps for want of space.
            return stored


def _begin_waiting(launch: Launch, error: Unavailable) -> float:
    """Return how long to wait for a server that may have a newer checkpoint, and say so."""
    is_under_way = launch.progress.is_declared or launch.progress.has_saved
    if launch.session.options.offline or launch.is_new or launch.has_waited_to_resume:
        return 0
    launch.has_waited_to_resume, patience = True, launch.patience
    has_checkpoints = _newest_spooled(launch) or _receipt(launch)
    wait_s = patience.checkpoint_wait_s if has_checkpoints and not is_under_way else patience.wait_s
    log.warning(
        "waiting up to %g s for the server, which may have the newest checkpoint of %s: %s",
        wait_s,
        launch.destination.label,
        error,
    )
    return wait_s


def _without_server(launch: Launch, error: Unavailable) -> SpooledTree | None:
    """Return the spool's newest checkpoint, unless the server is known to have a newer one."""
    options, label = launch.session.options, launch.destination.label
    spooled, receipt = _newest_spooled(launch), _receipt(launch)
    if receipt and not (spooled and spooled.header.version.save_time >= receipt.save_time):
        raise Unavailable(
            f"the newest checkpoint of {label}, at step {receipt.step}, was sent to the server and "
            f"is not in the spool {options.spool.path}. Launch where the server can be reached, or "
            f'start a new trial with resume="new": {error}'
        ) from None
    if spooled and not (options.offline or launch.is_new):
        log.warning(
            "resuming %s from step %s in the spool, because the server is unreachable. If the "
            "server has a newer checkpoint, that checkpoint is kept, and is shown as abandoned "
            "once this launch trains",
            label,
            _step(spooled),
        )
    if spooled or launch.is_new:
        return spooled
    if not options.offline or launch.policy == RESUME_POLICY_MUST:
        raise Unavailable(
            f"cannot tell whether {label} has a checkpoint: the spool has none (if the trial is "
            f'new, pass resume="never"), and {error}'
        ) from None
    log.warning(
        "the spool %s has never had a checkpoint of %s, so this offline launch starts from the "
        "beginning",
        options.spool.path,
        label,
    )
    return None


def mark_resumed(launch: Launch, version: str | Version | None, step: int | None) -> None:
    if (version is None) == (step is None):
        raise InvalidInput(
            "`mark_resumed` needs to know where the launch resumes from; pass either a version or "
            "a step, but not both"
        )
    if step is None:
        assert version is not None
        note_resumed(launch, _find(launch, version), is_chosen=True)
        return
    step, found = as_step(step), None
    with suppress(Unavailable, NotFound):
        launch.trial_id()
        found = _find(launch, f"{launch.refresh().tree_name}@step={step}")
    if found := found or _newest_spooled(launch, step):
        # The caller has not named it, and may have had no newer one on its disk.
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
        ref="" if isinstance(found, SpooledTree) else ref_text(decode_version(found)),
        step=_step(found),
        attempt_key=saved.attempt_key,
        save_time=saved.save_time,
        chosen=is_chosen,
    )


def _find(launch: Launch, version: str | Version) -> pb.Version | SpooledTree:
    request = pb.GetVersionRequest(ref=ref_text(version))
    if spooled := only_in_spool(launch.session, version):
        return spooled
    launch.settle_for_reading()
    found: pb.Version = launch.session.trees.GetVersion(request).version
    return found


def _described(found: pb.Version | SpooledTree) -> pb.Version | pb.NewVersion:
    return found.header.version if isinstance(found, SpooledTree) else found


def _step(found: pb.Version | SpooledTree) -> int | None:
    saved = _described(found)
    return saved.step if saved.HasField("step") else None


def _ask_for_latest(launch: Launch, attempt_key: str) -> pb.Version | None:
    request = pb.GetLatestVersionRequest(trial_id=launch.trial_id(), attempt_key=attempt_key)
    response = launch.session.trees.GetLatestVersion(request)
    return response.version if response.HasField("version") else None


def _newest_spooled(launch: Launch, step: int | None = None) -> SpooledTree | None:
    to = launch.destination
    return newest_checkpoint(journals_of(launch.session.options.spool, to), to.tree_name, step)


def _receipt(launch: Launch) -> Receipt | None:
    """Return the trial's newest. A launch that makes a trial knows of none from before that."""
    to = launch.destination
    found = [
        each
        for each in receipts_like(launch.session.options.spool, to)
        if each.destination.is_same_trial(to)
    ]
    if to.resume_policy == RESUME_POLICY_NEVER:
        found = [each for each in found if each.destination.open_request_id == to.open_request_id]
    return found[-1] if found else None


def _settled_id(launch: Launch) -> int:
    launch.settle_for_reading()
    return launch.trial_id()
