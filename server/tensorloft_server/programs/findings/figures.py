"""What is kept of a checkpoint's floating-point tensors, as arrays with an item for each."""

import enum
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Final, NamedTuple, Self

import numpy as np

from tensorloft._values.structure.paths import Path, decode_path, dotted, encode_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.model_parts import Part, parts_of


class Flaw(enum.IntEnum):
    """The worst value that a tensor has. Stored by number."""

    NONE = 0
    INFINITY = 1
    NAN = 2


FIGURES: Final = np.dtype([("hash", "<u8"), ("norm", "<f8"), ("flaw", "u1")])
"""The hash is of the dtype and the bytes, however they were sharded."""
UPDATES: Final = np.dtype([("norm", "<f4"), ("relative", "<f4"), ("flaw", "u1")])
"""The norm of the change since the parent, and that over the parent's norm. Both are 0 if no bit
has changed, and NaN if they are not known."""
SKETCH_DTYPE: Final = np.dtype("<f4")
"""A stored sketch is divided by its tensor's norm, so that it fits."""

_LEAST_CHANGE: Final = 1e-9
"""Of the norm. It stands for a change that a sketch is too coarse to show."""


class Entry(NamedTuple):
    """One tensor of a `TensorList`."""

    path: Path
    dtype: str
    shape: tuple[int, ...]


class TensorList:
    """A checkpoint's floating-point tensors, in the model's order. Most checkpoints share one."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries

    def __len__(self) -> int:
        return len(self.entries)

    def encode(self) -> bytes:
        message = pb.GetStatsResponse()
        for path, dtype, shape in self.entries:
            message.tensors.add(path=encode_path(path), dtype=dtype, shape=shape)
        return message.SerializeToString(deterministic=True)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        tensors = pb.GetStatsResponse.FromString(data).tensors
        return cls([Entry(decode_path(e.path), e.dtype, tuple(e.shape)) for e in tensors])

    @classmethod
    def union(cls, newest_first: Sequence["TensorList"]) -> "TensorList":
        """Return every tensor that any of the lists has. A new shape makes another tensor."""
        if len(lists := list(dict.fromkeys(newest_first))) == 1:
            return lists[0]
        found: dict[tuple[Path, tuple[int, ...]], Entry] = {}
        for entry in (entry for each in lists for entry in each.entries):
            found.setdefault((entry.path, entry.shape), entry)
        return cls(list(found.values()))

    def shared_with(self, other: "TensorList") -> tuple[Values, Values]:
        """Return the positions, here and there, of the tensors that both lists have."""
        if other is self:
            return np.arange(len(self)), np.arange(len(self))
        pairs = [(at, other._at[key]) for key, at in self._at.items() if key in other._at]
        here, there = np.array(pairs, np.intp).reshape(-1, 2).T
        return here, there

    @cached_property
    def names(self) -> list[str]:
        return [dotted(each.path) for each in self.entries]

    @cached_property
    def parts(self) -> Values:
        paths, shapes = [e.path for e in self.entries], [e.shape for e in self.entries]
        return np.array(parts_of(paths, shapes), np.int8)

    @cached_property
    def sizes(self) -> Values:
        return np.array([math.prod(each.shape) for each in self.entries], np.float64)

    @cached_property
    def is_weight(self) -> Values:
        found: Values = (self.parts == Part.WEIGHT) & (self.sizes > 0)
        return found

    @cached_property
    def is_matrix(self) -> Values:
        return np.array([sum(n > 1 for n in each.shape) > 1 for each in self.entries], bool)

    @cached_property
    def is_coarse(self) -> Values:
        """Whether each has 16 bits or fewer, so that a small update may be rounded away."""
        return np.array([dtype_named(each.dtype).bits <= 16 for each in self.entries], bool)

    @cached_property
    def kinds(self) -> Values:
        """A number that each tensor shares with the same tensor of the other layers."""
        return _numbered([re.sub("[0-9]+", "*", name) for name in self.names], self.is_matrix)

    @cached_property
    def broad_kinds(self) -> Values:
        """A number that is shared by tensors whose names end alike, such as all the biases."""
        return _numbered([name.rpartition(".")[2] for name in self.names], self.is_matrix)

    def named(self, pattern: re.Pattern[str]) -> Values:
        """Say of each tensor whether its name, in lower case, contains the pattern."""
        return np.array([bool(pattern.search(name.lower())) for name in self.names], bool)

    @cached_property
    def _at(self) -> dict[tuple[Path, tuple[int, ...]], int]:
        return {(each.path, each.shape): at for at, each in enumerate(self.entries)}


class Figures(NamedTuple):
    """The figures of one checkpoint."""

    tensors: TensorList
    values: Values
    """Of `FIGURES`."""
    sketches: Values | None
    """A row for each tensor. None once they have been dropped to save space."""


def updates_between(parent: Figures | None, child: Figures) -> Values:
    """Return the `UPDATES` of the child's tensors."""
    found = np.zeros(len(child.tensors), UPDATES)
    found["norm"] = found["relative"] = np.nan
    found["flaw"] = child.values["flaw"]
    if parent is None:
        return found
    own, theirs = child.tensors.shared_with(parent.tensors)
    after, before = child.values[own], parent.values[theirs]
    norms, limits = np.full(len(own), np.nan), np.finfo(np.float32)
    with np.errstate(all="ignore"):
        if child.sketches is not None and parent.sketches is not None:
            gaps = child.sketches[own] * after["norm"][:, None]
            gaps -= parent.sketches[theirs] * before["norm"][:, None]
            norms = np.maximum(np.linalg.norm(gaps, axis=1), _LEAST_CHANGE * before["norm"])
        norms[(after["flaw"] | before["flaw"]) != Flaw.NONE] = np.nan
        is_same = after["hash"] == before["hash"]
        found["norm"][own] = np.where(is_same, 0, norms.clip(limits.tiny, limits.max))
        relative = np.maximum(norms, limits.tiny) / before["norm"]
        found["relative"][own] = np.where(is_same, 0, np.maximum(relative, _LEAST_CHANGE))
    return found


def _numbered(names: Sequence[str], is_matrix: Values) -> Values:
    numbers: dict[tuple[str, bool], int] = {}
    keys = zip(names, is_matrix.tolist(), strict=True)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)
