"""The nodes of a program, under the names that TensorFlow Probability's auto-batching uses."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias

pc_var: Final = "__program_counter__"
"""The variable that a goto refers to. No op may name it."""

Pattern: TypeAlias = "str | Sequence[Pattern]"
"""A variable's name, or lists and tuples of names, nested in any way."""


@dataclass(frozen=True, eq=False)
class Primitive:
    """The operation that a `PrimOp` applies.

    It takes the place of TFP's Python function, which cannot be sent to the server.
    """

    name: str
    keywords: tuple[str, ...] = ()
    """The names under which the op's last inputs are passed as keyword arguments."""
    value: Any = None
    """The value that the primitive "constant" returns."""
    line: int = 0
    """The line of the source, for error messages."""


class PrimOp(NamedTuple):
    """Applies `function`, a `Primitive` or its name, and assigns the result to `vars_out`.

    `vars_out` must hold exactly one name.
    """

    vars_in: Pattern
    vars_out: Pattern
    function: Primitive | str
    skip_push_mask: Collection[str] = frozenset()
    """Has no effect: variables have no stacks here, since each call has its own."""


class FunctionCallOp(NamedTuple):
    """Calls `function` with the values of `vars_in`, and sets `vars_out` to its results."""

    function: "Function"
    vars_in: Pattern
    vars_out: Pattern


class PopOp(NamedTuple):
    """Unsets variables, which frees the values that nothing else refers to."""

    vars: Pattern


class BranchOp(NamedTuple):
    """Goes to `true_block` or `false_block`, depending on `cond_var`. A target of None halts."""

    cond_var: str
    true_block: "Block | None"
    false_block: "Block | None"


class GotoOp(NamedTuple):
    """Continues at `block`, or halts if that is None."""

    block: "Block | None"


def halt_op() -> GotoOp:
    """Return the terminator that ends a function."""
    return GotoOp(None)


Instruction: TypeAlias = PrimOp | FunctionCallOp | PopOp


@dataclass(eq=False, repr=False)
class Block:
    """Instructions that run in order, then a terminator. Both may be set later, to close a loop."""

    instructions: list[Instruction] | None = None
    terminator: BranchOp | GotoOp | None = None
    name: str | None = None


class ControlFlowGraph:
    """The blocks of a function. The first block is the entry, and the exit follows the last."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self._indices = {block: index for index, block in enumerate(blocks)}

    def block(self, index: int) -> Block:
        """Return the block at position `index`."""
        return self.blocks[index]

    def block_index(self, block: Block | None) -> int:
        """Return the position of `block`, or that of the exit for None."""
        return self.exit_index() if block is None else self._indices[block]

    def enter_block(self) -> Block:
        """Return the block that runs first."""
        return self.blocks[0]

    def exit_index(self) -> int:
        """Return the position that stands for having halted."""
        return len(self.blocks)


@dataclass(eq=False, repr=False)
class Function:
    """A graph, with the names of its parameters and results. `str()` returns a listing."""

    graph: ControlFlowGraph
    vars_in: Pattern
    vars_out: Pattern
    type_inference: object = None
    """Has no effect: values carry their own types."""
    name: str | None = None

    def __str__(self) -> str:
        lines = [f"def {self.name}({_listed(self.vars_in)}) -> {_listed(self.vars_out)}:"]
        for index, block in enumerate(self.graph.blocks):
            lines.append(f"  block {index}:")
            for op in *(block.instructions or ()), block.terminator:
                lines.append(f"    {_describe(op, self.graph)}")
        return "\n".join(lines)


@dataclass(eq=False, repr=False)
class Program:
    """A main graph, and the functions that it calls. `str()` returns a listing."""

    graph: ControlFlowGraph
    functions: Sequence[Function]
    var_defs: object
    """Has no effect: values carry their own types."""
    vars_in: Pattern
    vars_out: Pattern
    name: str = field(default="main", kw_only=True)

    def main_function(self) -> Function:
        """Return the function of the main graph. It is among `functions` if it calls itself."""
        for function in self.functions:
            if function.graph is self.graph:
                return function
        return Function(self.graph, self.vars_in, self.vars_out, name=self.name)

    def __str__(self) -> str:
        return "\n\n".join(map(str, dict.fromkeys([self.main_function(), *self.functions])))


def extract_referenced_variables(node: object) -> set[str]:
    """Return the names that an op, a list or tuple of nodes, a block or a graph reads or writes.

    Calls and terminators are not followed to their targets. Any other argument, including a
    `Function` or an unfinished `Block`, raises `ValueError`.
    """
    match node:
        case PrimOp() | FunctionCallOp():
            return {*names(node.vars_in), *names(node.vars_out)}
        case PopOp():
            return set(names(node.vars))
        case BranchOp():
            return {node.cond_var}
        case GotoOp():
            return {pc_var}
        case Block():
            return extract_referenced_variables([node.instructions, node.terminator])
        case ControlFlowGraph():
            return extract_referenced_variables(list(node.blocks))
        case list() | tuple():  # Ops are tuples too, so this comes last.
            return set().union(*map(extract_referenced_variables, node))
    raise ValueError(f"a {type(node).__name__} is not an op, a block, a graph or a list of those")


def names(pattern: Pattern) -> Iterator[str]:
    """Yield the names of a pattern in order."""
    if isinstance(pattern, list | tuple):
        for part in pattern:
            yield from names(part)
    else:
        yield pattern  # type: ignore[misc]


def primitive_of(op: PrimOp) -> Primitive:
    return Primitive(op.function) if isinstance(op.function, str) else op.function


def _listed(pattern: Pattern) -> str:
    return ", ".join(names(pattern))


def _describe(op: Instruction | BranchOp | GotoOp | None, graph: ControlFlowGraph) -> str:
    match op:
        case PrimOp():
            primitive, inputs = primitive_of(op), list(names(op.vars_in))
            if primitive.name == "constant":
                return f"{_listed(op.vars_out)} = {primitive.value!r}"
            for position, keyword in enumerate(primitive.keywords, -len(primitive.keywords)):
                inputs[position] = f"{keyword}={inputs[position]}"
            return f"{_listed(op.vars_out)} = {primitive.name}({_listed(inputs)})"
        case FunctionCallOp():
            return f"{_listed(op.vars_out)} = call {op.function.name}({_listed(op.vars_in)})"
        case PopOp():
            return f"pop {_listed(op.vars)}"
        case BranchOp():
            targets = graph.block_index(op.true_block), graph.block_index(op.false_block)
            return f"branch {op.cond_var} to {targets[0]} else {targets[1]}"
        case GotoOp():
            return "halt" if op.block is None else f"goto {graph.block_index(op.block)}"
    return "(no terminator)"
