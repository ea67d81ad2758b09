"""A module, state dict or tree that is to be filled, and how its leaves pair with stored ones."""

import sys
from collections.abc import Iterator, MutableMapping, MutableSequence
from typing import Any, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import TREE_DEPTH
from tensorloft._values.inplace.arrays import TargetArray, target_array
from tensorloft._values.structure.containers import split
from tensorloft._values.structure.literals import decode_literal
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Key, Path, format_path, with_path
from tensorloft._values.structure.prefixes import pair_unwrapped, prefix_advice
from tensorloft._values.structure.typed_values import as_typed, restore
from tensorloft.proto.v1.manifest_pb2 import Leaf, Tensor


class TargetValue(NamedTuple):
    """A leaf that is no array, such as a step, and the dict or list in which it can be replaced."""

    value: object
    parent: Any
    key: Key


class _ExtraStates(NamedTuple):
    """Stands for a module as the parent of what `get_extra_state` has put in its state dict."""

    module: Any

    def __setitem__(self, key: str, value: object) -> None:
        self.module.get_submodule(key.rpartition(".")[0]).set_extra_state(value)


Leaves = dict[Path, TargetArray | TargetValue]


class Pairing(NamedTuple):
    """What a stored tree has for a target."""

    arrays: dict[int, TargetArray]
    """By the stored leaf's number. Of tied arrays, only one."""
    values: list[TargetValue]
    """Those that differ, each with its new value."""


def flatten_target(target: object) -> Leaves:
    """Return a target's leaves by path, or raise `InvalidInput` for one that cannot be written."""
    leaves: Leaves = {}
    pending: list[tuple[Path, Any, Any]] = [((), target, None)]
    while pending:
        path, value, parent = pending.pop()
        try:
            TREE_DEPTH.check(len(path), "the target")
            if array := target_array(value):
                leaves[path] = array
            elif (children := _children(value)) is not None:
                pending += [((*path, key), child, value) for key, child in reversed(children)]
            elif not path:
                raise InvalidInput(
                    f"a {type(value).__name__} cannot be filled; pass a PyTorch module, a state "
                    "dict or a tree of arrays"
                )
            elif _is_module(parent) and str(path[-1]).rpartition(".")[2] == "_extra_state":
                leaves[path] = TargetValue(value, _ExtraStates(parent), path[-1])
            else:
                is_mutable = isinstance(parent, MutableMapping | MutableSequence)
                leaves[path] = TargetValue(value, parent if is_mutable else None, path[-1])
        except InvalidInput as error:
            raise with_path(error, path[: TREE_DEPTH.maximum]) from None
    return leaves


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _children(value: Any) -> list[tuple[Key, Any]] | None:
    if _is_module(value):
        return list(_module_state(value))
    container = split(value)
    if container is None or value is None:
        return None if container is None else []
    return list(zip(container.keys, container.children, strict=True))


def _module_state(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield a module's state dict, unless writing to that would not change the module."""
    own = [*module.parameters(), *module.buffers()]
    own_ids, is_tensor = set(map(id, own)), sys.modules["torch"].is_tensor
    for name, value in module.state_dict(keep_vars=True).items():
        is_copy = is_tensor(value) and id(value) not in own_ids
        if is_copy and not any(_shares_memory(value, each) for each in own):
            raise InvalidInput(
                f"the module's state dict has a copy at {name!r}, so writing there would not "
                "change it; use module.load_state_dict(loft.load(..., framework='torch'))"
            )
        yield name, value


def _shares_memory(one: Any, other: Any) -> bool:
    arrays = target_array(one), target_array(other)
    storages = {each.array.untyped_storage().data_ptr() for each in arrays if each}
    return len(storages) == 1


def pair_leaves(leaves: Leaves, outline: Outline) -> Pairing:
    """Pair each stored leaf with the target's, or raise `InvalidInput` that names a key.

    A `...` in the target leaves that subtree out. An array needs no stored tensor of its own if
    it is tied to one that has. Keys match whether or not either model was compiled or wrapped.
    """
    if own_only := leaves.keys() - set(outline.paths):
        renamed = pair_unwrapped(own_only, set(outline.paths) - leaves.keys())
        leaves = {renamed.get(path, path): leaf for path, leaf in leaves.items()}
    pairing, unpaired = Pairing({}, []), dict(leaves)
    skipped = {path for path, leaf in leaves.items() if _is_ellipsis(leaf)}
    first_users: dict[object, int] = {}
    for number, path in enumerate(outline.paths):
        if skipped and any(path[:depth] in skipped for depth in range(len(path) + 1)):
            continue
        own, stored = unpaired.pop(path, None), outline.leaf(number)
        try:
            if own is None:
                paths = set(outline.paths)
                advice = prefix_advice(paths - leaves.keys(), leaves.keys() - paths, "the target")
                advice = advice or (
                    "give both the same keys, choose a part with `path=`, or put `...` there to "
                    "leave it out"
                )
                raise InvalidInput(f"the version has this key and the target lacks it; {advice}")
            if isinstance(own, TargetValue):
                pairing.values.extend(_new_value(own, stored))
            elif not stored.HasField("tensor"):
                raise InvalidInput("the version has no tensor where the target has an array")
            elif (first := first_users.setdefault(own.identity, number)) == number:
                pairing.arrays[number] = own
            elif _differ(outline.leaf(first).tensor, stored.tensor):
                raise InvalidInput(
                    f"the target ties this tensor to {format_path(outline.paths[first])}, but the "
                    "version has different values for the two; untie them"
                )
        except InvalidInput as error:
            raise with_path(error, path) from None
    for path, own in unpaired.items():
        is_tied = isinstance(own, TargetArray) and own.identity in first_users
        if not is_tied and path not in skipped:
            raise InvalidInput(
                f"at {format_path(path)}: the target has this key and the version lacks it; give "
                "both the same keys, or choose a part with `path=`"
            )
    return pairing


def _is_ellipsis(leaf: TargetArray | TargetValue) -> bool:
    return isinstance(leaf, TargetValue) and leaf.value is ...


def _new_value(own: TargetValue, stored: Leaf) -> list[TargetValue]:
    if not stored.HasField("literal"):
        raise InvalidInput(
            f"the version has a {stored.WhichOneof('value')} where the target has a "
            f"{type(own.value).__name__}, which cannot be written in place; put an array there, "
            "or `...` to leave it out"
        )
    value = restore(decode_literal(stored.literal))
    new, old = (repr(as_typed(each) or each) for each in (value, own.value))
    if type(value) is type(own.value) and new == old:
        return []
    if own.parent is None:
        raise InvalidInput(
            f"the target's {type(own.value).__name__} differs from the stored value, and cannot be "
            "replaced because it is not in a dict or list; put `...` there to leave it out"
        )
    return [own._replace(value=value)]


def _differ(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are known to differ. Those that were cut differently may be equal."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return True
    first, second = (
        {(*piece.start, *piece.shape): piece.digest for piece in each.pieces}
        for each in (one, other)
    )
    return any(second.get(box, digest) != digest for box, digest in first.items())
