"""Reading the embeddings that a log folder names, and sending those that the server lacks."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import numpy as np
import numpy.typing as npt
from blake3 import blake3

from tensorloft._api.logdir import EmbeddingFiles
from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._transport.connection import Connection
from tensorloft._transport.paging import items
from tensorloft.proto.v1 import embeddings_pb2 as pb
from tensorloft.proto.v1.embeddings_pb2_grpc import EmbeddingServiceStub

_BLANK_LABEL: Final = "\N{OPEN BOX}"
"""The projector skips blank lines, and would give every later label to the wrong row."""


class EmbeddingSender:
    """Sends each embedding of a trial once, and again when its files change."""

    def __init__(self, connection: Connection, notice: Callable[[str], None]) -> None:
        self._stub = connection.stub(EmbeddingServiceStub)
        self._notice = notice
        self._done: set[tuple[int, EmbeddingFiles]] = set()

    def forget(self) -> None:
        """Ask the server again about everything."""
        self._done.clear()

    def send(
        self, trial_id: int, found: Sequence[EmbeddingFiles], stop: Callable[[], bool]
    ) -> None:
        if not (changed := [each for each in found if (trial_id, each) not in self._done]):
            return
        request = pb.ListEmbeddingsRequest(trial_id=trial_id)
        listed = items(self._stub.ListEmbeddings, request, "embeddings")
        stored = {each.name: each.fingerprint for each in listed}
        for source in changed:
            if stop():
                return
            try:
                self._send_one(trial_id, source, stored.get(source.name))
            except (OSError, InvalidInput) as error:
                self._notice(f"the embedding {source.name!r} is not sent: {error}")
            self._done.add((trial_id, source))

    def _send_one(self, trial_id: int, source: EmbeddingFiles, stored: bytes | None) -> None:
        paths = {role: file.path for role, file in source.files}
        data = {role: path.read_bytes() for role, path in paths.items()}
        digests = [(role, blake3(content).hexdigest()) for role, content in data.items()]
        fingerprint = blake3(repr((source.shape, source.image_size, digests)).encode()).digest()
        if fingerprint == stored:
            return
        try:
            matrix = read_matrix(
                data["tensor"], () if paths["tensor"].suffix == ".tsv" else source.shape
            )
        except ValueError as error:
            raise InvalidInput(
                f"{paths['tensor']} is not a UTF-8 file of tab-separated numbers: {error}"
            ) from None
        data["tensor"] = matrix.tobytes()
        if "metadata" in data:
            try:
                data["metadata"] = read_labels(data.pop("metadata"), len(matrix))
            except ValueError as error:
                self._notice(f"the labels in {paths['metadata']} are not sent: {error}")
        embedding = pb.Embedding(
            name=source.name,
            fingerprint=fingerprint,
            row_count=matrix.shape[0],
            column_count=matrix.shape[1],
            image_width=source.image_size[0],
            image_height=source.image_size[1],
        )
        self._stub.PutEmbedding(_requests(trial_id, embedding, data))


def read_matrix(data: bytes, shape: Sequence[int] = ()) -> npt.NDArray[np.float32]:
    """Parse raw float32 of that shape, or else a TSV of numbers, or raise `ValueError`."""
    if len(shape) == 2 and len(data) == 4 * math.prod(shape):
        return np.frombuffer(data, "<f4").reshape(shape)
    if not data or data.isspace():
        raise ValueError("it is empty")
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    return np.loadtxt(text, "<f4", comments=None, quotechar='"', ndmin=2)


def read_labels(data: bytes, row_count: int) -> bytes:
    """Return labels as the projector reads them, or raise `ValueError` unless each row has one."""
    lines = [line.removesuffix("\r") for line in data.decode("utf-8-sig").split("\n")]
    filled = [line for line in lines if line.strip()]
    has_header = bool(filled) and "\t" in filled[0]
    if len(filled) == row_count + has_header:
        lines = filled
    elif not lines[-1]:
        lines.pop()
    if len(lines) != row_count + has_header:
        raise ValueError(
            f"there are {len(lines) - has_header:,} labels for {row_count:,} rows. Write one line "
            "for each row, with a header only if there are several columns"
        )
    return "".join(f"{line if line.strip() else _BLANK_LABEL}\n" for line in lines).encode()


def _requests(
    trial_id: int, embedding: pb.Embedding, files: Mapping[str, bytes]
) -> Iterator[pb.PutEmbeddingRequest]:
    yield pb.PutEmbeddingRequest(trial_id=trial_id, embedding=embedding)
    for role, data in files.items():
        for start in range(0, len(data), MIB):
            request = pb.PutEmbeddingRequest()
            setattr(request, role, data[start : start + MIB])
            yield request
