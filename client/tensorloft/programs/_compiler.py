"""Compiling a Python function, and the functions that it calls, to a program."""

import ast
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Final

from tensorloft._core.errors import ProgramError
from tensorloft._core.limits import PROGRAM_OPS
from tensorloft.programs._builder import GraphBuilder, Loop
from tensorloft.programs._expressions import ADVICE, OPERATOR_NAMES, Expressions, is_primitive
from tensorloft.programs._nodes import Block, ControlFlowGraph, Function, Program
from tensorloft.programs._sources import MODULES, Source, expression_source, function_source

_RESULT: Final = "%result"


def compile_program(function: Callable[..., Any] | str, inputs: Sequence[str] = ()) -> Program:
    """Compile a Python function, or an expression over the names in `inputs`.

    Names from outside the function are taken as constants, with the values that they have now.
    Code that a program cannot contain raises `ProgramError`, which points at the line.
    """
    module = _Module()
    try:
        if isinstance(function, str):
            main = module.define(expression_source(function, inputs))
        elif is_primitive(function):
            main = module.define(_applying(function, inputs))
        elif isinstance(function, FunctionType):
            main = module.function(function)
        else:
            raise ProgramError(
                f"a {type(function).__name__} cannot be compiled; pass a plain function, a lambda "
                "or an expression string"
            )
    except RecursionError:
        raise ProgramError("the program is nested too deeply to compile; split it up") from None
    blocks = [block for each in module.functions for block in each.graph.blocks]
    PROGRAM_OPS.check(sum(len(block.instructions or ()) + 1 for block in blocks), "the program")
    return Program(main.graph, module.functions, None, main.vars_in, main.vars_out)


def _applying(primitive: object, inputs: Sequence[str]) -> Source:
    name = "_" + max(inputs, key=len, default="")  # Longer than any input, so none hides it.
    source = expression_source(f"{name}({', '.join(inputs)})", inputs)
    return dataclasses.replace(source, outer={name: primitive})


class _Module:
    """The functions of one program, each compiled once."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self._compiled: dict[FunctionType, Function] = {}

    def function(self, python: FunctionType) -> Function:
        if python in self._compiled:
            return self._compiled[python]
        source = function_source(python)
        if python.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise source.error(
                source.node,
                "a program's function cannot take *args or **kwargs, as a decorator's wrapper "
                "does; name each parameter",
            )
        if isinstance(source.node, ast.AsyncFunctionDef):
            raise source.error(source.node, "a program cannot be asynchronous")
        function = self.define(source, python)
        if source.stale:
            raise source.error(
                source.node, f"{source.name} has been edited since it was loaded; load it again"
            )
        return function

    def define(self, source: Source, python: FunctionType | None = None) -> Function:
        function = Function(ControlFlowGraph([]), [*source.parameters], [_RESULT], name=source.name)
        self.functions.append(function)
        if python:
            self._compiled[python] = function  # Before its body, which may call it.
        function.graph = _Statements(source, self.function).graph()
        return function


class _Statements:
    """Compiles the statements of one function into a graph."""

    def __init__(self, source: Source, callee: Callable[[FunctionType], Function]) -> None:
        self._source = source
        self._builder = GraphBuilder()
        self._expressions = Expressions(source, self._builder, callee)
        self._loops: list[Loop] = []

    def graph(self) -> ControlFlowGraph:
        self._suite([*self._source.body, ast.Return(None)])
        return self._builder.graph()

    def _suite(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        builder, value, assign = self._builder, self._expressions.value, self._expressions.assign
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Expr():
                value(node.value)
            case ast.Assign():
                result = value(node.value)
                if len(node.targets) > 1:  # An earlier target may be the variable that holds it.
                    result = builder.apply(node, "identity", result)
                for target in node.targets:
                    assign(target, result)
            case ast.AnnAssign(value=ast.expr() as expression):
                assign(node.target, value(expression))
            case ast.AugAssign(target=ast.Name(id=name)):
                update = f"i{OPERATOR_NAMES[type(node.op)].rstrip('_')}"
                builder.apply(node, update, name, value(node.value), into=name)
            case ast.AugAssign():
                assign(node.target, value(node.value))  # Refused there, as it is no name.
            case ast.Return():
                result = value(node.value or ast.Constant(None))
                builder.apply(node, "identity", result, into=_RESULT)
                builder.jump(None)
            case ast.If():
                otherwise, done = Block(), Block()
                builder.unless(node.test, value(node.test), otherwise)
                self._suite(node.body)
                builder.jump(done, otherwise)
                self._suite(node.orelse)
                builder.fall_into(done)
            case ast.While():
                with builder.loop(lambda: self._suite(node.orelse)) as loop:
                    builder.unless(node.test, value(node.test), loop.exhausted)
                    self._body(node, loop)
            case ast.For():
                items = builder.each(node, value(node.iter), lambda: self._suite(node.orelse))
                with items as (item, loop):
                    assign(node.target, item)
                    self._body(node, loop)
            case ast.Break():
                builder.jump(self._loops[-1].after)
            case ast.Continue():
                builder.jump(self._loops[-1].bottom)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case _:
                raise self._source.error(node, f"a program cannot contain this statement; {ADVICE}")

    def _body(self, node: ast.While | ast.For, loop: Loop) -> None:
        self._loops.append(loop)
        self._suite(node.body)
        self._loops.pop()

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            try:
                if isinstance(node, ast.ImportFrom):
                    name, found = alias.name, getattr(MODULES[node.module or ""], alias.name)
                else:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    found = MODULES[name]
            except (KeyError, AttributeError):
                raise self._source.error(
                    node,
                    f"a program can import only {', '.join(MODULES)}, and names from those modules",
                ) from None
            self._expressions.imported[alias.asname or name] = found
