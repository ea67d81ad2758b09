"""TensorBoard's summaries, old and new, as the scalars, tensors and blobs that its plugins read."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from tensorboard.compat.proto import summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.audio.plugin_data_pb2 import AudioPluginData
from tensorboard.plugins.image.plugin_data_pb2 import ImagePluginData

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import NAME_BYTES
from tensorloft._values.blocks import View
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN, Item, SeriesKey
from tensorloft_server.runs.series.source import SeriesKind

GRAPH_TAG: Final = "__run_graph__"

# For summaries from before their metadata named a kind.
_KIND_OF_PLUGIN: Final = {
    SCALARS_PLUGIN: SeriesKind.SCALAR,
    "custom_scalars": SeriesKind.TENSOR,
    "histograms": SeriesKind.TENSOR,
    "hparams": SeriesKind.TENSOR,
    "mesh": SeriesKind.TENSOR,
    "pr_curves": SeriesKind.TENSOR,
    "text": SeriesKind.TENSOR,
    "audio": SeriesKind.BLOBS,
    "graphs": SeriesKind.BLOBS,
    "graph_keras_model": SeriesKind.BLOBS,
    "graph_run_metadata": SeriesKind.BLOBS,
    "graph_run_metadata_graph": SeriesKind.BLOBS,
    "graph_tagged_run_metadata": SeriesKind.BLOBS,
    "images": SeriesKind.BLOBS,
    "tables": SeriesKind.BLOBS,
}
# A dtype's little-endian form, and the field that lists its numbers.
_NUMBERS: Final = {
    types_pb2.DT_FLOAT: ("<f4", "float_val"),
    types_pb2.DT_DOUBLE: ("<f8", "double_val"),
    types_pb2.DT_HALF: ("<u2", "half_val"),
    types_pb2.DT_BFLOAT16: ("<u2", "half_val"),
    types_pb2.DT_BOOL: ("?", "bool_val"),
    types_pb2.DT_INT8: ("i1", "int_val"),
    types_pb2.DT_INT16: ("<i2", "int_val"),
    types_pb2.DT_INT32: ("<i4", "int_val"),
    types_pb2.DT_INT64: ("<i8", "int64_val"),
    types_pb2.DT_UINT8: ("u1", "int_val"),
    types_pb2.DT_UINT16: ("<u2", "int_val"),
    types_pb2.DT_UINT32: ("<u4", "uint32_val"),
    types_pb2.DT_UINT64: ("<u8", "uint64_val"),
}
_NO_TENSOR: Final[bytes] = tensor_pb2.TensorProto(
    dtype=types_pb2.DT_FLOAT, tensor_shape={}, float_val=[0]
).SerializeToString()
_CONVERTED_IMAGE: Final[bytes] = ImagePluginData(converted_to_tensor=True).SerializeToString()
_CONVERTED_AUDIO: Final[bytes] = AudioPluginData(
    encoding=AudioPluginData.WAV, converted_to_tensor=True
).SerializeToString()


class Datum(NamedTuple):
    """One point's value, with its series."""

    key: SeriesKey
    summary_metadata: bytes
    value: float | Sequence[Item]


def datum_of(value: Any, earlier: Callable[[str], SeriesKey | None]) -> Datum | None:
    """Convert a `Summary.Value`, or return None if TensorBoard would not draw it.

    Args:
        earlier: Finds a tag's series, since writers may describe only its first value.

    Raises:
        InvalidInput: The value does not fit its series.
    """
    tag, form = value.tag or value.node_name, value.WhichOneof("value")
    if form == "simple_value":
        datum = scalar(tag, value.simple_value)
    elif form == "histo":
        old = value.histo
        datum = _old_histogram(tag, old.min, old.max, old.bucket_limit, old.bucket)
    elif form == "image":
        datum = image(tag, value.image.width, value.image.height, value.image.encoded_image_string)
    elif form == "audio":
        datum = _datum(tag, "audio", [value.audio.encoded_audio_string], _CONVERTED_AUDIO)
    else:
        return _from_tensor(tag, value, earlier)
    if not value.HasField("metadata"):
        return datum
    metadata = summary_pb2.SummaryMetadata.FromString(datum.summary_metadata)
    metadata.display_name = value.metadata.display_name
    metadata.summary_description = value.metadata.summary_description
    return datum._replace(summary_metadata=metadata.SerializeToString())


def scalar(tag: str, value: float) -> Datum:
    return _datum(tag, SCALARS_PLUGIN, value)


def histogram(
    tag: str, edges: ArrayLike, counts: ArrayLike, dtype: int = types_pb2.DT_DOUBLE
) -> Datum:
    """Return buckets as rows of left edge, right edge and count."""
    edges = np.asarray(edges, np.float64)
    with np.errstate(all="ignore"):
        rows = np.stack([edges[:-1], edges[1:], counts], axis=1).astype(_NUMBERS[dtype][0])
    tensor = tensor_pb2.TensorProto(
        dtype=dtype,
        tensor_shape={"dim": [{"size": size} for size in rows.shape]},
        tensor_content=rows.tobytes(),
    )
    return _datum(tag, "histograms", [tensor.SerializeToString()])


def image(tag: str, width: int, height: int, encoded: bytes, caption: str = "") -> Datum:
    """TensorBoard takes every blob after the second for an image, so a caption shares that one."""
    described = b"%d" % height + (b"\n" + caption.encode() if caption else b"")
    return _datum(tag, "images", [b"%d" % width, described, encoded], _CONVERTED_IMAGE)


def table(tag: str, serialised: bytes) -> Datum:
    """Return a point whose one blob is a `MediaPoint.Table`. No board draws it."""
    return _datum(tag, "tables", [serialised])


def text(tag: str, markdown: str) -> Datum:
    tensor = tensor_pb2.TensorProto(
        dtype=types_pb2.DT_STRING, tensor_shape={}, string_val=[markdown.encode()]
    )
    return _datum(tag, "text", [tensor.SerializeToString()])


def hparams(tag: str, content: bytes) -> Datum:
    """Return a point that stands for its series' metadata, which is all that the plugin reads."""
    return _datum(tag, "hparams", [_NO_TENSOR], content)


def graph(graph_def: bytes) -> Datum:
    return _datum(GRAPH_TAG, "graphs", [graph_def])


def run_metadata(tag: str, serialised: bytes) -> Datum:
    return _datum(tag, "graph_tagged_run_metadata", [serialised])


def _datum(tag: str, plugin: str, value: float | Sequence[View], content: bytes = b"") -> Datum:
    metadata = _metadata(plugin, content) if content else _plain_metadata(plugin)
    return Datum(SeriesKey(tag, _KIND_OF_PLUGIN[plugin], plugin), metadata, value)


def _metadata(plugin: str, content: bytes = b"") -> bytes:
    plugin_data = {"plugin_name": plugin, "content": content}
    metadata = summary_pb2.SummaryMetadata(
        plugin_data=plugin_data, data_class=_KIND_OF_PLUGIN[plugin]
    )
    return bytes(metadata.SerializeToString())


_plain_metadata: Final = functools.cache(_metadata)


def _old_histogram(
    tag: str, least: float, greatest: float, limits: Sequence[float], buckets: Sequence[float]
) -> Datum:
    if len(limits) != len(buckets):
        raise InvalidInput(f"histogram {tag[:80]!r} has more or fewer limits than buckets")
    counts = np.array(buckets, np.float64)
    filled = np.flatnonzero(counts > 0)
    if not len(filled):
        return histogram(tag, [], [], types_pb2.DT_FLOAT)
    # The outer limits may be the largest floats, so the data's own extremes replace them.
    first, last = int(filled[0]), int(filled[-1])
    edges = [least, *limits[first:last], greatest]
    return histogram(tag, edges, counts[first : last + 1], types_pb2.DT_FLOAT)


def _from_tensor(tag: str, value: Any, earlier: Callable[[str], SeriesKey | None]) -> Datum | None:
    metadata, tensor = value.metadata, value.tensor
    if plugin := metadata.plugin_data.plugin_name:
        if "\0" in plugin or len(plugin.encode()) > NAME_BYTES.maximum:
            raise InvalidInput(f"{tag[:80]!r} names an impossible plugin")
        number = metadata.data_class or _KIND_OF_PLUGIN.get(plugin)
        if number not in tuple(SeriesKind):
            return None
        key = SeriesKey(tag, SeriesKind(number), plugin)
    elif known := earlier(tag):
        key = known
    elif tensor.dtype in _NUMBERS and not tensor.tensor_shape.dim:
        return scalar(tag, _number(tag, tensor))
    else:
        return None
    metadata.plugin_data.plugin_name, metadata.data_class = key.plugin, key.kind
    described = metadata.SerializeToString()
    if not value.HasField("tensor"):
        return Datum(key, described, [_NO_TENSOR]) if key.plugin == "hparams" else None
    if key.kind == SeriesKind.SCALAR:
        return Datum(key, described, _number(tag, tensor))
    if key.kind == SeriesKind.TENSOR:
        return Datum(key, described, [tensor.SerializeToString()])
    # Audio has a label beside each clip.
    stride = math.prod(dim.size for dim in tensor.tensor_shape.dim[1:3])
    return Datum(key, described, tensor.string_val[:: stride if stride > 0 else 1])


def _number(tag: str, tensor: Any) -> float:
    dtype, field = _NUMBERS.get(tensor.dtype, ("", ""))
    numbers: Any = ()
    if dtype and len(tensor.tensor_content) == np.dtype(dtype).itemsize:
        numbers = np.frombuffer(tensor.tensor_content, dtype).tolist()
    elif dtype and not tensor.tensor_content:
        numbers = getattr(tensor, field) or [0]  # TensorFlow leaves out trailing zeros.
    if len(numbers) != 1 or any(dim.size != 1 for dim in tensor.tensor_shape.dim):
        raise InvalidInput(f"scalar {tag[:80]!r} is not one real number")
    if tensor.dtype == types_pb2.DT_HALF:
        return float(np.uint16(numbers[0] & 0xFFFF).view(np.float16))
    if tensor.dtype == types_pb2.DT_BFLOAT16:
        return float(np.uint32((numbers[0] & 0xFFFF) << 16).view(np.float32))
    return float(numbers[0])
