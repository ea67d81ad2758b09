"""What a search compares and sorts by, as SQL: a trial's own values, and the user's literals."""

import json
import operator
from collections.abc import Callable
from typing import Any, Final, NamedTuple, TypeAlias

import sqlalchemy as sa

from tensorloft_server.runs.series.batch import SCALARS_PLUGIN, tag_digest
from tensorloft_server.runs.series.hparams import searchable
from tensorloft_server.runs.series.numbers import NO_REMAINDER, is_exact, number_in, remainder_of
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import experiments, series, trial_hparams, trials
from tensorloft_server.runs.trials.annotations import label_lines
from tensorloft_server.runs.trials.attempts import State
from tensorloft_server.storage.schema import now_us

Sql: TypeAlias = sa.ColumnElement[Any]
Comparison: TypeAlias = Callable[[Any, Any], Any]

STATES: Final = [each.name.lower() for each in State]
FIGURES: Final = {"last": series.c.last, "min": series.c.least, "max": series.c.greatest}
IS_SCALAR: Final = sa.and_(
    series.c.kind == int(SeriesKind.SCALAR), series.c.plugin == SCALARS_PLUGIN
)


class Operand(NamedTuple):
    """A value in each form that it can take. A form is NULL for a trial whose value lacks it."""

    number: Sql | None = None
    remainder: Sql | None = None
    """What tells apart large integers that round to the same `number`."""
    text: Sql | None = None
    json: Sql | None = None
    """For a hyperparameter, or a list that it may equal."""
    is_none: bool = False
    is_quoted: bool = False
    is_time: bool = False
    """Its `number` is in seconds since the epoch."""
    is_set: Sql | None = None
    """For text that every trial has, whether it is not empty, which is what None asks."""

    def sort_keys(self) -> list[Sql]:
        return [each for each in (self.number, self.remainder, self.text) if each is not None]

    def is_present(self) -> Sql:
        forms = [each for each in (self.json, self.number, self.text) if each is not None]
        return forms[0].is_not(None) if forms else sa.false()


def _state() -> Sql:
    stored = {**dict(enumerate(STATES)), int(State.RUNNING): "crashed"}
    ended = sa.case(stored, value=trials.c.state)
    return sa.case((trials.c.alive_until_us > now_us(), "running"), else_=ended)


def _time(time_us: Sql) -> Operand:
    return Operand(sa.cast(time_us, sa.Double) / 1e6, is_time=True)


OWN_FIELDS: Final[dict[str, Callable[[], Operand]]] = {
    "state": lambda: Operand(text=_state()),
    "user": lambda: Operand(text=sa.func.nullif(trials.c.username, "")),
    "name": lambda: Operand(text=trials.c.name),
    "experiment": lambda: Operand(text=experiments.c.name),
    "created": lambda: _time(trials.c.created_us),
    "updated": lambda: _time(trials.c.updated_us),
    "labels": lambda: Operand(text=trials.c.label_lines, is_set=trials.c.label_lines != ""),
    "note": lambda: Operand(text=trials.c.note, is_set=trials.c.note != ""),
}
"""What every trial has, by its name in a search."""


def literal(value: Any) -> Operand:
    if isinstance(value, str):
        as_number = literal(number_in(value))
        text = sa.literal(searchable(value), sa.Text)
        return Operand(as_number.number, as_number.remainder, text, is_quoted=True)
    if isinstance(value, list):
        return Operand(json=sa.literal(json.dumps(value), sa.Text))
    if value is None:
        return Operand(is_none=True)
    number = sa.literal(float(value), sa.Double)
    if is_exact(value):
        return Operand(number)
    return Operand(number, sa.literal(remainder_of(value) or NO_REMAINDER, sa.LargeBinary))


def hparam(*names: str) -> Operand:
    """Return the value of the first of these hyperparameters that a trial has."""

    def lookup(column: Sql, *default: Sql) -> Sql:
        ours = sa.select(column).where(trial_hparams.c.trial_id == trials.c.id)
        found: list[Sql] = [
            ours.where(trial_hparams.c.name_digest == tag_digest(name)).scalar_subquery()
            for name in names
        ]
        return sa.func.coalesce(*found, *default) if default or found[1:] else found[0]

    return Operand(
        lookup(trial_hparams.c.number),
        lookup(trial_hparams.c.remainder, sa.literal(NO_REMAINDER, sa.LargeBinary)),
        lookup(trial_hparams.c.text),
        lookup(sa.func.nullif(trial_hparams.c.value_json, "null")),
    )


def figure(function: str, tag: str) -> Operand:
    query = sa.select(FIGURES[function]).where(
        series.c.trial_id == trials.c.id, series.c.tag_digest == tag_digest(tag), IS_SCALAR
    )
    return Operand(query.scalar_subquery())


def compared(a: Operand, op: Comparison, b: Operand) -> Sql | None:
    """Return the test of `a` against `b`, or None if no trial could have them in the same form.

    Text such as "1e-4" is a number too. It is compared as text only with what the user has quoted.
    """
    tests = []
    if a.number is not None and b.number is not None:
        if a.remainder is None or b.remainder is None:
            tests.append(op(a.number, b.number))
        else:
            tests.append(op(sa.tuple_(a.number, a.remainder), sa.tuple_(b.number, b.remainder)))
    if a.text is not None and b.text is not None:
        tests.insert(0 if a.is_quoted or b.is_quoted else len(tests), op(a.text, b.text))
    if op is operator.eq and a.json is not None and b.json is not None:
        tests.append(a.json == b.json)
    # A test is NULL for a trial that lacks its form, and the next one then decides.
    return sa.func.coalesce(*tests) if len(tests) > 1 else next(iter(tests), None)


def contains(text: Sql, part: str) -> Sql:
    return sa.func.replace(text, searchable(part), "") != text


def has_label(label: str) -> Sql:
    return sa.false() if "\n" in label else contains(trials.c.label_lines, label_lines([label]))


def negated(holds: Sql) -> Sql:
    return sa.case((holds, 0), else_=1) == 1
