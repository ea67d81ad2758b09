"""Where each variable is last used, so that what it holds can be freed there."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorloft.programs import BranchOp, Function, GotoOp, PopOp, extract_referenced_variables
from tensorloft.programs._nodes import Instruction, names


class Step(NamedTuple):
    """One op, with what its liveness analysis found."""

    op: Instruction
    inputs: Sequence[str]
    outputs: Sequence[str]
    dead: frozenset[str]
    """The variables that it refers to and that nothing reads afterwards."""


class BasicBlock(NamedTuple):
    """A block, ready to run. The one after a function's last block is its exit."""

    live: frozenset[str]
    """The variables that may yet be read when members arrive here."""
    steps: Sequence[Step] = ()
    condition: str | None = None
    targets: Sequence[int] = ()


def plan(function: Function) -> list[BasicBlock]:
    graph = function.graph
    blocks = [BasicBlock(frozenset())] * graph.exit_index()
    blocks.append(BasicBlock(frozenset(names(function.vars_out))))
    changed = True
    while changed:  # Each pass carries what is live around one more level of loops.
        changed = False
        for index in reversed(range(graph.exit_index())):
            block = _block(function, index, blocks)
            changed |= block.live != blocks[index].live
            blocks[index] = block
    return blocks


def _block(function: Function, index: int, blocks: Sequence[BasicBlock]) -> BasicBlock:
    block = function.graph.block(index)
    condition: str | None = None
    match block.terminator:
        case BranchOp(condition, true_block, false_block):
            successors = [true_block, false_block]
        case GotoOp(target):
            successors = [target]
    targets = [function.graph.block_index(each) for each in successors]
    live = set().union(*(blocks[target].live for target in targets))
    if condition is not None:
        live.add(condition)
    steps = []
    for op in reversed(block.instructions or ()):
        referenced = frozenset(extract_referenced_variables(op))
        if isinstance(op, PopOp):
            steps.append(Step(op, (), (), referenced))
            live -= referenced
        else:
            inputs, outputs = list(names(op.vars_in)), list(names(op.vars_out))
            steps.append(Step(op, inputs, outputs, referenced - live))
            live.difference_update(outputs)
            live.update(inputs)
    return BasicBlock(frozenset(live), steps[::-1], condition, targets)
