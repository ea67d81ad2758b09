"""The server's side of a run: serving the sandbox what it asks for, and taking its result."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from tensorloft._core.errors import ProgramError
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure.outline import Outline
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.programs_pb2 import RunProgramRequest
from tensorloft_server.programs.machine.link import OUTLINES_KEPT, Kind, Link
from tensorloft_server.trees.drafts import Draft
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import StoredVersion


@dataclass(frozen=True)
class Outcome:
    """What a run read, and its result's manifest or the version that it saved."""

    tensors_read: int
    bytes_read: int
    manifest: bytes = b""
    """Of a result that was sent."""
    version: StoredVersion | None = None
    """Of one that was saved."""


class Run:
    """The sandbox can reach only `versions`, by ref, which the caller has been allowed to read."""

    def __init__(
        self,
        trees: Trees,
        versions: Mapping[str, StoredVersion],
        request: RunProgramRequest,
        timeout_s: float,
    ) -> None:
        self._trees = trees
        self._versions = {version.id: version for version in versions.values()}
        # Held here, so that reading from several large trees in turn parses each only once.
        self._outline = lru_cache(OUTLINES_KEPT)(trees.outline)
        self._request = request
        version_ids = {ref: version.id for ref, version in versions.items()}
        self._job = {"timeout_s": timeout_s, "version_ids": version_ids}
        self._read: set[tuple[int, int]] = set()
        self._bytes_read = 0
        self._last: tuple[Kind, bytes] | None = None
        self._digests: list[bytes] = []

    def sending(self, link: Link) -> Iterator[bytes]:
        """Run to the end, yielding the bytes of the result's tensors."""
        self._begin(link)
        while not self._last:
            yield from self._tensor(link)

    def saving(self, link: Link, draft: Draft) -> None:
        """Run to the end, adding the result's tensors to `draft`."""
        self._begin(link)
        while not self._last:
            chunks = self._tensor(link)
            if first := next(chunks, None):
                self._digests.append(draft.add(chain([first], chunks)))

    def outcome(self, draft: Draft | None = None) -> Outcome:
        """Raise the run's error, or else commit `draft` if there is one."""
        assert self._last
        kind, payload = self._last
        if kind == Kind.FAILED:
            raise ProgramError(payload.decode())
        if draft is None:
            return Outcome(len(self._read), self._bytes_read, manifest=payload)
        manifest, digests = Manifest.FromString(payload), iter(self._digests)
        for leaf in manifest.leaves:
            for piece in leaf.tensor.pieces:
                piece.digest = piece.digest or next(digests)
        return Outcome(len(self._read), self._bytes_read, version=draft.commit(manifest).version)

    def _begin(self, link: Link) -> None:
        link.send(Kind.JOB, json.dumps(self._job).encode())
        link.send(Kind.REQUEST, self._request.SerializeToString())

    def _tensor(self, link: Link) -> Iterator[bytes]:
        """Answer the sandbox until it has sent its next tensor, or has finished."""
        while True:
            kind, payload = link.receive()
            if kind == Kind.DATA:
                yield payload
            elif kind == Kind.OUTLINE:
                version = self._versions[json.loads(payload)]
                whole = self._trees.outlines.serialised(version, self._outline(version).manifest)
                link.send(Kind.OUTLINE, b"".join(whole))
            elif kind == Kind.READ:
                self._serve(link, *json.loads(payload))
            else:
                self._last = None if kind == Kind.END_OF_TENSOR else (kind, payload)
                return

    def _serve(
        self, link: Link, version_id: int, leaf_number: int, rows: tuple[int, int] | None
    ) -> None:
        version = self._versions[version_id]
        outline = self._outline(version)
        box = _box_of_rows(outline, leaf_number, *rows) if rows else None
        self._read.add((version_id, leaf_number))
        for chunk in self._trees.read(version, leaf_number, box):
            link.write(chunk)
            self._bytes_read += len(chunk)


def _box_of_rows(outline: Outline, leaf_number: int, start: int, count: int) -> Box:
    tensor = outline.manifest.leaves[leaf_number].tensor
    _, *inner = dtype_named(tensor.dtype).grid(tensor.shape)
    return Box((start, *(0 for _ in inner)), (count, *inner))
