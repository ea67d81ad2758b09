"""Sending what processes that have ended left in a spool."""

import os
from dataclasses import dataclass
from pathlib import Path

from tensorloft._api.options import find_spool
from tensorloft._api.session import Session
from tensorloft._core.errors import CorruptData, NotFound, TensorloftError
from tensorloft._transport.outbox.outbox import Outbox
from tensorloft._transport.outbox.writer import Patience
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool, size_of_journal
from tensorloft._transport.spool.journal import Description, Journal
from tensorloft._transport.spool.lease import wait_until_certain
from tensorloft._transport.spool.saves import save_files
from tensorloft.proto.v1.runs_pb2 import (
    RESUME_POLICY_NEW,
    RESUME_POLICY_UNSPECIFIED,
    GetTrialRequest,
    ListExperimentsRequest,
)
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub


@dataclass(frozen=True, kw_only=True)
class Leftover:
    """The data that one process left in a spool, and the outcome of uploading it."""

    path: Path
    """The folder that holds the data. Remove the folder to discard the data."""
    experiment: str
    trial: str
    """`trial` and `experiment` are empty for saves that belong to no trial."""
    save_count: int
    size_bytes: int
    sent: bool
    problem: str
    """The error that kept the data in the spool. Empty if there was no error."""


def upload(session: Session, folder: str | os.PathLike[str] | None, force: bool) -> list[Leftover]:
    spool = session.options.spool
    if folder is not None:
        spool = find_spool(folder, spool.most_bytes)
        if not spool.path.is_dir():
            raise NotFound(f"there is no folder {spool.path}; pass the spool that the job used")
    if not (paths := spool.journal_paths()):
        return []
    # An outbox of its own keeps these failures apart, and lets go of what it cannot send.
    outbox = Outbox(session.connection, spool, session.options.patience)
    store_id, address = outbox.store_id(session.connection), outbox.destination().address
    found, journals, problems = {}, [], {}
    wait_until_certain(paths)
    for path in paths:
        try:
            description = Description.read(path)
            to = description.destination
            found[path] = to, len(save_files(path)), size_of_journal(path)
            is_elsewhere = not to.is_for_store(store_id, address)
            if is_elsewhere and not force:
                problems[path] = (
                    f"it is meant for another store, at {to.address}; upload it there, or pass "
                    "--force to send it here"
                )
                continue
            if is_elsewhere or (force and _lacks_workspace(session, to)):
                to.workspace_identity = ""
                if session.connection.workspace and _lacks_workspace(session, to):
                    to.workspace = session.connection.workspace
            by_name = is_elsewhere or (force and _is_gone(session, to))
            if journal := _take_over(spool, path, store_id, to, by_name, force):
                journals.append(journal)
            else:
                problems[path] = ""
        except FileNotFoundError:
            found.pop(path, None)
        except (OSError, CorruptData) as damage:
            found.setdefault(path, (outbox.destination(), 0, size_of_journal(path)))
            problems[path] = str(damage)
    taken = {journal.path: journal.description.destination for journal in journals if journal.path}
    retry_s = session.options.retry_s
    outbox.end(outbox.take_over(journals, Patience(retry_s, retry_s)))
    by_trial: dict[tuple[str, str], str] = {}
    for path, to in taken.items():
        trial = to.workspace, to.name_key
        if error := outbox.failures.take(to, orphans=True):
            remedy = _remedy(session, to) if isinstance(error, NotFound) else ""
            problems[path] = by_trial[trial] = f"{error}{remedy}"
        elif path.exists():
            cause = by_trial.get(trial) or outbox.link.outage
            problems[path] = str(cause or "the server did not accept all of the data")
    outbox.close()
    return [
        Leftover(
            path=path,
            experiment=to.experiment,
            trial=to.trial,
            save_count=save_count,
            size_bytes=size_bytes,
            sent=path in taken and path not in problems,
            problem=problems.get(path, ""),
        )
        for path, (to, save_count, size_bytes) in found.items()
    ]


def _remedy(session: Session, to: Destination) -> str:
    if _lacks_workspace(session, to):
        return ". To send this data to another workspace, pass --force and --workspace"
    if _is_gone(session, to):
        return (
            ". If the trial cannot be restored, pass --force to send this data to a trial of the "
            "same name"
        )
    return ""


def _runs_of(session: Session, to: Destination) -> RunServiceStub:
    own = session.connection
    return own.with_options(to.workspace, own.retry_s, to.workspace_identity).stub(RunServiceStub)


def _lacks_workspace(session: Session, to: Destination) -> bool:
    try:
        _runs_of(session, to).ListExperiments(ListExperimentsRequest(page_size=1))
    except TensorloftError as error:
        return isinstance(error, NotFound)
    return False


def _is_gone(session: Session, to: Destination) -> bool:
    """Say whether its workspace is there, and no longer has the trial."""
    if not to.trial_id or _lacks_workspace(session, to):
        return False
    try:
        found = _runs_of(session, to).GetTrial(GetTrialRequest(trial_id=to.trial_id)).trial
    except TensorloftError as error:
        return isinstance(error, NotFound)
    return found.create_time.ToMicroseconds() != to.trial_created_us


def _take_over(
    spool: Spool, path: Path, store_id: str, meant: Destination, by_name: bool, force: bool
) -> Journal | None:
    if journal := Journal.take_over(spool, path):
        to = journal.description.destination
        to.store_id, to.workspace = store_id, meant.workspace
        to.workspace_identity = meant.workspace_identity
        if force and to.resume_policy != RESUME_POLICY_NEW:
            to.resume_policy = RESUME_POLICY_UNSPECIFIED
        if by_name:
            to.trial_id = to.trial_created_us = 0
    return journal
