"""Telling from the spool alone which trial a launch means, while the server cannot be asked."""

import itertools
from dataclasses import replace

from tensorloft._core.errors import AlreadyExists
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.journal import destinations, journals_of
from tensorloft._transport.spool.receipts import receipts_like
from tensorloft.proto.v1.runs_pb2 import RESUME_POLICY_NEVER, RESUME_POLICY_NEW

MAKES_TRIAL = RESUME_POLICY_NEVER, RESUME_POLICY_NEW


def unopened(spool: Spool, to: Destination) -> list[Destination]:
    """Return the spooled launches of that name or folder whose trial the server has yet to make."""
    return [
        each
        for each in _in_same_experiment(to, list(destinations(spool, to).values()))
        if not each.trial_id
        and (each.stem or each.resume_policy in MAKES_TRIAL)
        and _is_meant(to, each)
    ]


def choose_trial(spool: Spool, to: Destination) -> bool:
    """Fill in `to` as the server will later. Return whether the trial has no checkpoint there.

    Raises:
        AlreadyExists: It was to be new, and the spool has data of it.
    """
    if to.resume_policy == RESUME_POLICY_NEVER and journals_of(spool, to):
        raise AlreadyExists(
            f"{to.label} has data in the spool {spool.path}; choose another name, or resume it "
            'with resume="allow"'
        )
    if earlier := unopened(spool, to):  # Repeating its request finds whichever trial it is given.
        for name in "trial", "stem", "folder", "resume_policy", "open_request_id":
            setattr(to, name, getattr(earlier[-1], name))
    elif to.stem:
        known = _known(spool, to)
        to.trial = next((e.trial for e in known if _is_meant(to, e)), "") or _free_name(spool, to)
    sent = (each.destination.open_request_id for each in receipts_like(spool, to))
    return to.resume_policy in MAKES_TRIAL and to.open_request_id not in sent


def _is_meant(to: Destination, other: Destination) -> bool:
    is_same = other.folder == to.folder if to.folder else other.trial == to.trial
    return is_same and to.resume_policy != RESUME_POLICY_NEW


def _free_name(spool: Spool, to: Destination) -> str:
    taken = {each.trial for each in _known(spool, to)}
    names = itertools.chain([to.stem], (f"{to.stem}-{number}" for number in itertools.count(2)))
    return next(
        name
        for name in names
        if name not in taken and not _known(spool, replace(to, trial=name, stem=""))
    )


def _known(spool: Spool, to: Destination) -> list[Destination]:
    """Return the trials that the spool knows under either of the destination's names."""
    sent = [each.destination for each in receipts_like(spool, to)]
    return _in_same_experiment(to, [*destinations(spool, to).values(), *sent])


def _in_same_experiment(to: Destination, others: list[Destination]) -> list[Destination]:
    return [
        each
        for each in others
        if (each.workspace, each.experiment) == (to.workspace, to.experiment)
        and each.is_for_store(to.store_id, to.address)
    ]
