"""Questions that the server answers, so that the tensors need not come here."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from tensorloft._base import LoftBase
from tensorloft._connection import new_request_id
from tensorloft._errors import InvalidInput
from tensorloft._limits import utf8
from tensorloft._tensors.dtypes import dtype_named
from tensorloft._tensors.memory import Bytes, aligned_empty
from tensorloft._trees.decode import decode_tree
from tensorloft._trees.paths import Path, as_path, encode_path
from tensorloft._trees.refs import tree_name
from tensorloft._trees.sources import Wanted
from tensorloft._trees.versions import Version, decode_version, ref_text
from tensorloft.programs import Function, Program, compile_program, encode_program
from tensorloft.programs._answers import (
    ByPath,
    Computation,
    LeafDiff,
    TensorStats,
    decode_diff,
    decode_stats,
)
from tensorloft.programs._values import Ref, encode_value
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub


@dataclass(frozen=True, init=False)
class Batch:
    """An input of `compute` that has a value for each run, where a plain list is one value."""

    members: tuple[Any, ...]

    def __init__(self, members: Iterable[Any]) -> None:
        if isinstance(members, str | bytes | Mapping) or not isinstance(members, Iterable):
            raise InvalidInput(f"a Batch takes a list of inputs, not a {type(members).__name__}")
        object.__setattr__(self, "members", tuple(members))


class QuestionMethods(LoftBase):
    def stats(self, ref: str | Version, path: object = ()) -> dict[Path, TensorStats]:
        """Return the statistics of each tensor of a version, or of those at or under `path`."""
        request = pb.GetStatsRequest(ref=ref_text(ref), path=encode_path(as_path(path)))
        responses = self._connection.stub(ProgramServiceStub).GetStats(request)
        found = (decode_stats(each) for response in responses for each in response.tensors)
        return ByPath((each.path, each) for each in found)

    def diff(self, ref_a: str | Version, ref_b: str | Version) -> dict[Path, LeafDiff]:
        """Return the leaves that were added, removed or changed from the first to the second."""
        request = pb.DiffRequest(ref_a=ref_text(ref_a), ref_b=ref_text(ref_b))
        responses = self._connection.stub(ProgramServiceStub).Diff(request)
        found = (decode_diff(each) for response in responses for each in response.leaves)
        return ByPath((each.path, each) for each in found)

    def compute(
        self,
        function_or_expression: Callable[..., Any] | str | Program | Function,
        inputs: Mapping[str, Any],
        save_as: str | None = None,
        map_leaves: bool = False,
    ) -> Computation:
        """Have the server run a function on stored trees. It reads only the tensors that are used.

        Args:
            function_or_expression: Plain Python and NumPy, compiled here; see docs/programs.md.
            inputs: By parameter name: a ref or `Version`, a number or small array, a list of
                those, or a `Batch` of any of them. Several batches advance together.
            save_as: Save the result as the next version of this tree, instead of returning it.
            map_leaves: Call the function on each tensor of the trees, and give a tree of the
                results. Other leaves are those of the first tree.

        Raises:
            ProgramError: It cannot be compiled, it failed, or it passed a limit of the server.
        """
        if not isinstance(inputs, Mapping):
            raise InvalidInput('inputs must be a dict by parameter name, such as {"a": "model@1"}')
        request = pb.RunProgramRequest(
            inputs=[_encode_input(name, value) for name, value in inputs.items()],
            map_leaves=bool(map_leaves),
            save_as="" if save_as is None else tree_name(save_as),
            request_id=new_request_id(),
        )
        program = function_or_expression
        if not isinstance(program, Program | Function):
            program = compile_program(program, list(inputs))
        request.program.CopyFrom(encode_program(program))
        for name, default in _defaults(function_or_expression).items():
            if name not in inputs:
                request.inputs.add(name=name, value=encode_value(default))
        return _computation(self._connection.stub(ProgramServiceStub).RunProgram(request))


def _defaults(function: object) -> dict[str, object]:
    if not isinstance(function, FunctionType):
        return {}
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _encode_input(name: str, value: object) -> pb.ProgramInput:
    utf8(name, "an input's name")
    try:
        if isinstance(value, Batch):
            members = [encode_value(_with_refs(member)) for member in value.members]
            return pb.ProgramInput(name=name, batch=pb.ProgramValues(items=members))
        return pb.ProgramInput(name=name, value=encode_value(_with_refs(value)))
    except RecursionError:
        raise InvalidInput(f"the input {name!r} is nested too deeply") from None
    except InvalidInput as error:
        raise type(error)(f"the input {name!r} cannot be sent: {error}") from None


def _with_refs(value: object) -> object:
    match value:
        case str() | Version():
            return Ref(ref_text(value))
        case list():
            return [_with_refs(item) for item in value]
        case tuple():
            return tuple(_with_refs(item) for item in value)
        case dict():
            return {key: _with_refs(item) for key, item in value.items()}
    return value


def _computation(responses: Iterable[pb.RunProgramResponse]) -> Computation:
    chunks: deque[memoryview] = deque()
    described = bytearray()
    for response in responses:
        chunks.append(memoryview(response.data))
        described += response.manifest
    outcome = response.outcome
    if outcome.HasField("version"):
        version = decode_version(outcome.version)
        return Computation(None, outcome.tensors_read, outcome.bytes_read, version)
    manifest = Manifest.FromString(bytes(described))

    def fetch(wanted: Sequence[Wanted]) -> list[Bytes]:
        tensors = (manifest.leaves[each.leaf_number].tensor for each in wanted)
        return [_take(chunks, dtype_named(each.dtype).size_bytes(each.shape)) for each in tensors]

    return Computation(decode_tree(manifest, fetch), outcome.tensors_read, outcome.bytes_read)


def _take(chunks: deque[memoryview], size_bytes: int) -> Bytes:
    """Move the next bytes into an array, letting go of each chunk as it empties."""
    data, filled = aligned_empty(size_bytes), 0
    while filled < size_bytes:
        chunk = chunks.popleft()
        count = min(len(chunk), size_bytes - filled)
        data[filled : filled + count] = np.frombuffer(chunk, np.uint8, count)
        filled += count
        if count < len(chunk):
            chunks.appendleft(chunk[count:])
    return data
