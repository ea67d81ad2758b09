"""How far one tensor is from another of its shape, in one pass over both."""

import math
import struct
from collections.abc import Iterable
from typing import Final, NamedTuple, Self

import numpy as np

from tensorloft_server.programs.blocks import Values, widened
from tensorloft_server.programs.summaries import root_sum_square

_FORMAT: Final = struct.Struct("<ddddQQQQ?")


class Distance(NamedTuple):
    """Its fields are those of the message of this name."""

    max_abs: float
    mean_abs: float
    norm: float
    relative_norm: float
    changed_count: int
    nonfinite_count: int
    nonfinite_before_count: int
    nonfinite_after_count: int
    same_bits: bool
    """Tensors that were saved in different shards can be the same and have other digests."""

    def encode(self) -> bytes:
        return _FORMAT.pack(*self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*_FORMAT.unpack(data))


def measure(pairs: Iterable[tuple[Values, Values]]) -> Distance:
    """Compare the blocks of two tensors, taken in step."""
    max_abs = total = norm = norm_a = 0.0
    count = changed_count = nonfinite_count = 0
    nonfinite_a = nonfinite_b = 0
    same_bits = True
    with np.errstate(all="ignore"):
        for raw_a, raw_b in pairs:
            same_bits = same_bits and raw_a.tobytes() == raw_b.tobytes()
            a, b = widened(raw_a), widened(raw_b)
            exact = raw_a.dtype == raw_b.dtype and raw_a.dtype in (np.int64, np.uint64)
            gaps = _integer_gaps(raw_a, raw_b) if exact else np.abs(b - a)
            if not math.isfinite(gaps.max()):
                finite_a, finite_b = np.isfinite(a), np.isfinite(b)
                nonfinite_a += len(a) - int(np.count_nonzero(finite_a))
                nonfinite_b += len(b) - int(np.count_nonzero(finite_b))
                finite = finite_a & finite_b
                alike = (a == b) | (np.isnan(a) & np.isnan(b))
                nonfinite_count += int(np.count_nonzero(~finite & ~alike))
                a, gaps = a[finite], gaps[finite]
            count += len(gaps)
            changed_count += int(np.count_nonzero(gaps))
            max_abs = max(max_abs, float(gaps.max(initial=0)))
            total += float(gaps.sum())
            norm = math.hypot(norm, root_sum_square(gaps))
            norm_a = math.hypot(norm_a, root_sum_square(a.view(np.float64)))
    mean_abs = min(total / count, max_abs) if count else 0.0
    relative_norm = norm / norm_a if norm_a else math.inf if norm else 0.0
    changed_count += nonfinite_count
    counts = changed_count, nonfinite_count, nonfinite_a, nonfinite_b
    return Distance(max_abs, mean_abs, norm, relative_norm, *counts, same_bits)


def _integer_gaps(a: Values, b: Values) -> Values:
    """Subtract 64-bit integers before they are rounded, which would hide a small difference."""
    gaps: Values = (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(np.float64)
    return gaps
