"""The language of `where` and `order_by`: parsed as Python's syntax, and never evaluated.

Each name becomes a column or a lookup, and each value a bound parameter. A comparison with a value
that a trial lacks, or that is NaN, is false.
"""

import ast
import math
import operator
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.runs.search import names, operands
from tensorloft_server.runs.search.names import Name
from tensorloft_server.runs.search.operands import (
    FIGURES,
    OWN_FIELDS,
    STATES,
    Comparison,
    Operand,
    Sql,
    negated,
)
from tensorloft_server.runs.tables import trials

_MOST_CHARACTERS: Final = 4000
_MOST_TERMS: Final = 100
_DEEPEST: Final = 12
_WORDS: Final = {"true": True, "false": False, "null": None, "inf": math.inf}
_COMPARISONS: Final[dict[type, Comparison]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# One key of `order_by`: up to a comma that is outside quotes.
_SORT_KEY: Final = re.compile(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,])*""", re.DOTALL)
_DIRECTION: Final = re.compile(r"\s(asc|desc)$", re.IGNORECASE)


def condition(where: str) -> Sql:
    """Return `where` as a condition on `trials` and `experiments`, or raise `InvalidInput`."""
    return _Parser("where", where).whole_condition()


def ordering(order_by: str) -> list[Sql]:
    """Return the sort keys of `order_by`, with what is missing last, or raise `InvalidInput`."""
    return _Parser("order_by", order_by).sort_keys()


def tags_in(where: str, order_by: str) -> set[str]:
    """Return the tags whose summaries a search may read."""
    filtering, sorting = _Parser("where", where), _Parser("order_by", order_by)
    filtering.whole_condition()
    sorting.sort_keys()
    used = (name for name, _, _ in filtering.used + sorting.used if not name.is_hparam)
    return {each for name in used for each in name.spellings}


def check_names(connection: sa.Connection, scope: Sql, where: str, order_by: str) -> None:
    """Raise `InvalidInput` for a name that no trial in `scope` has, and suggest what was meant.

    A name that `where` compares with None is let through, since the user expects it to be missing.
    """
    filtering, sorting = _Parser("where", where), _Parser("order_by", order_by)
    filtering.whole_condition()
    sorting.sort_keys()
    settled = {name.identity for name, node, _ in filtering.used if node in filtering.optional}
    for parser in filtering, sorting:
        for name, node, position in parser.used:
            if name.identity not in settled and names.is_unknown(connection, scope, name):
                problem = names.explain(connection, scope, name, node in parser.unquoted)
                raise parser.error_at(position, problem)
            settled.add(name.identity)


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
        self.used: list[tuple[Name, ast.expr, int]] = []
        """Each hyperparameter and tag so far, with its node and its position."""
        self.optional: set[ast.expr] = set()
        """The nodes that are compared with None."""
        self.unquoted: set[ast.expr] = set()
        """The nodes that stand where text would, and so may be text without its quotes."""

    def whole_condition(self) -> Sql:
        if not self._text.strip():
            return sa.true()
        return self.condition(self.parse(0, len(self._text)), 0)

    def sort_keys(self) -> list[Sql]:
        keys: list[Sql] = []
        for start, text in _sort_keys(self._text) if self._text.strip() else ():
            direction = _DIRECTION.search(text)
            node = self.parse(start, start + (direction.start() if direction else len(text)))
            descending = bool(direction and direction[1].lower() == "desc")
            if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
                node, descending = node.operand, not descending
            keys += [
                (form.desc() if descending else form.asc()).nulls_last()
                for form in self.field(node).sort_keys()
            ]
        return keys

    def parse(self, start: int, end: int) -> ast.expr:
        part = self._text[start:end].lstrip()
        self._start = end - len(part)
        if "\0" in part:
            raise self.error_at(
                self._start + part.index("\0"), "there is a NUL character; remove it"
            )
        try:
            return ast.parse(part, mode="eval").body
        except SyntaxError as error:
            at = (error.offset or len(part) + 1) - 1
            problem = (
                "invalid syntax; put text in quotes, and write a name that has special characters "
                "as hparam('opt/lr')"
            )
            if part[at : at + 1] == "=":
                problem = "write == to compare"
            elif at >= len(part.rstrip()):
                problem = "the expression ends too early"
            elif "never closed" in error.msg or "unterminated" in error.msg:
                problem = "this bracket or quote is never closed"
            raise self.error_at(self._start + at, problem) from None
        except (RecursionError, MemoryError, ValueError):
            raise self.error_at(
                self._start, "the expression is nested too deeply; simplify it"
            ) from None

    def condition(self, node: ast.expr, depth: int) -> Sql:
        """Return a condition that is true, or else false or NULL."""
        if depth > _DEEPEST:
            raise self._error(node, "the expression is nested too deeply; simplify it")
        match node:
            case ast.BoolOp(op, values):
                parts = [self.condition(each, depth + 1) for each in values]
                return sa.and_(*parts) if isinstance(op, ast.And) else sa.or_(*parts)
            case ast.UnaryOp(ast.Not(), operand):
                return negated(self.condition(operand, depth + 1))
            case ast.Compare(left, ops, others):
                return sa.and_(*map(self._comparison, [left, *others], ops, others))
        flag = self.field(node)
        if flag.json is None or flag.number is None:
            raise self._error(node, "this is not a condition; compare it with a value")
        return flag.number != 0

    def field(self, node: ast.expr) -> Operand:
        self._terms += 1
        if self._terms > _MOST_TERMS:
            raise self._error(node, f"there are more than {_MOST_TERMS} terms; use fewer")
        match node:
            case ast.Name(word) if word in OWN_FIELDS:
                return OWN_FIELDS[word]()
            case ast.Call(ast.Name(function), [ast.Constant(str()) as name], []) if (
                function == "hparam" or function in FIGURES
            ):
                return self._named(node, Name(function, (self._constant(name),)))
            case ast.Call():
                raise self._error(
                    node,
                    "the supported functions are last, min, max and hparam, each with a name in "
                    "quotes, as in min('val/loss')",
                )
        parts, inner = [], node
        while isinstance(inner, ast.Attribute):
            parts.append(inner.attr)
            inner = inner.value
        if not isinstance(inner, ast.Name):
            raise self._error(
                node,
                f"expected a hyperparameter, a function or one of {', '.join(OWN_FIELDS)}; write a "
                "name that has special characters as hparam('opt/lr')",
            )
        parts = [inner.id, *reversed(parts)]
        spellings = dict.fromkeys([".".join(parts), "/".join(parts)])
        return self._named(node, Name("hparam", tuple(spellings)))

    def _named(self, node: ast.expr, name: Name) -> Operand:
        self.used.append((name, node, self._position(node)))
        if name.is_hparam:
            return operands.hparam(*name.spellings)
        return operands.figure(name.function, *name.spellings)

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Sql:
        is_negative = isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot)
        if _is_field(left, "labels") or _is_field(right, "labels"):
            holds = self._of_labels(left, op, right)
            return negated(holds) if is_negative else holds
        if isinstance(op, ast.In | ast.NotIn):
            subject, holds = self._membership(left, right)
        else:
            self._check_state(left, right)
            self._check_state(right, left)
            subject, other = self._value(left), self._value(right)
            if subject.is_none or other.is_none:
                if not isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
                    raise self._error(right, "None cannot be compared with < or >; use == or !=")
                self.optional |= {left, right}
                asked = other if subject.is_none else subject
                present = asked.is_present() if asked.is_set is None else asked.is_set
                return present if is_negative else negated(present)
            if subject.text is not None and not (_is_literal(left) or isinstance(right, ast.Call)):
                self.unquoted.add(right)
            compare = _COMPARISONS.get(type(op), operator.eq)
            if other.is_time and subject.is_quoted:
                holds = self._at_time(other, compare, left, is_mirrored=True)
            else:
                holds = self._compared(subject, compare, other, right)
            subject = other if _is_literal(left) else subject
        return sa.and_(subject.is_present(), negated(holds)) if is_negative else holds

    def _compared(self, a: Operand, op: Comparison, b: Operand, at: ast.expr) -> Sql:
        if a.is_time and b.is_quoted:
            return self._at_time(a, op, at)
        if (test := operands.compared(a, op, b)) is None:
            raise self._error(
                at,
                "the two sides have different types; put text in quotes, and write numbers without "
                "quotes",
            )
        return test

    def _at_time(
        self, field: Operand, op: Comparison, node: ast.expr, is_mirrored: bool = False
    ) -> Sql:
        """Compare a time with quoted text. A date alone equals the whole of its day."""
        text = self._constant(node).strip()
        try:
            moment = datetime.fromisoformat(text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            problem = (
                "write a time as '2026-03-01' or '2026-03-01 14:30'; times are in UTC unless you "
                "add an offset"
            )
            raise self._error(node, problem) from None
        assert field.number is not None
        if op is operator.eq and len(text) <= len("2026-03-01"):
            return sa.and_(field.number >= seconds, field.number < seconds + 86_400)
        holds: Sql = op(seconds, field.number) if is_mirrored else op(field.number, seconds)
        return holds

    def _of_labels(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Sql:
        """Return the test before any negation. A trial without labels lacks each of them."""
        subject, other = (right, left) if _is_field(right, "labels") else (left, right)
        self.field(subject)
        if _is_literal(other):
            value = self._constant(other)
            if isinstance(op, ast.In | ast.NotIn) and other is left and isinstance(value, str):
                return operands.has_label(value.strip())
            if isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot) and value in (None, []):
                return trials.c.label_lines == ""
        raise self._error(
            other, "write `'baseline' in labels`, or `labels == []` for trials without labels"
        )

    def _membership(self, left: ast.expr, right: ast.expr) -> tuple[Operand, Sql]:
        if isinstance(right, ast.List | ast.Tuple | ast.Set):
            subject, tests = self.field(left), []
            if len(right.elts) > _MOST_TERMS:
                raise self._error(right, f"there are more than {_MOST_TERMS} values; use fewer")
            for each in right.elts:
                self._check_state(left, each)
                value = operands.literal(self._constant(each))
                if value.is_none:
                    self.optional.add(left)
                tests.append(
                    negated(subject.is_present())
                    if value.is_none
                    else self._compared(subject, operator.eq, value, each)
                )
            return subject, sa.or_(sa.false(), *tests)
        if isinstance(left, ast.Constant) and isinstance(left.value, str) and left.value:
            subject, part = self.field(right), self._constant(left)
            if subject.text is not None:
                return subject, operands.contains(subject.text, part)
        raise self._error(right, "write `lr in [0.1, 0.2]`, or `'part' in name`")

    def _value(self, node: ast.expr) -> Operand:
        return operands.literal(self._constant(node)) if _is_literal(node) else self.field(node)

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
        if _is_field(field, "state") and not (
            isinstance(other, ast.Constant) and other.value in STATES
        ):
            raise self._error(other, f"a state is one of {', '.join(map(repr, STATES))}")

    def _position(self, node: ast.expr) -> int:
        before = self._text[self._start :].encode()[: node.col_offset]
        return self._start + len(before.decode(errors="ignore"))

    def _error(self, node: ast.expr, problem: str) -> InvalidInput:
        return self.error_at(self._position(node), problem)

    def error_at(self, at: int, problem: str) -> InvalidInput:
        near = f", near {rest!r}" if (rest := self._text[at : at + 24].strip()) else ""
        return InvalidInput(f"{self._argument} has a mistake at position {at + 1}{near}: {problem}")


def _is_field(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_literal(node: ast.expr) -> bool:
    is_word = isinstance(node, ast.Name) and node.id in _WORDS
    return is_word or isinstance(node, ast.Constant | ast.UnaryOp | ast.List | ast.Tuple)
