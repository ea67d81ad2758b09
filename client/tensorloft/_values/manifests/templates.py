"""Matching a stored tree with the caller's `like=`, container by container."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._values.manifests.leaves import template_framework
from tensorloft._values.structure.annotations import TORCH_OBJECT, Annotation
from tensorloft._values.structure.containers import Container, split
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Key, format_keys, format_path, with_path
from tensorloft._values.structure.prefixes import prefix_advice
from tensorloft._values.structure.torch_objects import SIZE
from tensorloft._values.structure.treedefs import LEAF, LIST, NONE
from tensorloft._values.tensors.dtensors import fully_sharded_shapes, is_distributed


@dataclass(frozen=True)
class Template:
    """What `like` gives for each stored node, by number. Those left open by `...` are absent."""

    builders: dict[int, Callable[[list[Any]], Any]] = field(default_factory=dict)
    """Each takes the children in their stored order."""
    leaves: dict[int, Any] = field(default_factory=dict)
    frameworks: set[str | None] = field(default_factory=set)
    """Those whose arrays or states it holds."""
    loose_leaves: set[int] = field(default_factory=set)
    """Those whose example need not fit, such as another rank's in a `PerRank`."""


def match_template(outline: Outline, like: object) -> Template:
    """Pair the nodes of a stored tree with those of `like`, or raise `InvalidInput`.

    Containers match when their keys do, whatever their classes and their order.
    """
    template = Template()
    pending = [(outline.root, like, False)]
    new_optimizer_states = []
    while pending:
        node, value, is_loose = pending.pop()
        if value is ...:
            continue
        try:
            container = split(value)
        except InvalidInput as error:
            raise with_path(error, outline.path_of(node)) from None
        if container is None and outline.types[node] == LEAF:
            template.leaves[node] = value
            template.frameworks.add(template_framework(value))
            if is_loose:
                template.loose_leaves.add(node)
            continue
        children = outline.children(node)
        if container is not None and container.is_per_rank and outline.types[node] == LIST:
            pending += [(child, container.children[0], True) for child in children]
            continue
        try:
            container = _checked_container(outline, node, value, container)
            if _is_torch_object(container):
                pending += _torch_parts(outline, node, container)
                continue
            positions = _positions(outline, node, container)
        except InvalidInput:
            if is_loose:
                continue
            raise
        template.builders[node] = partial(_rebuild, outline, node, container, positions)
        examples = container.children
        if _is_new_optimizer(container):
            examples = (examples[0], ...)
            template.frameworks.add("torch")
            new_optimizer_states.append(children[positions[1]])
        pairs = zip(positions, examples, strict=True)
        pending += reversed([(children[i], child, is_loose) for i, child in pairs])
    for node in new_optimizer_states:
        _check_not_sharded(outline, node, template)
    return template


def _checked_container(
    outline: Outline, node: int, value: object, container: Container | None
) -> Container:
    stored = outline.types[node]
    is_alike = stored != LEAF and (stored == NONE) == (value is None)
    if container is not None and is_alike and not container.is_per_rank:
        return container
    found = {LEAF: "a leaf", NONE: "None"}.get(stored, "a container")
    given = "None" if value is None else f"a value of type {type(value).__name__}"
    raise _mismatch(outline, node, f"the tree has {found} where `like` has {given}")


def _is_torch_object(container: Container) -> bool:
    annotation = container.annotation
    return bool(annotation and annotation.kind == TORCH_OBJECT and annotation.type_name != SIZE)


def _torch_parts(outline: Outline, node: int, container: Container) -> list[tuple[int, Any, bool]]:
    """Pair the parts loosely: a sparse tensor, for one, may have any number of values."""
    stored, given = map(_torch_type, (outline.annotations.get(node), container.annotation))
    if stored != given:
        raise _mismatch(outline, node, f"the tree has {stored} where `like` has {given}")
    examples = container.children or [...]
    return [(child, examples[0], True) for child in outline.children(node)]


def _torch_type(annotation: Annotation | None) -> str:
    if annotation is None or annotation.kind != TORCH_OBJECT:
        return "a container"
    facts = [annotation.attributes.get(name) for name in ("layout", "dtype", "shape")]
    return " ".join(["a", annotation.type_name, *(f"{fact}"[:80] for fact in facts if fact)])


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
    advice = prefix_advice([(key,) for key in extra], [(key,) for key in absent], "`like`")
    advice = advice or "give both the same keys, or load a part with `path=`"
    raise InvalidInput(
        f"`like` does not match at {first}: in {format_path(outline.path_of(node))}, "
        f"{' and '.join(causes)}; {advice}"
    )


def _rebuild(
    outline: Outline, node: int, container: Container, positions: Sequence[int], children: list[Any]
) -> Any:
    try:
        return container.rebuild([children[i] for i in positions])
    except (TypeError, ValueError) as error:
        raise _mismatch(
            outline, node, f"its class does not accept the stored items ({error})"
        ) from error


def _is_new_optimizer(container: Container) -> bool:
    """A PyTorch optimizer has no state until its first step, so it cannot show its shape."""
    if len(container.keys) != 2 or list(container.keys) != ["param_groups", "state"]:
        return False
    return isinstance(container.children[1], dict) and not container.children[1]


def _check_not_sharded(outline: Outline, state: int, template: Template) -> None:
    """Refuse to give whole tensors to a new optimizer whose parameters seem to be DTensors.

    Its state dict names them only by number, so their placements cannot be known.
    """
    shapes = {tuple(each.shape) for each in template.leaves.values() if is_distributed(each)}
    is_sharded_model_in_like = bool(shapes)
    shapes = (shapes or fully_sharded_shapes()) - {()}
    for number in outline.leaves_in(state) if shapes else ():
        tensor = outline.manifest.leaves[number].tensor
        if tuple(tensor.shape) in shapes:
            where = "in `like`" if is_sharded_model_in_like else "in this process"
            raise InvalidInput(
                f"at {format_path(outline.path_of(state))}: the optimizer in `like` has not "
                f"stepped, so it does not show how its state is sharded, and the model {where} "
                "is sharded. Call torch.distributed.checkpoint.state_dict."
                "get_optimizer_state_dict(model, optimizer) first, which creates that state; or "
                "put `...` in its place for whole tensors"
            )
