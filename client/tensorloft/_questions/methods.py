"""Questions that the server answers, so that the tensors need not come here."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorloft._base import LoftBase
from tensorloft._questions.answers import (
    ByPath,
    Computation,
    LeafDiff,
    TensorStats,
    decode_diff,
    decode_stats,
)
from tensorloft._tensors.dtypes import dtype_named
from tensorloft._tensors.memory import Bytes, aligned_empty
from tensorloft._trees.decode import decode_tree
from tensorloft._trees.paths import Path, as_path, encode_path
from tensorloft._trees.sources import Wanted
from tensorloft._trees.versions import Version, decode_version, ref_text
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub

if TYPE_CHECKING:
    from tensorloft.programs import Function, Program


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
        function_or_expression: "Callable[..., Any] | str | Program | Function",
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
        from tensorloft._questions.calls import encode_call  # It brings the compiler.

        request = encode_call(function_or_expression, inputs, save_as, map_leaves)
        return _computation(self._connection.stub(ProgramServiceStub).RunProgram(request))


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
