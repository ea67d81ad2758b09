"""The graph of one function, as the compiler lays it down."""

import ast
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorloft.programs._nodes import (
    Block,
    BranchOp,
    ControlFlowGraph,
    GotoOp,
    Instruction,
    Primitive,
    PrimOp,
)


class Loop(NamedTuple):
    """The blocks that a loop's statements jump to."""

    top: Block
    bottom: Block
    """Where `continue` goes. Members wait there for the rest, to stay in the same iteration."""
    exhausted: Block
    """The loop's `else`."""
    after: Block
    """Where `break` goes."""


class GraphBuilder:
    """Builds a graph with its blocks in source order, which lets batch members merge early."""

    def __init__(self) -> None:
        self._prologue: list[Instruction] = []
        self._blocks = [Block(self._prologue)]
        self._instructions: list[Instruction] = []
        self._numbers = itertools.count()
        self.fall_into(Block())

    def graph(self) -> ControlFlowGraph:
        """Return the blocks that can be reached."""
        reached, waiting = set(), [self._blocks[0]]
        while waiting:
            block = waiting.pop()
            if block not in reached:
                reached.add(block)
                waiting += [each for each in block.terminator or () if isinstance(each, Block)]
        return ControlFlowGraph([block for block in self._blocks if block in reached])

    def temporary(self) -> str:
        return f"%{next(self._numbers)}"

    def add(self, op: Instruction) -> None:
        self._instructions.append(op)

    def apply(
        self,
        node: ast.AST,
        name: str,
        *inputs: str,
        keywords: Sequence[str] = (),
        into: str | None = None,
    ) -> str:
        """Add a primitive, and return the variable that it sets."""
        output = into or self.temporary()
        primitive = Primitive(name, tuple(keywords), line=getattr(node, "lineno", 0))
        self.add(PrimOp(list(inputs), [output], primitive))
        return output

    def constant(self, value: object, into: str | None = None) -> str:
        output = into or self.temporary()
        self.add(PrimOp([], [output], Primitive("constant", value=value)))
        return output

    @contextmanager
    def in_prologue(self) -> Iterator[None]:
        """Put what is written meanwhile at the start of the function."""
        current, self._instructions = self._instructions, self._prologue
        yield
        self._instructions = current

    def jump(self, target: Block | None, then: Block | None = None) -> None:
        """End this block with a goto, and go on writing in `then`."""
        self._end(GotoOp(target), then or Block())

    def fall_into(self, block: Block) -> None:
        self.jump(block, block)

    def unless(self, node: ast.AST, condition: str, target: Block, wanted: bool = True) -> None:
        """Go on if the truth of `condition` is `wanted`, and otherwise to `target`."""
        truth, onward = self.apply(node, "truth", condition), Block()
        targets = (onward, target) if wanted else (target, onward)
        self._end(BranchOp(truth, *targets), onward)

    @contextmanager
    def each(
        self, node: ast.AST, iterable: str, otherwise: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[str, Loop]]:
        """Repeat what is written meanwhile for each item, which is in the variable yielded."""
        sequence = self.apply(node, "sequence", iterable)
        length, position, one = (
            self.apply(node, "len", sequence),
            self.constant(0),
            self.constant(1),
        )
        with self.loop(otherwise) as loop:
            self.unless(node, self.apply(node, "lt", position, length), loop.exhausted)
            item = self.apply(node, "getitem", sequence, position)
            self.apply(node, "add", position, one, into=position)
            yield item, loop

    @contextmanager
    def loop(self, otherwise: Callable[[], None]) -> Iterator[Loop]:
        """Repeat what is written meanwhile, until it jumps out."""
        loop = Loop(Block(), Block(), Block(), Block())
        self.fall_into(loop.top)
        yield loop
        self.fall_into(loop.bottom)
        self.jump(loop.top, loop.exhausted)
        otherwise()
        self.fall_into(loop.after)

    def _end(self, terminator: BranchOp | GotoOp, following: Block) -> None:
        self._blocks[-1].terminator = terminator
        self._instructions = following.instructions = []
        self._blocks.append(following)
