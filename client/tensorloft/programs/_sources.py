"""Finding the text of a function, and what the names that it does not set stand for."""

import ast
import builtins
import dis
import linecache
import math
import sys
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Final

import ml_dtypes
import numpy as np

from tensorloft._core.errors import ProgramError
from tensorloft.programs._primitives import FUNCTIONS

MODULES: Final[Mapping[str, Any]] = {
    "numpy": np,
    "numpy.linalg": np.linalg,
    "math": math,
    "ml_dtypes": ml_dtypes,
}
"""Those that a function may import in its own body."""

_EXPRESSION_NAMES: Final[Mapping[str, Any]] = {
    **{name.rpartition(".")[2]: each for name, each in FUNCTIONS.items() if name.startswith("np.")},
    "inf": np.inf,
    "nan": np.nan,
    "pi": np.pi,
    "np": np,
    **MODULES,
    **vars(builtins),
}
_NOTEBOOK_FLAGS: Final = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


@dataclass(frozen=True)
class Source:
    """The text and syntax tree of a function or an expression, for compiling and for errors."""

    name: str
    filename: str
    lines: Sequence[str]
    node: ast.AST
    """The whole definition."""
    parameters: Sequence[str]
    body: Sequence[ast.stmt]
    outer: Mapping[str, Any]
    """The closure, the module and the built-in names, as they are now."""
    stale: bool = False
    """Whether the text has been edited since the function was made from it."""

    def at(self, node: ast.AST) -> str:
        """Show where `node` is, as a traceback would."""
        number, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        line = self.lines[number - 1].rstrip() if 0 < number <= len(self.lines) else ""
        column = len(line.encode()[:offset].decode(errors="ignore").lstrip())
        place = f'  File "{self.filename}", line {number}, in {self.name}'
        return f"{place}\n    {line.lstrip()}\n    {' ' * column}^"

    def error(self, node: ast.AST, problem: str) -> ProgramError:
        return ProgramError(f"{problem}\n{self.at(node)}")


def expression_source(text: str, parameters: Sequence[str]) -> Source:
    text = text.strip().removeprefix("\ufeff").strip()
    try:
        node = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise ProgramError(
            f"this is not a Python expression: {error.msg}\n"
            f'  File "<expression>", line {error.lineno or 1}\n    {(error.text or "").strip()}'
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ProgramError(f"this is not a Python expression: {error}") from None
    lines, body = text.splitlines(), [_returning(node)]
    return Source("<expression>", "<expression>", lines, node, parameters, body, _EXPRESSION_NAMES)


def function_source(function: FunctionType) -> Source:
    """Raise `ProgramError` if Python kept no text of `function`."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__) or _command_lines(code)
    nodes, fingerprints = _parse("".join(lines), code.co_filename)
    node = _definition(nodes, code)
    if node is None:
        raise ProgramError(
            f"Python has no source for {function.__qualname__}, or its file has changed since it "
            "was loaded. Define it in a file or a notebook cell, or pass an expression string"
        )
    closure = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The enclosing function has not set it yet.
            closure[name] = cell.cell_contents
    return Source(
        name=code.co_name,
        filename=code.co_filename,
        lines=lines,
        node=node,
        parameters=code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
        body=[_returning(node.body)] if isinstance(node, ast.Lambda) else node.body,
        outer=ChainMap(closure, function.__globals__, vars(builtins)),
        stale=_fingerprint(code) not in fingerprints,
    )


def _returning(node: ast.expr) -> ast.Return:
    return ast.copy_location(ast.Return(node), node)


def _command_lines(code: CodeType) -> list[str]:
    """Return the text after `python -c`, if `code` is from there."""
    if code.co_filename != "<string>" or sys.argv[:1] != ["-c"]:
        return []
    return sys.orig_argv[-len(sys.argv)].removeprefix("-c").splitlines(keepends=True)


_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@lru_cache(maxsize=16)
def _parse(text: str, filename: str) -> tuple[list[_Definition], set[object]]:
    """Return the functions of a file, and the fingerprints of the code that they compile to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, filename)
            module = compile(tree, filename, "exec", _NOTEBOOK_FLAGS, dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], set()
    nodes = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
    return nodes, set(map(_fingerprint, _nested(module)))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _fingerprint(code: CodeType) -> object:
    """What an edit would change, without the ops that depend on how the file was compiled."""
    operands = [
        _fingerprint(op.argval) if isinstance(op.argval, CodeType) else _spelled(op.argval)
        for op in dis.get_instructions(code)
        if op.opname.startswith(("LOAD_", "STORE_", "BINARY_", "COMPARE_", "UNARY_"))
    ]
    return code.co_name, code.co_firstlineno, tuple(operands)


def _spelled(operand: object) -> str:
    return repr(sorted(map(repr, operand)) if isinstance(operand, frozenset) else operand)


def _definition(nodes: list[_Definition], code: CodeType) -> _Definition | None:
    found = [
        node
        for node in nodes
        if getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    if len(found) > 1:  # Lambdas on one line: the innermost whose body covers the code's ops.
        spans = [
            ((first, start), (last, end))
            for first, last, start, end in code.co_positions()
            if first and last and start is not None and end
        ]
        found = [
            node
            for node in found
            if spans
            and isinstance(body := node.body, ast.expr)
            and all(
                (body.lineno, body.col_offset) <= start
                and end <= (body.end_lineno or 0, body.end_col_offset or 0)
                for start, end in spans
            )
        ]
    return found[-1] if found else None
