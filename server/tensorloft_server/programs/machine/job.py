"""One run: its members, in groups that fit the memory, from their inputs to the result."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from tensorloft._core.errors import ProgramError
from tensorloft._values.structure.flatten import build_tree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import format_path
from tensorloft.programs._requests import Call
from tensorloft.programs._values import Ref, refs_in, substitute
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest
from tensorloft_server.programs.machine.columns import Column, Same
from tensorloft_server.programs.machine.inputs import Inputs
from tensorloft_server.programs.machine.interpreter import Interpreter, RunFailed
from tensorloft_server.programs.machine.lazy import Lazy
from tensorloft_server.programs.machine.results import Results

_MOST_MEMBERS: Final = 4096
# Leaves gain from running together only while they are small.
_LEAF_GROUP_BYTES: Final = 4 << 20


class Job:
    """One request, as the sandbox runs it."""

    def __init__(self, call: Call, inputs: Inputs, results: Results) -> None:
        self._call = call
        self._inputs = inputs
        self._results = results
        self._interpreter = Interpreter(call.main)
        self._most_members = _MOST_MEMBERS

    def run(self, map_leaves: bool) -> Manifest:
        """Raise `ProgramError`, or `MemoryError` if even one member alone does not fit."""
        size = self._call.batch_size
        members = range(1 if size is None else size)
        if map_leaves:
            spilled = [self._map_leaves(member) for member in members]
        else:
            spilled = list(self._in_groups(members, self._trees, self._member_name))
        manifest = self._results.manifest(spilled[0] if size is None else spilled)
        if map_leaves and size is None:
            template = self._inputs.outline(next(refs_in(self._call.arguments_of(0)))).manifest
            if template.HasField("origin") and manifest.treedef == template.treedef:
                manifest.origin.CopyFrom(template.origin)  # So that it pulls as the file it was.
        return manifest

    def _in_groups(
        self,
        members: range,
        columns_of: Callable[[range], list[Column]],
        name_of: Callable[[int], str],
    ) -> Iterator[Any]:
        """Yield each member's spilled result. Groups are halved until they fit."""
        while members:
            group = members[: self._most_members]
            try:
                results = self._interpreter.run(group, columns_of(group))
            except RunFailed as error:
                raise ProgramError(f"{error}{name_of(error.member)}") from None
            except MemoryError:
                if len(group) == 1:
                    raise
                self._most_members = (len(group) + 1) // 2
                continue
            members = members[len(group) :]
            results.reverse()
            while results:
                yield self._results.spill(results.pop())

    def _trees(self, group: range) -> list[Column]:
        tree = functools.cache(self._inputs.tree)
        return [
            [substitute(each.value[member], tree) for member in group]
            if each.is_batch
            else Same(substitute(each.value, tree))
            for each in self._call.arguments
        ]

    def _member_name(self, member: int) -> str:
        if self._call.batch_size is None:
            return ""
        refs = refs_in([each.value[member] for each in self._call.arguments if each.is_batch])
        listed = "".join(f", {ref.text}" for ref in itertools.islice(refs, 3))
        return f" (member {member} of the batch{listed})"

    def _map_leaves(self, member: int) -> Any:
        arguments = self._call.arguments_of(member)
        outlines = {ref: self._inputs.outline(ref) for ref in refs_in(arguments)}
        first, template = next(iter(outlines.items()))
        mapped = [n for n, leaf in enumerate(template.manifest.leaves) if _is_mapped(leaf)]
        numbers = {ref: _matching(outlines, first, ref, mapped) for ref in outlines}

        def leaf(position: int, ref: Ref) -> Any:
            return self._inputs.leaf(ref, outlines[ref], numbers[ref][position])

        def columns_of(group: range) -> list[Column]:
            return [
                [substitute(each, functools.partial(leaf, position)) for position in group]
                if any(refs_in(each))
                else Same(each)
                for each in arguments
            ]

        def name_of(position: int) -> str:
            path = format_path(template.paths[mapped[position]])
            return f" (at the leaf {path}){self._member_name(member)}"

        def results() -> Iterator[Any]:
            for group in _small_runs([leaf(position, first) for position in range(len(mapped))]):
                self._most_members = _MOST_MEMBERS
                yield from self._in_groups(group, columns_of, name_of)

        computed = results()
        return build_tree(
            template,
            (
                _as_kind_of(each, next(computed))
                if _is_mapped(each)
                else self._results.spill(self._inputs.leaf(first, template, number))
                for number, each in enumerate(template.manifest.leaves)
            ),
        )


def _is_mapped(leaf: Leaf) -> bool:
    return leaf.HasField("tensor") and not leaf.tensor.prng_impl


def _as_kind_of(original: Leaf, result: Any) -> Any:
    """NumPy makes a scalar of an array of no axes, which PyTorch would not take back."""
    was_array = not (original.tensor.shape or original.tensor.numpy_scalar)
    if was_array and isinstance(result, Leaf) and result.tensor.numpy_scalar:
        result = copy.deepcopy(result)
        result.tensor.numpy_scalar = False
    return result


def _matching(outlines: dict[Ref, Outline], first: Ref, ref: Ref, mapped: list[int]) -> list[int]:
    """Return the leaves of `ref` that are at the paths of the leaves `mapped` of `first`."""
    if ref == first:
        return mapped
    paths = list(outlines[first].paths)
    numbers = {path: number for number, path in enumerate(outlines[ref].paths)}
    if unmatched := numbers.keys() ^ set(paths):
        path = next(each for each in (*paths, *numbers) if each in unmatched)
        has, lacks = (ref, first) if path in numbers else (first, ref)
        raise ProgramError(
            f"map_leaves needs trees with the same paths, but {has.text} has {format_path(path)} "
            f"and {lacks.text} does not"
        )
    return [numbers[paths[number]] for number in mapped]


def _small_runs(tensors: Sequence[Lazy]) -> Iterator[range]:
    start = size_bytes = 0
    for position, tensor in enumerate(tensors):
        if position > start and size_bytes + tensor.nbytes > _LEAF_GROUP_BYTES:
            yield range(start, position)
            start, size_bytes = position, 0
        size_bytes += tensor.nbytes
    yield range(start, len(tensors))
