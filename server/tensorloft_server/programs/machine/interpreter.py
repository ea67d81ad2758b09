"""Running a program for a group of members at once.

Members that are at the same block share a frame. A branch splits a frame, and the earliest block
that has members waiting runs next, with their frames merged. A call recurses with fresh variables,
so members merge within a call and never across calls.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from tensorloft.programs import Function, FunctionCallOp, Primitive, PrimOp
from tensorloft.programs._nodes import names, primitive_of
from tensorloft.programs._primitives import UPDATES
from tensorloft_server.programs.machine import columns
from tensorloft_server.programs.machine.columns import Column, MemberFailed, Same
from tensorloft_server.programs.machine.lazy import Lazy, held
from tensorloft_server.programs.machine.liveness import BasicBlock, Step, plan
from tensorloft_server.programs.machine.primitives import Path
from tensorloft_server.programs.machine.updates import Outdated

MOST_NESTED_CALLS: Final = 1000
_TRUTH: Final = Primitive("truth")
_OUTDATED: Final = (
    "an array was updated in place (for example by `x += y`), but in a program this does not "
    "change the list or tree that holds the array; write `x = x + y`, and put the result in a new "
    "list or dict"
)


class RunFailed(Exception):
    """The program went wrong for `member`. The text says where and how."""

    def __init__(self, member: int, problem: str) -> None:
        super().__init__(problem)
        self.member = member


@dataclass(slots=True)
class _Frame:
    """The variables of the batch members that are at one place in a function."""

    members: list[int]
    variables: dict[str, Column]

    def select(self, positions: Sequence[int]) -> "_Frame":
        return _Frame(
            [self.members[position] for position in positions],
            {name: columns.select(column, positions) for name, column in self.variables.items()},
        )


def _merge(frames: Sequence[_Frame]) -> _Frame:
    if len(frames) == 1:
        return frames[0]
    counts = [len(frame.members) for frame in frames]
    return _Frame(
        [member for frame in frames for member in frame.members],
        {
            name: columns.concatenate([frame.variables[name] for frame in frames], counts)
            for name in frames[0].variables
        },
    )


class Interpreter:
    """Runs a program's functions over a batch."""

    def __init__(self, main: Function) -> None:
        self._main = main
        self._plans: dict[Function, list[BasicBlock]] = {}
        self._callers: list[tuple[_Frame, Step]] = []
        self._outdated: dict[int, Outdated] = defaultdict(Outdated)
        self.ops_run = 0
        """An op counts once, however many members were at it."""

    def run(self, members: Sequence[int], arguments: Sequence[Column]) -> list[Any]:
        """Return each member's result, whose tensors may be unread, or raise `RunFailed`.

        `members` are distinct numbers, and there is a column for each of the main `vars_in`.
        """
        count, self._callers = len(members), []
        inputs: Iterable[Column] = (
            Same(held(each.value)) if isinstance(each, Same) else list(map(held, each))
            for each in arguments
        )
        try:
            with np.errstate(all="ignore"):
                outputs = self._call(self._main, list(members), inputs)
            for position, member in enumerate(members if self._outdated else ()):
                returned = [columns.value_at(each, position) for each in outputs]
                if self._outdated[member].is_in(returned):
                    raise _failure(self._main, 0, member, _OUTDATED)
        finally:
            self._callers.clear()
            self._outdated.clear()
        rows = zip(*(columns.values(each, count) for each in outputs), strict=True)
        return [row[0] if len(row) == 1 else row for row in rows]

    def _call(
        self, function: Function, members: list[int], inputs: Iterable[Column]
    ) -> list[Column]:
        if function not in self._plans:
            self._plans[function] = plan(function)
        blocks = self._plans[function]
        # Frames wait apart if they differ in which variables are set.
        waiting: dict[int, dict[frozenset[str], list[_Frame]]] = defaultdict(dict)

        def park(frame: _Frame, index: int) -> None:
            for name in frame.variables.keys() - blocks[index].live:
                del frame.variables[name]
            waiting[index].setdefault(frozenset(frame.variables), []).append(frame)

        park(_Frame(members, dict(zip(names(function.vars_in), inputs, strict=True))), 0)
        while (index := min(waiting)) < len(blocks) - 1:
            block, groups = blocks[index], waiting.pop(index)
            while groups:
                frame = _merge(groups.popitem()[1])
                for step in block.steps:
                    self._step(function, frame, step)
                for part, target in self._part(function, frame, block):
                    park(part, target)
        return _outputs(function, members, [*waiting[index].values()])

    def _step(self, function: Function, frame: _Frame, step: Step) -> None:
        op, variables = step.op, frame.variables
        if isinstance(op, PrimOp):
            primitive = primitive_of(op)
            result = self._apply(function, frame, primitive, step.inputs)
            if primitive.name in UPDATES:
                self._check_unshared(function, frame, step, primitive.line)
            variables[step.outputs[0]] = result
        elif isinstance(op, FunctionCallOp):
            if len(self._callers) == MOST_NESTED_CALLS:
                problem = f"calls are nested more than {MOST_NESTED_CALLS:,} deep; use a loop"
                raise _failure(function, 0, frame.members[0], problem)
            inputs = _read(function, 0, frame, step.inputs)
            self._callers.append((frame, step))
            outputs = self._call(op.function, frame.members, inputs)
            self._callers.pop()
            variables.update(zip(step.outputs, outputs, strict=True))
        for name in step.dead:
            variables.pop(name, None)

    def _apply(
        self, function: Function, frame: _Frame, primitive: Primitive, inputs: Sequence[str]
    ) -> Column:
        self.ops_run += 1
        operands = _read(function, primitive.line, frame, inputs)
        if self._outdated:
            self._check_current(function, frame, primitive, operands)
        try:
            return columns.apply(primitive, operands, len(frame.members))
        except MemberFailed as error:
            member = frame.members[error.position]
            raise _failure(function, primitive.line, member, str(error)) from None

    def _part(
        self, function: Function, frame: _Frame, block: BasicBlock
    ) -> Iterable[tuple[_Frame, int]]:
        """Return the members that go each way from the end of a block."""
        if block.condition is None:
            return [(frame, block.targets[0])]
        truths = self._apply(function, frame, _TRUTH, [block.condition])
        if isinstance(truths, Same):
            return [(frame, block.targets[not truths.value])]
        ways: tuple[list[int], list[int]] = [], []
        for position, truth in enumerate(truths):
            ways[not truth].append(position)
        if not all(ways):
            return [(frame, block.targets[not ways[0]])]
        return zip(map(frame.select, ways), block.targets, strict=True)

    def _check_unshared(self, function: Function, frame: _Frame, step: Step, line: int) -> None:
        """Refuse `x += y` where Python would change another variable too, as we would not."""
        target = frame.variables[step.inputs[0]]
        if columns.holds_scalars(target):
            return
        for other, pending in [*self._callers, (frame, step)]:
            positions = {member: position for position, member in enumerate(other.members)}
            for name in other.variables.keys() - {*pending.outputs, *pending.dead}:
                for position, member in enumerate(frame.members):
                    value = columns.value_at(other.variables[name], positions[member])
                    if _overlap(columns.value_at(target, position), value):
                        problem = (
                            f"updating {step.inputs[0]} in place would also change a value that is "
                            "used later; assign a new value instead, as in `x = x + y`"
                        )
                        raise _failure(function, line, member, problem)
        for position, member in enumerate(frame.members):
            self._outdated[member].add(columns.value_at(target, position))

    def _check_current(
        self, function: Function, frame: _Frame, primitive: Primitive, operands: Sequence[Column]
    ) -> None:
        """Refuse to read the old values of an updated array from a list or a tree."""
        for position, member in enumerate(frame.members):
            own = (columns.value_at(each, position) for each in operands)
            if (outdated := self._outdated.get(member)) and outdated.is_read_by(
                primitive.name, own
            ):
                raise _failure(function, primitive.line, member, _OUTDATED)
            if outdated is not None and not outdated:  # Later ops then skip this check.
                del self._outdated[member]


def _overlap(target: Any, other: Any) -> bool:
    if isinstance(other, Path) and not other.steps:
        other = other.value
    if isinstance(target, list):
        return target is other
    if type(target) is Lazy and target.origin.is_scalar:
        return False
    target, other = (each.array if type(each) is Lazy else each for each in (target, other))
    arrays = isinstance(target, np.ndarray) and isinstance(other, np.ndarray)
    return arrays and bool(np.shares_memory(target, other))


def _read(function: Function, line: int, frame: _Frame, inputs: Iterable[str]) -> list[Column]:
    try:
        return [frame.variables[name] for name in inputs]
    except KeyError as error:
        problem = f"the variable {error.args[0]} is read before it is set"
        raise _failure(function, line, frame.members[0], problem) from None


def _outputs(function: Function, members: list[int], halted: list[list[_Frame]]) -> list[Column]:
    """Return the function's results, with the members in the order that they came in."""
    frames = [frame for group in halted for frame in group]
    for frame in frames:
        _read(function, 0, frame, names(function.vars_out))
    frame = _merge(frames)
    if frame.members != members:
        positions = {member: position for position, member in enumerate(frame.members)}
        frame = frame.select([positions[member] for member in members])
    return _read(function, 0, frame, names(function.vars_out))


def _failure(function: Function, line: int, member: int, problem: str) -> RunFailed:
    place = f"line {line} of {function.name}" if line else function.name
    return RunFailed(member, f"{place}: {problem}")
