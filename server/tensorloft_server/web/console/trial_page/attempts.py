"""The table of a trial's attempts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from tensorloft._core.errors import NotFound
from tensorloft._values.hparams import Hparam
from tensorloft_server.runs.histories import History
from tensorloft_server.runs.trials.attempts import Attempt, Kind
from tensorloft_server.web.console.page_requests import PageRequest, Rows, whole_number
from tensorloft_server.web.console.trial_page.paging import section_rows


class AttemptRow(NamedTuple):
    """An attempt, as `trial/attempts.html` shows it."""

    attempt: Attempt
    is_abandoned: bool
    verb: str
    """What it declared, as in "Resumed from". Its `resumed_ref` follows, if it has one."""
    changed_hparams: Mapping[str, tuple[Hparam, Hparam]]


def chosen(page: PageRequest, history: History) -> Attempt | None:
    """Return the attempt that the address names, if it names one."""
    if not page.query("attempt"):
        return None
    if (attempt_id := whole_number(page.query("attempt"))) not in history.numbers:
        raise NotFound("this trial has no such attempt; choose an attempt on the trial's page")
    return history.line.attempts[attempt_id]


def newest_first(page: PageRequest, history: History) -> Rows[AttemptRow]:
    rows = section_rows(page, "attempts", history.attempts[::-1])
    shown = [
        AttemptRow(e, history.line.is_abandoned(e), _verb(e), history.changed_hparams(e))
        for e in rows.shown
    ]
    return replace(cast(Rows[AttemptRow], rows), shown=shown)


def _verb(attempt: Attempt) -> str:
    if attempt.kind == Kind.MEASURES:
        return "Measured"
    if attempt.kind == Kind.CONTINUES:
        if attempt.is_fork:
            return "Forked from"
        return "Went back to" if attempt.rolls_back else "Resumed from"
    if attempt.kind == Kind.STARTS:
        return "Started from" if attempt.resumed_ref else "Started"
    return "Started again" if attempt.restarted else "Logged"
