"""Matching a stored tree with the caller's `like=`, container by container."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._values.manifests.leaves import template_framework
from tensorloft._values.structure.containers import Container, split
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Key, format_keys, format_path, with_path
from tensorloft._values.structure.treedefs import LEAF, NONE


@dataclass(frozen=True)
class Template:
    """What `like` gives for each stored node, by number. Those left open by `...` are absent."""

    builders: dict[int, Callable[[list[Any]], Any]] = field(default_factory=dict)
    """Each takes the children in their stored order."""
    leaves: dict[int, Any] = field(default_factory=dict)
    frameworks: set[str | None] = field(default_factory=set)
    """Those whose arrays or states it holds."""


def match_template(outline: Outline, like: object) -> Template:
    """Containers match when their keys do, whatever their classes and their order."""
    template = Template()
    pending = [(outline.root, like)]
    while pending:
        node, value = pending.pop()
        if value is ...:
            continue
        try:
            container = split(value)
        except InvalidInput as error:
            raise with_path(error, outline.path_of(node)) from None
        stored = outline.types[node]
        if container is None and stored == LEAF:
            template.leaves[node] = value
            template.frameworks.add(template_framework(value))
            continue
        if container is None or stored == LEAF or (stored == NONE) != (value is None):
            held = {LEAF: "a leaf", NONE: "None"}.get(stored, "a container")
            given = "None" if value is None else f"a value of type {type(value).__name__}"
            raise _mismatch(outline, node, f"the tree has {held} where `like` has {given}")
        positions = _positions(outline, node, container)
        template.builders[node] = partial(_rebuild, outline, node, container, positions)
        children = outline.children(node)
        examples = container.children
        if _is_new_optimizer(container):
            examples = (examples[0], ...)
            template.frameworks.add("torch")
        pairs = [(children[i], child) for i, child in zip(positions, examples, strict=True)]
        pending += reversed(pairs)
    return template


def _mismatch(outline: Outline, node: int, cause: str) -> InvalidInput:
    return InvalidInput(
        f"`like` does not match at {format_path(outline.path_of(node))}: {cause}; correct it, or "
        "put `...` there to take what is stored"
    )


def _positions(outline: Outline, node: int, container: Container) -> Sequence[int]:
    """Return where each of the container's children is among the stored ones."""
    stored: dict[Key, int] = {key: position for position, key in enumerate(outline.keys(node))}
    absent = [key for key in container.keys if key not in stored]
    if not absent and len(stored) == len(container.keys):
        return [stored[key] for key in container.keys]
    given = set(container.keys)
    extra = [key for key in stored if key not in given]
    causes = [
        f"only {side} has {format_keys(keys)}"
        for side, keys in (("the tree", extra), ("`like`", absent))
        if keys
    ]
    first = format_path((*outline.path_of(node), (extra or absent)[0]))
    raise InvalidInput(
        f"`like` does not match at {first}: in {format_path(outline.path_of(node))}, "
        f"{' and '.join(causes)}; give both the same keys, or load a part with `path=`"
    )


def _rebuild(
    outline: Outline, node: int, container: Container, positions: Sequence[int], children: list[Any]
) -> Any:
    try:
        return container.rebuild([children[i] for i in positions])
    except (TypeError, ValueError) as error:
        raise _mismatch(outline, node, f"its class refuses the stored items ({error})") from error


def _is_new_optimizer(container: Container) -> bool:
    """A PyTorch optimizer has no state until its first step, so it cannot show its shape."""
    if len(container.keys) != 2 or list(container.keys) != ["param_groups", "state"]:
        return False
    return isinstance(container.children[1], dict) and not container.children[1]
