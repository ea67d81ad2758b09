"""What one pass over values can tell, in a form that merges: moments, counts and a histogram."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Final, Self

import numpy as np

from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Tensor
from tensorloft_server.programs.blocks import Chunks, Values, blocks_of, widened

_HEAD: Final = struct.Struct("<QQQdddddqqB")
_LEAST_EXPONENT: Final = -1074
_BIN_BITS: Final = 7
# Squares of values within this many powers of two of 1 neither overflow nor vanish.
_SAFE_EXPONENT: Final = 400


@dataclass(frozen=True)
class Summary:
    """All but the first two fields are of the finite values."""

    nan_count: int = 0
    inf_count: int = 0
    count: int = 0
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    norm: float = 0.0
    bin_exponent: int = _LEAST_EXPONENT
    """Bins are 2 to this power wide and start at multiples of that, so that they nest."""
    first_bin: int = 0
    bins: Values = field(default_factory=lambda: np.zeros(0, np.int64))

    def encode(self) -> bytes:
        bins = self.bins.astype(np.min_scalar_type(self.count).newbyteorder("<"))
        *numbers, _ = vars(self).values()
        return _HEAD.pack(*numbers, bins.itemsize) + bins.tobytes()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        *numbers, itemsize = _HEAD.unpack_from(data)
        numbers.append(np.frombuffer(data, f"<u{itemsize}", offset=_HEAD.size))
        return cls(*numbers)

    def histogram(self, buckets: int) -> tuple[Values, Values]:
        """Return even edges from the least value to the greatest, and the counts between them."""
        if not self.count:
            return np.zeros(0), np.zeros(0)
        if self.min == self.max:
            return np.array([self.min, self.max]), np.array([self.count])
        with np.errstate(over="ignore"):
            known = np.ldexp(self.first_bin + np.arange(len(self.bins) + 1.0), self.bin_exponent)
        along = np.linspace(0, 1, buckets + 1)
        edges = (1 - along) * self.min + along * self.max
        totals = np.append(0, np.cumsum(self.bins, dtype=np.float64))
        below = np.interp(edges, known.clip(self.min, self.max), totals).round()
        below[[0, -1]] = 0, self.count
        return edges, np.diff(below)


def summarise(tensor: Tensor, chunks: Chunks) -> Summary:
    return summarise_blocks(tensor, blocks_of(tensor, chunks))


def summarise_blocks(tensor: Tensor, blocks: Iterable[Values]) -> Summary:
    dtype = dtype_named(tensor.dtype)
    pattern_count = 256**dtype.numpy.itemsize
    with np.errstate(all="ignore"):
        if dtype.kind == "quantised" or math.prod(tensor.shape) < 2 * pattern_count:
            return merge(map(_of_values, blocks))
        # There are more values than bit patterns, so counting each pattern is less work.
        bits = np.dtype(f"u{dtype.numpy.itemsize}")
        counts = np.zeros(pattern_count, np.int64)
        for block in blocks:
            found = np.bincount(block.view(bits))
            counts[: len(found)] += found
        patterns = np.flatnonzero(counts)
        return _of_values(patterns.astype(bits).view(dtype.numpy), counts[patterns])


def merge(parts: Iterable[Summary]) -> Summary:
    return reduce(_merge_two, parts, Summary())


def root_sum_square(values: Values, repeats: Values | None = None) -> float:
    """Return the norm of float64 values, even where their squares leave float64's range."""
    operands = (values, values) if repeats is None else (values, values, repeats)
    # Not `dot`, whose BLAS threads would spin on every core that a save could use.
    total = float(np.einsum(",".join("i" * len(operands)), *operands))
    if 4.0**-_SAFE_EXPONENT < total < math.inf:
        return math.sqrt(total)
    peak = float(np.abs(values).max(initial=0))
    return peak * root_sum_square(values / peak, repeats) if 0 < peak < math.inf else peak


def _of_values(values: Values, repeats: Values | None = None) -> Summary:
    values = widened(values)
    if values.dtype.kind == "c":
        values = np.where(np.isnan(values), np.nan, np.abs(values))
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        return _of_mixed(values, repeats)
    count = len(values) if repeats is None else int(repeats.sum())
    magnitude = math.frexp(max(-low, high))[1]
    shift = magnitude if abs(magnitude) > _SAFE_EXPONENT else 0
    scaled = np.ldexp(values, -shift) if shift else values
    mean = float((scaled if repeats is None else scaled * repeats).sum()) / count
    mean = min(max(mean, math.ldexp(low, -shift)), math.ldexp(high, -shift))
    std = root_sum_square(scaled - mean, repeats) / math.sqrt(count)

    exponent = _bin_exponent(low, high)
    first_bin = math.floor(math.ldexp(low, -exponent))
    places = scaled * math.ldexp(1, shift - exponent if low or high else 0)
    places -= first_bin
    bins = np.bincount(places.astype(np.intp), repeats).astype(np.int64)
    mean, std = (float(np.ldexp(each, shift)) for each in (mean, std))
    norm = root_sum_square(values, repeats)
    return Summary(0, 0, count, low, high, mean, std, norm, exponent, first_bin, bins)


def _of_mixed(values: Values, repeats: Values | None) -> Summary:
    nan_count, inf_count = (
        int(np.count_nonzero(found) if repeats is None else repeats[found].sum())
        for found in (np.isnan(values), np.isinf(values))
    )
    finite, summary = np.isfinite(values), Summary()
    if finite.any():
        summary = _of_values(values[finite], None if repeats is None else repeats[finite])
    return replace(summary, nan_count=nan_count, inf_count=inf_count)


def _bin_exponent(low: float, high: float) -> int:
    """Choose bins of which 64 to 128 span the range, if float64 can tell that many apart."""
    peak, half_range = max(-low, high), high / 2 - low / 2
    return max(
        _LEAST_EXPONENT,
        math.frexp(peak)[1] - 52 if peak else _LEAST_EXPONENT,
        math.frexp(half_range)[1] + 1 - _BIN_BITS if half_range else _LEAST_EXPONENT,
    )


def _merge_two(a: Summary, b: Summary) -> Summary:
    nan_count, inf_count = a.nan_count + b.nan_count, a.inf_count + b.inf_count
    if not (a.count and b.count):
        return replace(a if a.count else b, nan_count=nan_count, inf_count=inf_count)
    count = a.count + b.count
    share_a, share_b = a.count / count, b.count / count
    low, high = min(a.min, b.min), max(a.max, b.max)
    mean = min(max(share_a * a.mean + share_b * b.mean, low), high)
    apart = 2 * math.sqrt(share_a * share_b) * (b.mean / 2 - a.mean / 2)
    std = math.hypot(math.sqrt(share_a) * a.std, math.sqrt(share_b) * b.std, apart)

    exponent = max(_bin_exponent(low, high), a.bin_exponent, b.bin_exponent)
    places = np.concatenate(
        [
            (each.first_bin + np.arange(len(each.bins))) >> min(exponent - each.bin_exponent, 63)
            for each in (a, b)
        ]
    )
    first_bin = int(places.min())
    bins = np.bincount(places - first_bin, np.concatenate([a.bins, b.bins])).astype(np.int64)
    norm = math.hypot(a.norm, b.norm)
    return Summary(
        nan_count, inf_count, count, low, high, mean, std, norm, exponent, first_bin, bins
    )
