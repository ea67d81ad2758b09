"""The language of `where` and `order_by`: parsed as Python's syntax, and never evaluated.

Each name becomes a column or a lookup, and each value a bound parameter. A comparison with a value
that a trial lacks, or that is NaN, is false.
"""

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple, TypeAlias

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN, tag_digest
from tensorloft_server.runs.series.hparams import searchable
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import experiments, series, trial_hparams, trials
from tensorloft_server.runs.trials.attempts import State
from tensorloft_server.storage.schema import now_us

Sql: TypeAlias = sa.ColumnElement[Any]

_MOST_CHARACTERS: Final = 4000
_MOST_TERMS: Final = 100
_DEEPEST: Final = 12
_FIGURES: Final = {"last": series.c.last, "min": series.c.least, "max": series.c.greatest}
_WORDS: Final = {"true": True, "false": False, "null": None, "inf": math.inf}
_STATES: Final = [each.name.lower() for each in State]
_COMPARISONS: Final[dict[type, Callable[[Any, Any], Any]]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# One key of `order_by`: up to a comma that is outside quotes.
_SORT_KEY: Final = re.compile(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,])*""", re.DOTALL)
_DIRECTION: Final = re.compile(r"\s(asc|desc)$", re.IGNORECASE)


class _Value(NamedTuple):
    """An operand in each form that it can take. A form is NULL for a trial that has another."""

    number: Sql | None = None
    text: Sql | None = None
    json: Sql | None = None
    """For a hyperparameter, or a list that it may equal."""
    is_none: bool = False


def condition(where: str) -> Sql:
    """Return `where` as a condition on `trials` and `experiments`, or raise `InvalidInput`."""
    if not where.strip():
        return sa.true()
    parser = _Parser("where", where)
    return parser.condition(parser.parse(0, len(where)), 0)


def ordering(order_by: str) -> list[Sql]:
    """Return the sort keys of `order_by`, with what is missing last, or raise `InvalidInput`."""
    if not order_by.strip():
        return []
    parser, keys = _Parser("order_by", order_by), []
    for start, text in _sort_keys(order_by):
        direction = _DIRECTION.search(text)
        node = parser.parse(start, start + (direction.start() if direction else len(text)))
        descending = bool(direction and direction[1].lower() == "desc")
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            node, descending = node.operand, not descending
        value = parser.field(node)
        keys += [
            (form.desc() if descending else form.asc()).nulls_last()
            for form in (value.number, value.text)
            if form is not None
        ]
    return list(keys)


def _sort_keys(order_by: str) -> Iterator[tuple[int, str]]:
    start = 0
    while start <= len(order_by) and (key := _SORT_KEY.match(order_by, start)):
        yield start, key[0].rstrip()
        start = key.end() + 1


class _Parser:
    """Turns parts of one expression into SQL, and names the position of a mistake."""

    def __init__(self, argument: str, text: str) -> None:
        if len(text) > _MOST_CHARACTERS:
            raise InvalidInput(f"{argument} is longer than {_MOST_CHARACTERS:,} characters")
        self._argument = argument
        self._text = re.sub(r"[\r\n\t\f]", " ", text)
        self._start = 0
        self._terms = 0

    def parse(self, start: int, end: int) -> ast.expr:
        part = self._text[start:end].lstrip()
        self._start = end - len(part)
        if "\0" in part:
            raise self._error_at(part.index("\0"), "there is a NUL; remove it")
        try:
            return ast.parse(part, mode="eval").body
        except SyntaxError as error:
            at = (error.offset or len(part) + 1) - 1
            problem = "this cannot be read; quote text, and write an odd name as hparam('opt/lr')"
            if part[at : at + 1] == "=":
                problem = "write == to compare"
            elif at >= len(part.rstrip()):
                problem = "it ends too early"
            elif "never closed" in error.msg or "unterminated" in error.msg:
                problem = "this is never closed"
            raise self._error_at(at, problem) from None
        except (RecursionError, MemoryError, ValueError):
            raise self._error_at(0, "it is nested too deeply; simplify it") from None

    def condition(self, node: ast.expr, depth: int) -> Sql:
        """Return a condition that is true, or else false or NULL."""
        if depth > _DEEPEST:
            raise self._error(node, "it is nested too deeply; simplify it")
        match node:
            case ast.BoolOp(op, values):
                parts = [self.condition(each, depth + 1) for each in values]
                return sa.and_(*parts) if isinstance(op, ast.And) else sa.or_(*parts)
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self.condition(operand, depth + 1))
            case ast.Compare(left, ops, others):
                return sa.and_(*map(self._comparison, [left, *others], ops, others))
        flag = self.field(node)
        if flag.json is None or flag.number is None:
            raise self._error(node, "this is no condition; compare it with a value")
        return flag.number != 0

    def field(self, node: ast.expr) -> _Value:
        self._terms += 1
        if self._terms > _MOST_TERMS:
            raise self._error(node, f"there are more than {_MOST_TERMS} terms; use fewer")
        match node:
            case ast.Name("state"):
                return _Value(text=_state())
            case ast.Name("user"):
                return _Value(text=sa.func.nullif(trials.c.username, ""))
            case ast.Name("name"):
                return _Value(text=trials.c.name)
            case ast.Name("experiment"):
                return _Value(text=experiments.c.name)
            case ast.Call(ast.Name(function), [ast.Constant(str()) as name], []) if (
                function == "hparam" or function in _FIGURES
            ):
                text = self._constant(name)
                return _hparam(text) if function == "hparam" else _figure(function, text)
            case ast.Call():
                raise self._error(
                    node, "the functions are last, min, max and hparam, as in min('val/loss')"
                )
        parts, inner = [], node
        while isinstance(inner, ast.Attribute):
            parts.append(inner.attr)
            inner = inner.value
        if not isinstance(inner, ast.Name):
            raise self._error(
                node,
                "expected a hyperparameter, state, user, name, experiment or a function; write an "
                "odd name as hparam('opt/lr')",
            )
        parts = [inner.id, *reversed(parts)]
        return _hparam(*dict.fromkeys([".".join(parts), "/".join(parts)]))

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Sql:
        is_negative = isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot)
        if isinstance(op, ast.In | ast.NotIn):
            subject, holds = self._membership(left, right)
        else:
            self._check_state(left, right)
            self._check_state(right, left)
            subject, other = self._value(left), self._value(right)
            if subject.is_none or other.is_none:
                if not isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
                    raise self._error(right, "None has no order; use == or !=")
                present = _is_present(other if subject.is_none else subject)
                return present if is_negative else _negated(present)
            holds = self._compared(subject, _COMPARISONS.get(type(op), operator.eq), other, right)
            subject = other if _is_literal(left) else subject
        return sa.and_(_is_present(subject), _negated(holds)) if is_negative else holds

    def _compared(self, a: _Value, op: Callable[[Any, Any], Any], b: _Value, at: ast.expr) -> Sql:
        pairs = list(zip(a[:3], b[:3], strict=True))[: 3 if op is operator.eq else 2]
        if not (tests := [op(x, y) for x, y in pairs if x is not None and y is not None]):
            raise self._error(at, "these are of different kinds; quote text, and not numbers")
        return sa.or_(*tests)

    def _membership(self, left: ast.expr, right: ast.expr) -> tuple[_Value, Sql]:
        if isinstance(right, ast.List | ast.Tuple | ast.Set):
            subject, tests = self.field(left), []
            if len(right.elts) > _MOST_TERMS:
                raise self._error(right, f"there are more than {_MOST_TERMS} values; use fewer")
            for each in right.elts:
                self._check_state(left, each)
                value = _literal(self._constant(each))
                tests.append(
                    _negated(_is_present(subject))
                    if value.is_none
                    else self._compared(subject, operator.eq, value, each)
                )
            return subject, sa.or_(sa.false(), *tests)
        if isinstance(left, ast.Constant) and isinstance(left.value, str) and left.value:
            subject, part = self.field(right), searchable(self._constant(left))
            if subject.text is not None:
                return subject, sa.func.replace(subject.text, part, "") != subject.text
        raise self._error(right, "write `lr in [0.1, 0.2]`, or `'part' in name`")

    def _value(self, node: ast.expr) -> _Value:
        return _literal(self._constant(node)) if _is_literal(node) else self.field(node)

    def _constant(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(word) if word in _WORDS:
                return _WORDS[word]
            case ast.Constant(str(text)) if not re.search("[\ud800-\udfff]", text):
                return text
            case ast.Constant(None | bool() | float() as value):
                return value
            case ast.Constant(int(number)) if number.bit_length() < 1024:
                return number
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) | ast.Name("inf") as inner):
                return -self._constant(inner)
            case ast.List(elements) | ast.Tuple(elements):
                return [self._constant(each) for each in elements]
        raise self._error(node, "expected a number, quoted text, True, False, None or a list")

    def _check_state(self, field: ast.expr, other: ast.expr) -> None:
        is_state = isinstance(field, ast.Name) and field.id == "state"
        if is_state and not (isinstance(other, ast.Constant) and other.value in _STATES):
            raise self._error(other, f"a state is one of {', '.join(map(repr, _STATES))}")

    def _error(self, node: ast.expr, problem: str) -> InvalidInput:
        before = self._text[self._start :].encode()[: node.col_offset]
        return self._error_at(len(before.decode(errors="ignore")), problem)

    def _error_at(self, offset: int, problem: str) -> InvalidInput:
        at = self._start + offset
        near = f", near {rest!r}" if (rest := self._text[at : at + 24].strip()) else ""
        return InvalidInput(f"{self._argument} has a mistake at position {at + 1}{near}: {problem}")


def _is_literal(node: ast.expr) -> bool:
    is_word = isinstance(node, ast.Name) and node.id in _WORDS
    return is_word or isinstance(node, ast.Constant | ast.UnaryOp | ast.List | ast.Tuple)


def _literal(value: Any) -> _Value:
    if isinstance(value, str):
        return _Value(text=sa.literal(searchable(value), sa.Text))
    if isinstance(value, list):
        return _Value(json=sa.literal(json.dumps(value), sa.Text))
    return _Value(is_none=True) if value is None else _Value(sa.literal(float(value), sa.Double))


def _hparam(*names: str) -> _Value:
    def lookup(column: Sql) -> Sql:
        ours = sa.select(column).where(trial_hparams.c.trial_id == trials.c.id)
        found = [
            ours.where(trial_hparams.c.name_digest == tag_digest(name)).scalar_subquery()
            for name in names
        ]
        return found[0] if len(found) == 1 else sa.func.coalesce(*found)

    exact = sa.func.nullif(trial_hparams.c.value_json, "null")
    return _Value(lookup(trial_hparams.c.number), lookup(trial_hparams.c.text), lookup(exact))


def _figure(function: str, tag: str) -> _Value:
    query = sa.select(_FIGURES[function]).where(
        series.c.trial_id == trials.c.id,
        series.c.tag_digest == tag_digest(tag),
        series.c.kind == int(SeriesKind.SCALAR),
        series.c.plugin == SCALARS_PLUGIN,
    )
    return _Value(query.scalar_subquery())


def _state() -> Sql:
    stored = {**dict(enumerate(_STATES)), int(State.RUNNING): "crashed"}
    ended = sa.case(stored, value=trials.c.state)
    return sa.case((trials.c.alive_until_us > now_us(), "running"), else_=ended)


def _is_present(value: _Value) -> Sql:
    forms = [each for each in (value.json, value.number, value.text) if each is not None]
    return forms[0].is_not(None) if forms else sa.false()


def _negated(holds: Sql) -> Sql:
    return sa.case((holds, 0), else_=1) == 1
