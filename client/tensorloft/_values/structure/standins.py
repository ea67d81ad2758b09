"""Containers as a load without a template makes them. No class is imported or looked up by name."""

import dataclasses
import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Final

from tensorloft._values.structure import annotations as kinds
from tensorloft._values.structure.annotations import Annotation
from tensorloft._values.structure.paths import Key
from tensorloft._values.structure.torch_objects import TorchParts, torch_object

DEFAULT_FACTORIES: Final[Mapping[str, type]] = {
    factory.__name__: factory
    for factory in (bool, int, float, str, list, tuple, set, dict, Counter, deque, OrderedDict)
}
"""The factories that a defaultdict keeps. With any other it comes back with none."""

STATIC: Final = "tensorloft.static"
"""In a stand-in's field metadata: the field is no child, whether or not JAX knows the class."""

# Classes are reused, so that JAX sees one structure in two loads of the same tree.
_CACHED_CLASSES: Final = 4096


def stand_in(annotation: Annotation, keys: Sequence[Key], children: list[Any]) -> Any:
    kind, attributes = annotation.kind, annotation.attributes
    match kind:
        case kinds.NAMED_TUPLE:
            return _named_tuple(annotation.type_name, annotation.keys)._make(children)
        case kinds.RECORD:
            record = _record(
                annotation.type_name, annotation.keys, tuple(attributes), sys.modules.get("jax")
            )
            return record(*children, *attributes.values())
        case kinds.DEQUE:
            return deque(children, attributes.get("maxlen"))
    items: dict[Any, Any] = {keys[i]: children[i] for i in annotation.order or range(len(keys))}
    match kind:
        case kinds.ORDERED_DICT:
            ordered = OrderedDict(items)
            if "_metadata" in attributes:
                vars(ordered)["_metadata"] = attributes["_metadata"]
            return ordered
        case kinds.DEFAULT_DICT:
            return defaultdict(DEFAULT_FACTORIES.get(str(attributes.get("default_factory"))), items)
        case kinds.COUNTER:
            return Counter(items)
        case kinds.TORCH_OBJECT:
            return torch_object(TorchParts(annotation.type_name, items, **attributes))
        case kinds.NAMESPACE:
            return SimpleNamespace(**items)
    return items


@functools.lru_cache(_CACHED_CLASSES)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True, module="tensorloft")


@functools.lru_cache(_CACHED_CLASSES)
def _record(name: str, fields: tuple[str, ...], static: tuple[str, ...], jax: Any) -> type:
    record = dataclasses.make_dataclass(
        name,
        [
            (field, Any, dataclasses.field(metadata={STATIC: field in static}))
            for field in (*fields, *static)
        ],
        namespace={"__doc__": "Stands in for a class of this name. `like=` restores the real one."},
    )
    record.__module__ = "tensorloft"
    if jax is not None:
        jax.tree_util.register_dataclass(record, data_fields=fields, meta_fields=static)
    return record
