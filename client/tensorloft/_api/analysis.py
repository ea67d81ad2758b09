"""Questions that the server answers, so that the tensors need not come here."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput
from tensorloft._values.findings import Finding, RunDifference, decode_difference, decode_finding
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.statistics import LeafDiff, TensorStats, decode_diff, decode_stats
from tensorloft._values.structure.folders import FILES
from tensorloft._values.structure.paths import Path, as_path, encode_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.memory import Bytes, aligned_empty
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest

if TYPE_CHECKING:
    from tensorloft.programs import Function, Program


V = TypeVar("V")


@dataclass(frozen=True)
class Computation:
    """The result of `Loft.compute`, and how much data the server read to compute it."""

    value: Any
    """The program's result, or a list of results for a batch. None if `save_as` was passed."""
    tensors_read: int
    """How many stored tensors the server read, in whole or in part. Each counts once."""
    bytes_read: int
    version: "Version | None" = None
    """The version that was saved because of `save_as`."""


class ByPath(dict[Path, V]):
    """A dict keyed by path. `d[key]` also finds the path `(key,)`, or the file called `key`."""

    def __missing__(self, key: Any) -> V:
        for path in () if isinstance(key, tuple) else ((key,), (FILES, key)):
            if path in self:
                return self[path]
        raise KeyError(key)


def stats(session: Session, ref: str | Version, path: object = ()) -> dict[Path, TensorStats]:
    request = pb.GetStatsRequest(ref=session.ref_to_read(ref), path=encode_path(as_path(path)))
    responses = session.connection.whole(session.programs.GetStats, request)
    found = (decode_stats(each) for response in responses for each in response.tensors)
    return ByPath((each.path, each) for each in found)


def diff(
    session: Session,
    ref_a: str | Version,
    ref_b: str | Version,
    path: object = (),
    limit: int | None = None,
) -> dict[Path, LeafDiff]:
    if limit is not None and not (isinstance(limit, Integral) and limit > 0):
        raise InvalidInput(f"the limit is {limit!r}; pass a whole number from 1, or None for all")
    request = pb.DiffRequest(
        ref_a=session.ref_to_read(ref_a),
        ref_b=session.ref_to_read(ref_b),
        path=encode_path(as_path(path)),
        limit=min(int(limit or 0), 2**32 - 1),
    )
    responses = session.connection.whole(session.programs.Diff, request)
    found = (decode_diff(each) for response in responses for each in response.leaves)
    return ByPath((each.path, each) for each in found)


def findings(session: Session, trial_id: int) -> list[Finding]:
    request = pb.ListFindingsRequest(trial_id=trial_id)
    responses = session.connection.whole(session.programs.ListFindings, request)
    return [decode_finding(each) for response in responses for each in response.findings]


def first_difference(session: Session, name_a: str, name_b: str) -> RunDifference | None:
    request = pb.GetFirstDifferenceRequest(
        name_a=session.ref_to_read(name_a), name_b=session.ref_to_read(name_b)
    )
    return decode_difference(session.connection.whole(session.programs.GetFirstDifference, request))


def compute(
    session: Session,
    function_or_expression: "Callable[..., Any] | str | Program | Function",
    inputs: Mapping[str, Any],
    save_as: str | None = None,
    map_leaves: bool = False,
) -> Computation:
    from tensorloft._api.program_calls import encode_call  # It brings the compiler.

    request = encode_call(function_or_expression, inputs, save_as, map_leaves)
    return session.connection.retrying(lambda: _computation(session.programs.RunProgram(request)))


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

    def fetch(wanted: Sequence[LeafSelection]) -> list[Bytes]:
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
