"""DCP's flat items as a tree to save, and a stored tree as such items."""

import io
import math
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import reduce
from itertools import takewhile
from operator import getitem
from typing import Any, Final

import numpy as np
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType

from tensorloft import InvalidInput, Loft, PerRank, Shard, Shards, TensorInfo, Version

_Path = tuple[Any, ...]

_DICTS: Final = (dict, OrderedDict, defaultdict, Counter)
_PLAIN: Final = (type(None), bool, int, float, complex, str, bytes)
_BATCH_BYTES: Final = 128 * 2**20

NO_TENSORS: Final = "dcp_no_tensors"
"""In a version's metadata: its arrays were all NumPy's, which are plain values to DCP."""


def tree_to_save(plan: Any, planner: Any) -> dict[str, Any]:
    paths = plan.planner_data if isinstance(plan.planner_data, dict) else {}
    shards, leaves = defaultdict(list), {}
    for item in plan.items:
        key = item.index.fqn
        if tensor := item.tensor_data:
            shards[key].append(_shard(planner.resolve_data(item), tensor))
        else:
            leaves[key] = _checked(key, planner.lookup_object(item.index))
    leaves |= {key: Shards(parts) for key, parts in shards.items()}
    tree: dict[str, Any] = {}
    # Lists join only if every rank has all their items, so stand in for those that others write.
    for key, path in sorted(paths.items(), key=lambda each: _last_index(each[1])):
        if key not in leaves and (depth := _last_index(path)):
            is_item = depth == len(path) - 1
            stand_in = _without_values(planner.state_dict[key]) if is_item else {}
            set_element(tree, path[: depth + 1], stand_in)
    for key in [*paths, *leaves]:
        if key in leaves:
            set_element(tree, paths.get(key, (key,)), leaves.pop(key))
    return tree


def _shard(chunk: Any, described: Any) -> Shard:
    start, shape = described.chunk.offsets, described.size
    if chunk.dtype == torch.float4_e2m1fn_x2:  # DCP counts pairs, and a tree counts values.
        start, shape = ((*each[:-1], 2 * each[-1]) for each in (start, shape))
    return Shard(chunk, start, shape)


def _checked(key: str, value: Any) -> Any:
    """Refuse what a tree can hold, but DCP would not give back."""
    for leaf in _leaves(value):
        if isinstance(leaf, PerRank):
            raise InvalidInput(
                f"at {key}: DCP saves each key from one rank, so it cannot hold a PerRank; put the "
                'rank in the key, as in {f"rng-{rank}": value}'
            )
        if isinstance(leaf, Enum) and leaf != leaf.value:
            raise InvalidInput(
                f"at {key}: {leaf!r} would be loaded as its value, not as an enum member; save its "
                "`.value`"
            )
    return value


def _last_index(path: _Path) -> int:
    """Return how deep the path's innermost list is, or 0 if it has none."""
    return max((depth for depth, part in enumerate(path) if isinstance(part, int)), default=0)


def _without_values(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    corner = (0,) * value.ndim
    return Shard(torch.empty(corner, dtype=value.dtype), corner, value.shape)


class StoredItems:
    """One version under the flat keys that DCP would give it, with each tensor as one chunk."""

    def __init__(self, loft: Loft, version: Version) -> None:
        self.version = version
        outline = loft.outline(version)
        if not isinstance(outline, Mapping):
            raise InvalidInput(
                f"{version} is not a dict, so it cannot be loaded as a state dict; use `loft.load`"
            )
        # Beside PyTorch's tensors, a NumPy array is a plain value to DCP.
        self._is_numpy_plain = NO_TENSORS in version.metadata or any(
            getattr(each, "from_torch", False) for each in _leaves(outline)
        )
        self._outline = outline
        self._items: dict[str, tuple[_Path, Any]] = {}
        self.metadata = dcp.Metadata({}, planner_data={})
        self._add(outline, (), ())

    def _add(self, value: Any, path: _Path, flat_path: _Path) -> None:
        if type(value) in _DICTS:
            for key, child in value.items():
                self._add(child, (*path, key), (*flat_path, str(key)))
        elif type(value) is list and self._is_flattened(value):
            for index, child in enumerate(value):
                self._add(child, (*path, index), (*flat_path, index))
        elif (key := ".".join(map(str, flat_path))) in self._items:
            raise InvalidInput(
                f"{self.version} has two paths that DCP flattens to the same key {key!r}; use "
                "`load`"
            )
        else:
            self._items[key] = path, value
            self.metadata.planner_data[key] = flat_path
            self.metadata.state_dict_metadata[key] = self._describe(value)

    def _is_tensor(self, value: Any) -> bool:
        if not isinstance(value, TensorInfo) or value.is_scalar:
            return False
        return value.from_torch or not self._is_numpy_plain

    def _is_flattened(self, value: Any) -> bool:
        if type(value) is list:
            return any(map(self._is_flattened, value))
        return type(value) in _DICTS or self._is_tensor(value)

    def _describe(self, value: Any) -> Any:
        dtype = getattr(torch, value.dtype, None) if self._is_tensor(value) else None
        if dtype is None:
            return dcp.BytesStorageMetadata()
        size = torch.Size(value.shape)
        whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        return dcp.TensorStorageMetadata(TensorProperties(dtype), size, [whole])

    def read(self, loft: Loft, items: list[Any], planner: Any) -> None:
        for batch in self._batches([each for each in items if each.type == LoadItemType.TENSOR]):
            self._read_boxes(loft, batch, planner)
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                path, stored = self._items[item.storage_index.fqn]
                _deliver(planner, item, self._value(loft, path, stored, _current(planner, item)))

    def _batches(self, items: list[Any]) -> Iterator[dict[_Path, Any]]:
        """Group the boxes for one `load` each, which takes one box of a tensor."""
        turns: dict[int, list[Any]] = defaultdict(list)
        seen: Counter[str] = Counter()
        for item in items:
            turns[seen[item.storage_index.fqn]].append(item)
            seen[item.storage_index.fqn] += 1
        for turn in turns.values():
            batch: dict[_Path, Any] = {}
            room = _BATCH_BYTES
            for item in turn:
                path, stored = self._items[item.storage_index.fqn]
                size_bytes = math.prod(item.lengths) * getattr(torch, stored.dtype).itemsize
                if batch and size_bytes > room:
                    yield batch
                    batch, room = {}, _BATCH_BYTES
                batch[path] = item
                room -= size_bytes
            yield batch

    def _read_boxes(self, loft: Loft, batch: dict[_Path, Any], planner: Any) -> None:
        def example(stored: Any, path: _Path) -> Any:
            if type(stored) in _DICTS:
                return {key: example(each, (*path, key)) for key, each in stored.items()}
            if type(stored) in (list, tuple):
                return [example(each, (*path, index)) for index, each in enumerate(stored)]
            dtype = getattr(torch, stored.dtype, None) if isinstance(stored, TensorInfo) else None
            if dtype is None or not (stored.shape or path in batch):
                return ...
            start = lengths = (0,) * len(stored.shape)
            if path in batch:
                start, lengths = batch[path].storage_offsets, batch[path].lengths
            return Shard(torch.empty(lengths, dtype=dtype, device="meta"), start, stored.shape)

        top = tuple(keys[0] for keys in takewhile(_are_equal, zip(*batch, strict=False)))
        loaded = loft.load(self.version, top, example(reduce(getitem, top, self._outline), top))
        for path, item in batch.items():
            target = planner.resolve_tensor(item).detach()
            target.copy_(reduce(getitem, path[len(top) :], loaded).array)
            planner.commit_tensor(item, target)

    def _value(self, loft: Loft, path: _Path, stored: Any, current: Any) -> Any:
        if isinstance(current, torch.Tensor) and isinstance(stored, TensorInfo):
            loaded, target = loft.load(self.version, path, like=current), current.detach()
            if target.dtype == torch.float4_e2m1fn_x2:  # PyTorch 2.9 cannot copy these.
                target.view(torch.uint8).copy_(loaded.view(torch.uint8))
                return target
            return target.copy_(loaded)
        tensors = [each for each in _leaves(stored) if isinstance(each, TensorInfo)]
        if all(type(each) in _PLAIN for each in _leaves(stored)):
            return stored
        if tensors and all(each.from_torch for each in tensors):
            return loft.load(self.version, path, framework="torch")
        return loft.load(self.version, path, like=_example(stored))


def _are_equal(keys: _Path) -> bool:
    return len(set(keys)) == 1


def _example(stored: Any) -> Any:
    """Return a `like=` that gives each array back to the library that it came from."""
    if type(stored) in (list, tuple):
        return type(stored)(map(_example, stored))
    if not isinstance(stored, TensorInfo) or stored.is_scalar:
        return ...
    if stored.from_torch:
        return torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")
    return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)


def _current(planner: Any, item: Any) -> Any:
    return getattr(planner, "state_dict", {}).get(item.dest_index.fqn)


def _deliver(planner: Any, item: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor) and isinstance(_current(planner, item), torch.Tensor):
        return  # It was a NumPy array, and has been filled in place.
    # A planner takes only a pickle. This one is made here, of data, and was never stored.
    pickled = io.BytesIO()
    try:
        torch.save(value, pickled)
    except pickle.PicklingError:  # It has a stand-in for a class, which no module holds.
        key = item.dest_index.fqn
        set_element(planner.original_state_dict, planner.mappings.get(key, (key,)), value)
    else:
        pickled.seek(0)
        planner.load_bytes(item, pickled)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(child)
    else:
        yield value
