"""Reading GGUF models, whole or split. Every type is stored as the file has it."""

from contextlib import suppress

from tensorloft._core.errors import InvalidInput
from tensorloft._formats.contents import FileTensor, flat_tree
from tensorloft._formats.disk import FileRange, SourceFile
from tensorloft._formats.gguf_header import read_parts
from tensorloft._formats.table import step_blocks
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.tensors.dtypes import BY_GGUF_ID
from tensorloft._values.weights.gguf import SPLIT_KEYS
from tensorloft.proto.v1.manifest_pb2 import FileOrigin


def read_gguf(file: SourceFile) -> EncodedTree:
    """Return the model that `file` is, or is a split of."""
    parts = read_parts(file)
    first = parts[0].header
    metadata = first.metadata.without(SPLIT_KEYS) if len(parts) > 1 else first.metadata
    origin = FileOrigin(
        format="gguf",
        gguf_metadata=metadata.encode(),
        gguf_metadata_count=len(metadata),
        gguf_version=first.version,
        part_tensor_counts=[len(part.header.tensors) for part in parts] if len(parts) > 1 else [],
    )
    with suppress(InvalidInput):  # An adapter or a vision tower has no block count.
        origin.step_blocks = min(step_blocks(metadata, str(file.path)), 2**32 - 1)
    tensors = {
        tensor.name: FileTensor(
            BY_GGUF_ID[tensor.type_id],
            tensor.dims[::-1],
            FileRange(part, header.data_offset + tensor.offset, tensor.size_bytes),
        )
        for part, header in parts
        for tensor in header.tensors
    }
    return flat_tree(tensors, origin)
