"""Whether any trial has the names that a search uses, and what was probably meant if none has."""

import difflib
import keyword
import re
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft_server.runs.search.operands import IS_SCALAR, OWN_FIELDS, Sql
from tensorloft_server.runs.series.batch import tag_digest
from tensorloft_server.runs.tables import experiments, series, trial_hparams, trials

_MOST_CANDIDATES: Final = 20_000
_MOST_SHOWN: Final = 3
_COMPARED_CHARACTERS: Final = 100
_LEAST_LIKENESS: Final = 0.7


class Name(NamedTuple):
    """A hyperparameter or a scalar's tag, as a search uses it."""

    function: str
    """The figure of the scalar, or "hparam"."""
    spellings: tuple[str, ...]
    """As it was written, and then with "/" for its dots."""

    @property
    def is_hparam(self) -> bool:
        return self.function == "hparam"

    @property
    def identity(self) -> tuple[bool, str]:
        return self.is_hparam, self.spellings[-1]


def is_unknown(connection: sa.Connection, scope: Sql, name: Name) -> bool:
    """Whether there are trials in `scope`, and none of them has `name`."""
    digests = [tag_digest(each) for each in name.spellings]
    if name.is_hparam:
        own = trial_hparams.c.trial_id == trials.c.id, trial_hparams.c.name_digest.in_(digests)
        has_it = sa.exists().where(*own)
    else:
        own = series.c.trial_id == trials.c.id, series.c.tag_digest.in_(digests)
        has_it = sa.exists().where(*own, IS_SCALAR)
    first = _trial_ids(scope).limit(1)
    return connection.scalar(first.where(has_it)) is None and connection.scalar(first) is not None


def explain(connection: sa.Connection, scope: Sql, name: Name, may_be_text: bool) -> str:
    """Say that no trial has `name`, and what to write instead."""
    written, ids = name.spellings[0], _trial_ids(scope)
    hparams = sa.select(trial_hparams.c.name).where(trial_hparams.c.trial_id.in_(ids))
    tags = sa.select(series.c.tag).where(series.c.trial_id.in_(ids), IS_SCALAR)
    as_hparams, as_tags = (
        sorted(
            each.decode() for each in connection.scalars(query.distinct().limit(_MOST_CANDIDATES))
        )
        for query in (hparams, tags)
    )
    function = "last" if name.is_hparam else name.function
    hparam_choices = [(each, _hparam_expression(each)) for each in as_hparams]
    tag_choices = [(each, f"{function}({each!r})") for each in as_tags]
    same, other = (hparam_choices, tag_choices) if name.is_hparam else (tag_choices, hparam_choices)
    words = [(each, each) for each in (*OWN_FIELDS, "None", "True", "False")]
    meant = _nearest(written, [*same, *other, *words])
    if may_be_text:
        meant = [f"the text {written[:80]!r}, in quotes", *meant]
    if meant:
        advice = f"did you mean {_either(meant)}?"
    elif same:
        advice = f"use a name that the trials have, such as {_either(each for _, each in same)}"
    else:
        advice = "the trials have not logged any yet"
    kind = "hyperparameter" if name.is_hparam else "scalar"
    return f"no trial has the {kind} {written[:80]!r}; {advice}"


def _trial_ids(scope: Sql) -> sa.Select[tuple[int]]:
    return sa.select(trials.c.id).join(experiments).where(scope)


def _hparam_expression(name: str) -> str:
    parts = name.split("/")
    is_plain = all(p.isascii() and p.isidentifier() and not keyword.iskeyword(p) for p in parts)
    return ".".join(parts) if is_plain and name not in OWN_FIELDS else f"hparam({name!r})"


def _nearest(written: str, choices: Sequence[tuple[str, str]]) -> list[str]:
    """Return the expressions of the choices whose names are most like the one that was written."""
    wanted = _folded(written)
    folded = [(_folded(name), expression) for name, expression in choices]
    if equal := [expression for name, expression in folded if name == wanted]:
        return equal
    names = dict(reversed(folded))
    close = difflib.get_close_matches(wanted, names, _MOST_SHOWN, _LEAST_LIKENESS)
    # With a prefix too many, as `params.lr` has, or one too few, as `lr` for `optimizer/lr`.
    ends = [
        name for name, _ in folded if wanted.endswith(f" {name}") or name.endswith(f" {wanted}")
    ]
    return [names[each] for each in dict.fromkeys([*ends, *close])]


def _folded(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name[-_COMPARED_CHARACTERS:]).strip().casefold()


def _either(expressions: Iterable[str]) -> str:
    return " or ".join(each[:200] for each in list(expressions)[:_MOST_SHOWN])
