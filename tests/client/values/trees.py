"""Trees to test with, an exact comparison, and encoding and decoding with no server between."""

import dataclasses
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.tensors.dtypes import DTYPES
from tensorloft._values.tensors.memory import aligned_copy
from tensorloft.proto.v1.manifest_pb2 import Manifest

PLAIN_DTYPES = [row.numpy for row in DTYPES.values() if row.kind == "plain"]

Point = namedtuple("Point", ["y", "x"])
Empty = namedtuple("Empty", [])


@dataclasses.dataclass
class Pair:
    second: object
    first: object


class Encoded:
    """A tree's manifest and bytes. `asked` and `given` record the newest load's fetch."""

    def __init__(self, tree, capture=False):
        self._encoded = encode_tree(tree, capture)
        self.manifest = Manifest.FromString(self._encoded.manifest.SerializeToString())

    def load(self, **options):
        return decode_tree(self.manifest, self._fetch, **options)

    def _fetch(self, wanted):
        sources = iter(self._encoded.sources)
        grids = [
            _grid(leaf.tensor, sources) if leaf.HasField("tensor") else None
            for leaf in self.manifest.leaves
        ]
        self.asked = list(wanted)
        self.given = [aligned_copy(grids[n][_slices(*box) if box else ...]) for n, box in wanted]
        return self.given


def _grid(tensor, sources):
    dtype = DTYPES[tensor.dtype]
    grid = np.zeros(dtype.grid(tensor.shape), f"V{dtype.cell_bytes}")
    for piece in tensor.pieces:
        box = grid[_slices(piece.start, piece.shape)]
        box[...] = np.frombuffer(b"".join(next(sources).chunks()), grid.dtype).reshape(box.shape)
    return grid


def _slices(start, shape):
    return (*(slice(first, first + size) for first, size in zip(start, shape, strict=True)), ...)


def round_trip(tree, **options):
    return Encoded(tree).load(**options)


def random_array(dtype, shape, seed=0):
    """Random bits, so that NaNs with payloads, infinities and subnormals all occur."""
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).integers(256, size=math.prod(shape) * dtype.itemsize)
    packed = DTYPES.get(f"{dtype.name}_packed")
    bits = 1 if dtype == np.bool else packed.bits if packed else 8
    return (data % 2**bits).astype(np.uint8).view(dtype).reshape(shape)


def exactly(value):
    """Return something that equals another's only if types, order and every bit are the same."""
    name = type(value).__name__
    if isinstance(value, np.ndarray | np.generic):
        return name, value.dtype.name, value.shape, _value_bytes(np.asarray(value))
    if isinstance(value, float | complex):
        return name, struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return name, factory, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        extras = getattr(value, "_fields", None), getattr(value, "maxlen", None)
        return name, extras, [exactly(item) for item in value]
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return name, exactly(vars(value))
    return name, value


def _value_bytes(array):
    if array.dtype.name in ("float128", "complex256"):  # Six bytes of every sixteen are unused.
        return np.frombuffer(array.tobytes(), np.uint8).reshape(-1, 16)[:, :10].tobytes()
    return array.tobytes()


LAYOUTS = {
    "C": lambda array: array,
    "Fortran": lambda array: np.array(array, order="F"),
    "transposed": lambda array: array.T,
    "reversed": lambda array: array[::-1] if array.ndim else array,
    "gapped": lambda array: array[..., ::2] if array.ndim else array,
    "broadcast": lambda array: np.broadcast_to(array, (2, *array.shape)),
}

arrays = st.builds(
    lambda dtype, shape, seed, layout: LAYOUTS[layout](random_array(dtype, shape, seed)),
    st.sampled_from(PLAIN_DTYPES),
    st.lists(st.integers(0, 4), max_size=4).map(tuple),
    st.integers(0, 99),
    st.sampled_from(list(LAYOUTS)),
)
_simple_keys = st.one_of(
    st.text(max_size=3), st.integers(), st.booleans(), st.none(), st.binary(max_size=2)
)
keys = _simple_keys | st.floats(allow_nan=False) | st.tuples(_simple_keys, _simple_keys)
scalars = st.one_of(
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    st.sets(st.integers()),
    st.sampled_from(PLAIN_DTYPES).map(lambda dtype: random_array(dtype, ())[()]),
)


def _containers(children):
    dicts = st.dictionaries(keys, children, max_size=4)
    lists = st.lists(children, max_size=4)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda items: deque(items, 7)),
        st.dictionaries(st.text(max_size=3), children, max_size=4),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(Counter),
        dicts.map(lambda items: defaultdict(list, items)),
        st.builds(Point, children, children),
        st.builds(Pair, children, children),
        st.builds(SimpleNamespace, b=children, a=children),
        st.just(Empty()),
    )


trees = st.recursive(arrays | scalars | st.none(), _containers, max_leaves=12)

jax_writable_trees = st.recursive(
    st.none() | st.just(np.zeros(1)) | st.integers() | st.text(max_size=2),
    lambda children: st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(st.text("aZé\0～😀12", max_size=2) | st.text(), children, max_size=5),  # noqa: RUF001
    ),
    max_leaves=25,
)
