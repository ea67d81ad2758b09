"""Python's containers, one level at a time: how each comes apart and goes together again."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, cast

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.structure import annotations as kinds
from tensorloft._values.structure.annotations import Annotation, is_field_name
from tensorloft._values.structure.literals import encode_literal
from tensorloft._values.structure.paths import Key, as_key
from tensorloft._values.structure.standins import DEFAULT_FACTORIES, STATIC
from tensorloft._values.structure.torch_objects import TorchParts, torch_parts
from tensorloft._values.structure.treedefs import DICT, LIST, NONE, TUPLE, NodeType
from tensorloft._values.structure.typed_values import TypedValue
from tensorloft._values.tensors.shards import Shard, Shards

_COMMON_LEAVES: Final = frozenset(
    {np.ndarray, bool, int, float, str, bytes, Shard, Shards, TypedValue}
)


class Container(NamedTuple):
    """One level of a tree: its keys and children, and how to build another like it."""

    node_type: NodeType
    keys: Sequence[Key]
    children: Sequence[Any]
    """In JAX's order."""
    rebuild: Callable[[list[Any]], Any]
    """Makes a container of the same class around other children."""
    annotation: Annotation | None = None
    is_per_rank: bool = False


class CustomContainer:
    """The base of Tensorloft's own classes that say how they are stored."""

    def _as_container(self) -> Container:
        raise NotImplementedError


def split(value: Any) -> Container | None:
    """Return None for a leaf, or for an object that is no known container."""
    kind = type(value)
    if kind in _COMMON_LEAVES:
        return None
    if kind is dict or kind is OrderedDict or kind is defaultdict:
        return _split_mapping(value)
    if kind is list or kind is tuple:
        return Container(LIST if kind is list else TUPLE, range(len(value)), value, kind)
    if value is None:
        return Container(NONE, (), (), lambda _: None)
    if kind is Container:  # Joining ranks describes its containers itself.
        return cast(Container, value)
    if isinstance(value, CustomContainer):
        return value._as_container()
    if (parts := value if kind is TorchParts else torch_parts(value)) is not None:
        keys = tuple(map(as_key, parts))
        annotation = Annotation(kinds.TORCH_OBJECT, parts.type_name, keys, (), parts.attributes)
        return Container(TUPLE, keys, list(parts.values()), kind, annotation)
    if hasattr(kind, "__dlpack__") or isinstance(value, Enum):
        return None
    if isinstance(value, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return _record_container(kinds.NAMED_TUPLE, value, kind._fields, value, kind._make)
    return _split_jax_node(value) or _split_other_class(value)


def _split_other_class(value: Any) -> Container | None:
    if isinstance(value, Mapping):
        return _split_mapping(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names = [field.name for field in fields if not field.metadata.get(STATIC)]
        static = [field.name for field in fields if field.metadata.get(STATIC)]
        children = [getattr(value, name) for name in names]
        return _record_container(
            kinds.RECORD, value, names, children, _field_setter(value, names), static
        )
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        names, children = list(vars(value)), list(vars(value).values())
        annotation = Annotation(kinds.NAMESPACE, keys=tuple(map(as_key, names)))
        return Container(TUPLE, names, children, _field_setter(value, names), annotation)
    if isinstance(value, deque):
        bound = value.maxlen
        annotation = Annotation(kinds.DEQUE, attributes={} if bound is None else {"maxlen": bound})
        return Container(
            TUPLE, range(len(value)), list(value), lambda new: type(value)(new, bound), annotation
        )
    if isinstance(value, list | tuple):
        return Container(
            LIST if isinstance(value, list) else TUPLE, range(len(value)), value, type(value)
        )
    return None


def _split_mapping(value: Mapping[Any, Any]) -> Container:
    kind, attributes = (kinds.DICT, {}) if type(value) is dict else _mapping_kind(value)
    return mapping_container(value, kind, attributes)


def mapping_container(
    value: Mapping[Any, Any], kind: kinds.Kind, attributes: Mapping[str, Any]
) -> Container:
    """Describe the items of `value` as a mapping of the given kind."""
    given, children = tuple(value), list(value.values())
    is_small = len(given) <= _SMALL_DICT_KEYS and set(map(type, given)) == {str}
    keys, positions, order = (_sort_keys_cached if is_small else _sort_keys)(given, kind)
    if order:
        children = [children[i] for i in positions]

    def rebuild(new: list[Any]) -> Any:
        items = dict(zip(given, [new[i] for i in order] if order else new, strict=True))
        return items if type(value) is dict else _copy_with_items(value, items)

    return _dict_container(kind, keys, children, rebuild, order, attributes)


def _sort_keys(
    given: tuple[Any, ...], kind: kinds.Kind
) -> tuple[Sequence[Key], Sequence[int], Sequence[int]]:
    """Return the keys in stored order and, if that is another, the permutation and its inverse."""
    keys = tuple(map(as_key, given))
    if len(set(keys)) != len(keys):
        repeated = Counter(keys).most_common(1)[0][0]
        raise InvalidInput(f"two keys would both be stored as {repeated!r}; change one of them")
    if kind == kinds.ORDERED_DICT or _is_sorted(positions := _sorted_positions(keys)):
        return keys, (), ()
    order = sorted(range(len(keys)), key=positions.__getitem__)
    return tuple([keys[i] for i in positions]), positions, order


# A model has thousands of dicts with the same few names.
_SMALL_DICT_KEYS: Final = 32
_sort_keys_cached: Final = functools.lru_cache(256)(_sort_keys)


def _dict_container(
    kind: kinds.Kind,
    keys: Sequence[Key],
    children: Sequence[Any],
    rebuild: Callable[[list[Any]], Any],
    order: Sequence[int],
    attributes: Mapping[str, Any],
) -> Container:
    if kind == kinds.ORDERED_DICT or set(map(type, keys)) - {str}:
        annotation = Annotation(kind, "", tuple(keys), order, attributes)
        return Container(TUPLE, keys, children, rebuild, annotation)
    if kind == kinds.DICT and not order:
        return Container(DICT, keys, children, rebuild)
    return Container(DICT, keys, children, rebuild, Annotation(kind, "", (), order, attributes))


def _dict_container_in_order(
    keys: Sequence[Key], children: Sequence[Any], rebuild: Callable[[list[Any]], Any]
) -> Container:
    """Describe as a dict a container whose order of children is its own."""
    kind = kinds.DICT if _is_sorted(_sorted_positions(keys)) else kinds.ORDERED_DICT
    return _dict_container(kind, keys, children, rebuild, (), {})


def _is_sorted(positions: list[int]) -> bool:
    return positions == list(range(len(positions)))


def _mapping_kind(value: Mapping[Any, Any]) -> tuple[kinds.Kind, dict[str, Any]]:
    if isinstance(value, OrderedDict):
        return kinds.ORDERED_DICT, _plain_attributes(value, ["_metadata"])
    if isinstance(value, defaultdict):
        names = [name for name, made in DEFAULT_FACTORIES.items() if made is value.default_factory]
        return kinds.DEFAULT_DICT, {"default_factory": names[0]} if names else {}
    return kinds.COUNTER if isinstance(value, Counter) else kinds.DICT, {}


def _sorted_positions(keys: Sequence[Any]) -> list[int]:
    try:
        return sorted(range(len(keys)), key=keys.__getitem__)
    except TypeError:  # JAX has no order for mixed keys. Any will do that every process agrees on.
        return sorted(range(len(keys)), key=lambda i: (type(keys[i]).__name__, repr(keys[i])))


def _copy_with_items(template: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(template, dict):
        result = copy.copy(template)  # A subclass's constructor may take anything.
        for key, item in items.items():
            result[key] = item
        return result
    return type(template)(items)  # type: ignore[call-arg]


def _field_setter(template: object, names: Sequence[str]) -> Callable[[list[Any]], Any]:
    def rebuild(children: list[Any]) -> Any:
        # Not through `__init__`: a `__post_init__` would change restored values a second time.
        result = copy.copy(template)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(result, name, child)
        return result

    return rebuild


def _record_container(
    kind: kinds.Kind,
    value: object,
    names: Sequence[Any],
    children: Sequence[Any],
    rebuild: Callable[[list[Any]], Any],
    static_fields: Sequence[str] = (),
) -> Container:
    """Describe a container of fields, or of keys if those could not be a class's fields."""
    keys = tuple(map(as_key, names))
    if not all(map(is_field_name, keys)):
        return _dict_container_in_order(keys, children, rebuild)
    attributes = _plain_attributes(value, static_fields)
    return Container(
        TUPLE, keys, children, rebuild, Annotation(kind, _type_name(value), keys, (), attributes)
    )


def _type_name(value: object) -> str:
    name = type(value).__name__
    return name if is_field_name(name) and len(name) <= 100 else "Unnamed"


def _plain_attributes(value: object, names: Sequence[str]) -> dict[str, Any]:
    """Return those of the named attributes that can be stored. Functions, for one, cannot."""
    attributes = {}
    for name in filter(is_field_name, names):
        with contextlib.suppress(AttributeError, InvalidInput):
            encode_literal(getattr(value, name))
            attributes[name] = getattr(value, name)
    return attributes


def _split_jax_node(value: Any) -> Container | None:
    """Take apart an instance of a class that is registered with JAX, as JAX does."""
    jax = sys.modules.get("jax")
    if jax is None or jax.tree_util.all_leaves([value]):
        return None
    below_root = iter([False])
    pairs, treedef = jax.tree_util.tree_flatten_with_path(
        value, is_leaf=lambda _: next(below_root, True)
    )
    entries, children = [path[0] for path, _ in pairs], [child for _, child in pairs]
    keys = _jax_keys(jax.tree_util, entries)
    if entries:
        is_dict = all(isinstance(entry, jax.tree_util.DictKey) for entry in entries)
        by_position = not is_dict and keys == list(range(len(entries)))
    else:
        is_dict = isinstance(value, Mapping)
        by_position = not is_dict and not dataclasses.is_dataclass(value)
    if keys is None or by_position:
        return Container(TUPLE, range(len(children)), children, treedef.unflatten)
    if is_dict:
        return _dict_container_in_order(keys, children, treedef.unflatten)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    static = [field.name for field in fields if field.name not in keys]
    return _record_container(kinds.RECORD, value, keys, children, treedef.unflatten, static)


def _jax_keys(tree_util: Any, entries: Sequence[Any]) -> list[Key] | None:
    """Return the keys in JAX's path entries, or None if they cannot tell the children apart."""
    fields = {
        tree_util.DictKey: "key",
        tree_util.FlattenedIndexKey: "key",
        tree_util.GetAttrKey: "name",
        tree_util.SequenceKey: "idx",
    }
    try:
        keys = [
            as_key(getattr(entry, fields[type(entry)]) if type(entry) in fields else entry)
            for entry in entries
        ]
    except InvalidInput:
        return None
    return keys if len(set(keys)) == len(keys) else None
