"""The columns of a table of trials, each named by the expression that sorts by it."""

import ast
import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.metric_names import mode_of
from tensorloft_server.runs.browsing import Names
from tensorloft_server.runs.search.operands import OWN_FIELDS
from tensorloft_server.runs.series.queries import TrialSummary
from tensorloft_server.trees.versions import Metric
from tensorloft_server.web.pages import hparam_text, number_text

FIGURES: Final = {"last": "last", "min": "least", "max": "greatest"}
_DEFAULT_COUNT: Final = 5
_RESERVED: Final = (*OWN_FIELDS, "true", "false", "null", "inf")
_CALL: Final = re.compile(
    r"""\b(hparam|last|min|max)\(\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")\s*\)"""
)
_VALIDATION: Final = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev)(?![a-z])", re.I)
_TEST: Final = re.compile(r"(?<![a-z])test(?![a-z])", re.I)
# As in `amp/loss_scale`, which is a setting and measures nothing.
_SETTING: Final = re.compile(r"loss.?(scal|weight|coef)|accum", re.I)


@dataclass(frozen=True)
class Column:
    """A hyperparameter, or one of the `FIGURES` of a tag."""

    function: str
    name: str

    @property
    def is_hparam(self) -> bool:
        return self.function == "hparam"

    @property
    def expression(self) -> str:
        is_plain = self.name.isascii() and self.name.isidentifier()
        is_taken = keyword.iskeyword(self.name) or self.name in _RESERVED
        if self.is_hparam and is_plain and not is_taken:
            return self.name
        return f"{self.function}({self.name!r})"

    @property
    def best_first(self) -> str:
        """The sort that a first click on the column gives."""
        descends = (mode_of(self.name) if self.function == "last" else self.function) == "max"
        return f"{'-' if descends else ''}{self.expression}"

    def cell(self, row: TrialSummary) -> str:
        if self.is_hparam:
            return hparam_text(row.hparams[self.name]) if self.name in row.hparams else ""
        own = (each for each in row.scalars if each.tag == self.name)
        return next((number_text(getattr(each, FIGURES[self.function])) for each in own), "")


def parse(text: str) -> Column:
    """Return the column that `text` names. What is no call is a hyperparameter's name."""
    if not (call := _CALL.fullmatch(text.strip())):
        return Column("hparam", text.strip())
    try:
        name = str(ast.literal_eval(call[2]))
        name.encode()
    except (SyntaxError, ValueError):
        raise InvalidInput(f"the column {text[:80]!r} cannot be read; choose it again") from None
    return Column(call[1], name)


def used_by(expression: str, names: Names) -> list[Column]:
    """Return the columns that a valid `where` or `sort` reads, in its order."""
    dotted = {name.replace("/", "."): name for name in names.hparams}
    dotted |= {name: name for name in names.hparams}
    found = []
    for term in re.finditer(rf"""{_CALL.pattern}|'[^']*'|"[^"]*"|[\w.]+""", expression):
        if term[1]:
            found.append(parse(term[0]))
        elif term[0] in dotted and term[0] not in _RESERVED:
            found.append(Column("hparam", dotted[term[0]]))
    return found


def by_interest(tags: Iterable[str]) -> list[str]:
    """Put losses and scores first, and of those the validation set's.

    The test set's come after the training set's, since no run should be chosen by them.
    """

    def rank(tag: str) -> tuple[bool, ...]:
        mode, is_test = better_side(tag), bool(_TEST.search(tag))
        return not mode, is_test, not _VALIDATION.search(tag), mode != "min"

    return sorted(tags, key=rank)


def better_side(tag: str) -> str | None:
    """Return "min" or "max" for a tag that measures how good a model is, and otherwise None."""
    return None if _SETTING.search(tag) else mode_of(tag)


def defaults(names: Names, trial_count: int) -> list[Column]:
    hparams = names.varied if trial_count > 1 else names.hparams
    return [
        *(Column("last", tag) for tag in by_interest(names.tags)[:_DEFAULT_COUNT]),
        *(Column("hparam", name) for name in hparams[:_DEFAULT_COUNT]),
    ]


def default_sort(names: Names, kept_by: Metric | None) -> str:
    """Best first, by what retention ranks by, or else by a tag whose name says what is better."""
    if kept_by and kept_by.tag in names.tags:
        return Column("max" if kept_by.maximize else "min", kept_by.tag).best_first
    for tag in by_interest(names.tags)[:1]:
        if better_side(tag):
            return Column("last", tag).best_first
    return "name"
