"""Orbax's `args` as trees to save and targets to load into. Leaves are matched by their paths."""

import dataclasses
import json
from collections.abc import Container
from typing import Any, Final

import jax
import numpy as np
import orbax.checkpoint as ocp

from tensorloft import InvalidInput, Loft, Shard, TensorInfo, Trial, Version

_ITEMS_KEY: Final = "orbax_items"
_SAVES: Final = (ocp.args.StandardSave, ocp.args.PyTreeSave, ocp.args.JsonSave)
_RESTORES: Final = (ocp.args.StandardRestore, ocp.args.PyTreeRestore, ocp.args.JsonRestore)

_Path = tuple[str, ...]


def refuse_unsupported(given: Any, supported: Container[str]) -> None:
    """Raise `InvalidInput` if any other field of a dataclass differs from its default."""
    for field in dataclasses.fields(given):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.name not in supported and getattr(given, field.name) != default:
            raise InvalidInput(
                f"{type(given).__name__}.{field.name} is not supported by "
                "TensorloftCheckpointManager; leave it at its default"
            )


def as_json(value: Any, subject: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidInput(f"JSON cannot hold {subject} ({error}); use plain values") from None


def to_save(args: Any) -> tuple[Any, dict[str, Any]]:
    """Return the tree, for a `Composite` a dict of its items, and the version's metadata."""
    if not isinstance(args, ocp.args.Composite):
        return _item_to_save(args), {}
    tree = {name: _item_to_save(each) for name, each in args.items() if each is not None}
    return tree, {_ITEMS_KEY: list(tree)}


def _item_to_save(args: Any) -> Any:
    _check_args(args, _SAVES, {"item"})
    return as_json(args.item, "the item") if isinstance(args, ocp.args.JsonSave) else args.item


def _check_args(args: Any, kinds: tuple[type, ...], supported: set[str]) -> None:
    if not isinstance(args, kinds):
        names = ", ".join(kind.__name__.removesuffix("Args") for kind in kinds)
        raise InvalidInput(
            f"args of type {type(args).__name__} are not supported; use ocp.args.{names}, or a "
            "Composite of them. A pytree may hold arrays and random keys"
        )
    refuse_unsupported(args, supported)


def describe(loft: Loft, version: Version) -> Any:
    def abstract(leaf: Any) -> Any:
        is_array = isinstance(leaf, TensorInfo)
        return jax.ShapeDtypeStruct(leaf.shape, np.dtype(leaf.dtype)) if is_array else leaf

    tree = _plain(jax.tree.map(abstract, loft.outline(version)))
    return ocp.args.Composite(**tree) if _ITEMS_KEY in version.metadata else tree


def restore(loft: Loft, version: Version, args: Any) -> Any:
    if args is None and _ITEMS_KEY in version.metadata:
        args = ocp.args.Composite(**dict.fromkeys(version.metadata[_ITEMS_KEY]))
    if not isinstance(args, ocp.args.Composite):
        return _restore_item(loft, version, (), args)
    restored = {name: _restore_item(loft, version, (name,), each) for name, each in args.items()}
    return ocp.args.Composite(**restored)


def restore_latest(trial: Trial, args: Any) -> Any:
    """Restore through `Trial.resume`, which also reads the spool, and needs a whole target."""

    def like(item: Any) -> Any:
        if item is not None:
            _check_args(item, _RESTORES, {"item"})
        return ... if item is None or item.item is None else item.item

    def restored(tree: Any, item: Any) -> Any:
        is_json = isinstance(item, ocp.args.JsonRestore)
        return _plain(tree) if like(item) is ... and not is_json else tree

    if not isinstance(args, ocp.args.Composite):
        return restored(trial.resume(like(args))[0], args)
    tree, _ = trial.resume({name: like(each) for name, each in args.items()})
    return ocp.args.Composite(**{name: restored(tree[name], each) for name, each in args.items()})


def _restore_item(loft: Loft, version: Version, place: _Path, args: Any) -> Any:
    args = args or ocp.args.PyTreeRestore()
    _check_args(args, _RESTORES, {"item", "restore_args", "partial_restore"})
    if isinstance(args, ocp.args.JsonRestore):
        return loft.load(version, place)
    outline = loft.outline(version, place)
    wishes, targets = _by_path(getattr(args, "restore_args", None)), _by_path(args.item)
    if args.item is not None:
        is_partial = getattr(args, "partial_restore", False)
        _check_paths(version, place, _by_path(outline), targets, is_partial)

    def example(keys: Any, stored: Any) -> Any:
        path = _path(keys)
        if args.item is not None and targets.get(path, ...) is ...:
            return _nothing_of(stored)
        return _example(stored, targets.get(path), wishes.get(path))

    loaded = loft.load(version, place, like=jax.tree.map_with_path(example, outline))
    if args.item is None:
        return _plain(loaded)
    values = _by_path(loaded)
    return jax.tree.map_with_path(
        lambda keys, target: ... if target is ... else values[_path(keys)], args.item
    )


def _check_paths(
    version: Version,
    place: _Path,
    stored: dict[_Path, Any],
    targets: dict[_Path, Any],
    is_partial: bool,
) -> None:
    if absent := targets.keys() - stored.keys():
        path = "/".join((*place, *min(absent)))
        raise InvalidInput(f"the target has {path}, which {version} lacks; correct the target")
    if not is_partial and (extra := stored.keys() - targets.keys()):
        raise InvalidInput(
            f"{version} has {'/'.join((*place, *min(extra)))}, which the target lacks; add it, or "
            "use PyTreeRestore with partial_restore=True"
        )


def _example(stored: Any, target: Any, wish: Any) -> Any:
    """Return the leaf of `like=` for a target's leaf and its `RestoreArgs`; either may be None."""
    if not isinstance(stored, TensorInfo):
        return ... if target is None else target
    sharding = getattr(wish, "sharding", None)
    if getattr(wish, "mesh", None) is not None:
        sharding = jax.sharding.NamedSharding(wish.mesh, wish.mesh_axes)
    dtype = getattr(wish, "dtype", None) or getattr(target, "dtype", None)
    shape = getattr(target, "shape", stored.shape)
    if sharding is not None:
        return sharding if dtype is None else jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    own = np.dtype(stored.dtype)
    is_too_wide = own != jax.dtypes.canonicalize_dtype(own)
    if is_too_wide or getattr(wish, "restore_type", None) is np.ndarray:
        return np.broadcast_to(np.zeros((), dtype or own), shape)
    if target is not None:
        return target
    # Only the library knows whether these are random keys.
    return ... if own == np.uint32 else jax.ShapeDtypeStruct(shape, dtype or own)


def _nothing_of(stored: Any) -> Any:
    if not isinstance(stored, TensorInfo) or not stored.shape:
        return ...
    corner = (0,) * len(stored.shape)
    return Shard(np.empty(corner, stored.dtype), corner, stored.shape)


def _path(keys: Any) -> _Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _by_path(tree: Any) -> dict[_Path, Any]:
    return {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def _plain(node: Any) -> Any:
    """Return the tree as Orbax restores it without a target: in lists, and dicts with text keys."""
    children, structure = jax.tree.flatten_with_path(node, lambda each: each is not node)
    if structure.node_data() is None:
        return node
    if type(node) in (list, tuple):
        return [_plain(child) for _, child in children]
    if not children and not isinstance(node, dict):
        return None
    return {_path(keys)[0]: _plain(child) for keys, child in children}
