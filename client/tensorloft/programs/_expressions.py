"""Compiling expressions. Each method adds ops, and returns the variable that holds the result."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import InvalidInput, ProgramError
from tensorloft.programs import _primitives
from tensorloft.programs._builder import GraphBuilder
from tensorloft.programs._nodes import Block, Function, FunctionCallOp
from tensorloft.programs._sources import Source
from tensorloft.programs._values import encode_value

OPERATOR_NAMES: Final[dict[type[ast.AST], str]] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not_",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_NAME_BY_ID: Final = {
    id(function): name
    for name, function in {**_primitives.FUNCTIONS, **_primitives.TREE_FUNCTIONS}.items()
}
_DATA_TYPES: Final = (np.ndarray, np.generic, np.dtype, int, float, complex, str, list, dict)
_UNKNOWN: Final = object()
"""In place of a value that only running the program can tell."""

ADVICE: Final = "docs/programs.md lists what a program may contain"


def is_primitive(function: object) -> bool:
    return id(function) in _NAME_BY_ID


class Expressions:
    """Compiles the expressions of one function into ops."""

    def __init__(
        self, source: Source, builder: GraphBuilder, callee: Callable[[FunctionType], Function]
    ) -> None:
        self._source = source
        self._builder = builder
        self._callee = callee
        assigned = {name for statement in source.body for name in _assigned(statement)}
        self._variables = {name: name for name in (*source.parameters, *assigned)}
        self._trees = set(source.parameters) - assigned
        self._paths: dict[tuple[str, ...], str] = {}
        self.imported: dict[str, object] = {}

    def value(self, node: ast.expr) -> str:
        if (known := self._known(node)) is not _UNKNOWN:
            return self._constant(node, known)
        apply = self._builder.apply
        match node:
            case ast.Name():
                return self._variables[node.id]
            case ast.BinOp():
                operands = self._values([node.left, node.right])
                return apply(node, OPERATOR_NAMES[type(node.op)], *operands)
            case ast.UnaryOp():
                return apply(node, OPERATOR_NAMES[type(node.op)], self.value(node.operand))
            case ast.Subscript() | ast.Attribute():
                return self._lookup(node)
            case ast.Slice():
                bounds = [
                    each or ast.Constant(None) for each in (node.lower, node.upper, node.step)
                ]
                return apply(node, "slice", *self._values(bounds))
            case ast.Tuple():
                return apply(node, "make_tuple", *self._values(node.elts))
            case ast.List():
                return apply(node, "make_list", *self._values(node.elts))
            case ast.Dict() if all(node.keys):
                items = zip(filter(None, node.keys), node.values, strict=True)
                pairs = [apply(node, "make_tuple", *self._values(item)) for item in items]
                return apply(node, "dict", apply(node, "make_list", *pairs))
            case ast.BoolOp():
                return self._boolean(node)
            case ast.Compare():
                return self._comparison(node)
            case ast.IfExp():
                return self._conditional(node)
            case ast.Call():
                return self._call(node)
            case ast.ListComp() | ast.GeneratorExp():
                return self._collect(node, node.generators, node.elt)
            case ast.DictComp():
                pair = ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node)
                return apply(node, "dict", self._collect(node, node.generators, pair))
            case ast.JoinedStr():
                text = self._builder.constant("")
                for part in self._values(node.values):
                    text = apply(node, "add", text, part)
                return text
            case ast.FormattedValue(conversion=-1):
                spec = [node.format_spec] if node.format_spec else []
                return apply(node, "format", *self._values([node.value, *spec]))
        raise self._source.error(node, f"a program cannot contain this expression; {ADVICE}")

    def assign(self, target: ast.expr, value: str) -> None:
        builder = self._builder
        match target:
            case ast.Name():
                builder.apply(target, "identity", value, into=self._variables[target.id])
            case ast.Tuple() | ast.List():
                items = builder.apply(target, "unpack", value, builder.constant(len(target.elts)))
                for position, part in enumerate(target.elts):
                    item = builder.apply(part, "getitem", items, builder.constant(position))
                    self.assign(part, item)
            case _:
                raise self._source.error(
                    target,
                    "a program can assign only to names; build a new value, as with np.where or a "
                    "comprehension",
                )

    def _values(self, nodes: Sequence[ast.expr]) -> list[str]:
        return [self.value(node) for node in nodes]

    def _known(self, node: ast.expr) -> Any:
        """Return the value of a literal, or of a name from outside the function."""
        match node:
            case ast.Constant():
                return node.value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.Name() if node.id not in self._variables:
                for scope in self.imported, self._source.outer:
                    if node.id in scope:
                        return scope[node.id]
                raise self._source.error(
                    node, f"{node.id} is not defined; define it, or pass it as an input"
                )
            case ast.Attribute():
                owner = self._known(node.value)
                if owner is not _UNKNOWN and not isinstance(owner, _DATA_TYPES):
                    if not hasattr(owner, node.attr):
                        raise self._source.error(node, f"there is no {ast.unparse(node)}")
                    return getattr(owner, node.attr)
        return _UNKNOWN

    def _constant(self, node: ast.AST, value: object) -> str:
        try:
            encode_value(value)
        except InvalidInput as error:
            raise self._source.error(node, str(error)) from None
        return self._builder.constant(value)

    def _lookup(self, node: ast.Subscript | ast.Attribute) -> str:
        """Compile `x[i]` or `x.name`.

        A constant path into an argument gets a variable of its own. Its tensor then stays loaded
        from the first use to the last, however many times a loop asks for it, and no longer.
        """
        builder = self._builder
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            raise self._source.error(node, f"a program cannot read the attribute {node.attr}")
        steps: list[tuple[str, object]] = []
        root: ast.expr = node
        while isinstance(root, ast.Subscript | ast.Attribute):
            if isinstance(root, ast.Attribute) and not root.attr.startswith("_"):
                steps.insert(0, ("attribute", root.attr))
            elif isinstance(root, ast.Subscript) and type(self._known(root.slice)) in (str, int):
                steps.insert(0, ("getitem", self._known(root.slice)))
            else:
                break
            root = root.value
        if isinstance(root, ast.Name) and self._variables.get(root.id) in self._trees:
            key = (root.id, *map(repr, steps))
            if key not in self._paths:
                with builder.in_prologue():
                    path = self._constant(node, tuple(steps))
                    self._paths[key] = builder.apply(node, "path", root.id, path)
            return builder.apply(node, "follow", self._paths[key])
        owner = self.value(node.value)
        if isinstance(node, ast.Subscript):
            return builder.apply(node, "getitem", owner, self.value(node.slice))
        return builder.apply(node, "attribute", owner, builder.constant(node.attr))

    def _boolean(self, node: ast.BoolOp) -> str:
        builder = self._builder
        result, done = builder.temporary(), Block()
        for operand in node.values:
            builder.apply(operand, "identity", self.value(operand), into=result)
            if operand is not node.values[-1]:
                builder.unless(operand, result, done, wanted=isinstance(node.op, ast.And))
        builder.fall_into(done)
        return result

    def _comparison(self, node: ast.Compare) -> str:
        builder = self._builder
        result, done, left = builder.temporary(), Block(), self.value(node.left)
        for position, (op, operand) in enumerate(zip(node.ops, node.comparators, strict=True)):
            if position:
                builder.unless(node, result, done)
            right = self.value(operand)
            if isinstance(op, ast.In | ast.NotIn):
                builder.apply(node, "contains", right, left, into=result)
            elif isinstance(op, ast.Is | ast.IsNot):
                if self._known(operand) is not None:
                    raise self._source.error(node, "a program can use `is` only with None; use ==")
                builder.apply(node, "is_none", left, into=result)
            else:
                builder.apply(node, OPERATOR_NAMES[type(op)], left, right, into=result)
            if isinstance(op, ast.NotIn | ast.IsNot):
                builder.apply(node, "not_", result, into=result)
            left = right
        if len(node.ops) > 1:
            builder.fall_into(done)
        return result

    def _conditional(self, node: ast.IfExp) -> str:
        builder = self._builder
        result, otherwise, done = builder.temporary(), Block(), Block()
        builder.unless(node.test, self.value(node.test), otherwise)
        builder.apply(node.body, "identity", self.value(node.body), into=result)
        builder.jump(done, otherwise)
        builder.apply(node.orelse, "identity", self.value(node.orelse), into=result)
        builder.fall_into(done)
        return result

    def _call(self, node: ast.Call) -> str:
        if any(each.arg is None for each in node.keywords):
            raise self._source.error(
                node, "a program cannot pass **arguments; write out each argument"
            )
        function = self._known(node.func)
        if function is _UNKNOWN and isinstance(node.func, ast.Attribute):
            name = f".{node.func.attr}"
            if name not in _primitives.NAMES:
                raise self._source.error(node, f"a program cannot call the method {name}; {ADVICE}")
            return self._primitive(node, name, self.value(node.func.value))
        if function is sum or function is any or function is all:
            match node:
                case ast.Call(args=[ast.GeneratorExp() as generator], keywords=[]):
                    return self._fold(generator, function)
        if is_primitive(function):
            return self._primitive(node, _NAME_BY_ID[id(function)])
        if isinstance(function, FunctionType) and not _is_library(function):
            return self._call_function(node, function)
        raise self._source.error(node, f"a program cannot call {ast.unparse(node.func)}; {ADVICE}")

    def _primitive(self, node: ast.Call, name: str, *receiver: str) -> str:
        keywords = [str(each.arg) for each in node.keywords]
        if unknown := set(keywords) - _primitives.KEYWORDS:
            raise self._source.error(node, f"a program cannot pass the keyword {min(unknown)}")
        operands = self._values([*node.args, *(each.value for each in node.keywords)])
        return self._builder.apply(node, name, *receiver, *operands, keywords=keywords)

    def _call_function(self, node: ast.Call, function: FunctionType) -> str:
        try:
            callee = self._callee(function)
        except ProgramError as error:
            raise ProgramError(f"{error}\ncalled from\n{self._source.at(node)}") from None
        signature = inspect.signature(function, follow_wrapped=False)
        positional = self._values(node.args)
        named = {str(each.arg): self.value(each.value) for each in node.keywords}
        try:
            given = signature.bind(*positional, **named).arguments
        except TypeError as error:
            raise self._source.error(node, f"{function.__name__}(): {error}") from None
        inputs = [
            given.get(name) or self._constant(node, parameter.default)
            for name, parameter in signature.parameters.items()
        ]
        result = self._builder.temporary()
        self._builder.add(FunctionCallOp(callee, inputs, [result]))
        return result

    def _collect(self, node: ast.expr, loops: list[ast.comprehension], item: ast.expr) -> str:
        # A chain of pairs, since appending to a list that cannot change would take square time.
        chain = self._builder.constant(None)
        with self._comprehension(loops):
            self._builder.apply(item, "make_tuple", chain, self.value(item), into=chain)
        return self._builder.apply(node, "unchain", chain)

    def _fold(self, node: ast.GeneratorExp, function: object) -> str:
        """Compile `sum`, `any` or `all` of a generator so as to hold one item at a time."""
        builder, done = self._builder, Block()
        result = builder.constant(0 if function is sum else function is all)
        with self._comprehension(node.generators):
            item = self.value(node.elt)
            if function is sum:
                builder.apply(node, "add", result, item, into=result)
            else:
                builder.apply(node, "truth", item, into=result)
                builder.unless(node, result, done, wanted=function is all)
        builder.fall_into(done)
        return result

    @contextmanager
    def _comprehension(self, loops: list[ast.comprehension]) -> Iterator[None]:
        builder, outer = self._builder, self._variables
        with ExitStack() as stack:
            for each in loops:
                if each.is_async:
                    raise self._source.error(each.iter, "a program cannot be asynchronous")
                item, loop = stack.enter_context(builder.each(each.iter, self.value(each.iter)))
                own = {name: name + builder.temporary() for name in _assigned(each.target)}
                self._variables = {**self._variables, **own}
                self.assign(each.target, item)
                for condition in each.ifs:
                    builder.unless(condition, self.value(condition), loop.bottom)
            yield
        self._variables = outer


def _assigned(node: ast.AST) -> Iterator[str]:
    """Yield the names that `node` sets in its own scope."""
    waiting = [node]
    while waiting:
        each = waiting.pop()
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            yield each.id
        elif not isinstance(each, ast.comprehension):
            waiting += ast.iter_child_nodes(each)


def _is_library(function: FunctionType) -> bool:
    """Whether an error had better point at the call of `function` than into its source."""
    package = (function.__module__ or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("numpy", "jax", "scipy", "torch")
