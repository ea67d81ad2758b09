"""A manifest and its tensors' bytes as the caller's tree."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any, TypeAlias

from tensorloft._core.errors import InvalidInput
from tensorloft._values.manifests.callbacks import HostCallback
from tensorloft._values.manifests.leaves import (
    ReadPlan,
    TensorSpec,
    example_cache_key,
    plan_read,
    plan_read_like,
    template_framework,
)
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.manifests.templates import Template, match_template
from tensorloft._values.structure.flatten import build_tree
from tensorloft._values.structure.literals import decode_literal
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import with_path
from tensorloft._values.structure.typed_values import restore
from tensorloft._values.tensors.frameworks import import_framework
from tensorloft._values.tensors.host import framework_of
from tensorloft._values.tensors.memory import Bytes
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest

Fetch: TypeAlias = Callable[[Sequence[LeafSelection]], list[Bytes]]


def decode_tree(
    manifest: Manifest | Outline,
    fetch: Fetch,
    *,
    like: object = None,
    framework: str = "numpy",
    trust_callbacks: bool = False,
    dequantize: bool = False,
) -> Any:
    """Call `fetch` once, after everything that can be checked without the bytes has been.

    Under the default framework, each array in `like` decides what its own tensor becomes.
    """
    import_framework(framework)
    if not isinstance(trust_callbacks, bool):  # The string "false" must not run a pickle.
        raise InvalidInput(f"trust_callbacks must be True or False, not {trust_callbacks!r}")
    outline = manifest if isinstance(manifest, Outline) else Outline(manifest)
    template = Template() if like is None else match_template(outline, like)
    planner = _Planner(template, framework, trust_callbacks, dequantize)
    plans: list[ReadPlan] = []
    wanted: list[LeafSelection] = []
    try:
        for number, leaf in enumerate(outline.manifest.leaves):
            node = outline.leaf_nodes[number]
            make_plan = planner.plan_loosely if node in template.loose_leaves else planner.plan
            plan = make_plan(leaf, template.leaves.get(node))
            for box in plan.boxes:
                wanted.append(LeafSelection(number, box))
            plans.append(plan)
    except InvalidInput as error:
        raise with_path(error, outline.paths[len(plans)]) from error.__cause__

    data = iter(fetch(wanted))
    values: list[Any] = []
    try:
        for make, boxes in plans:
            values.append(make(*islice(data, len(boxes))))
    except InvalidInput as error:
        raise with_path(error, outline.paths[len(values)]) from error.__cause__
    return build_tree(outline, values, template.builders, restore)


@dataclass(frozen=True)
class TensorInfo:
    """A stored tensor, as `Loft.outline` describes it."""

    dtype: str
    shape: tuple[int, ...]
    from_torch: bool
    is_scalar: bool
    """Whether it was saved as a NumPy scalar, as opposed to an array with no axes."""


def describe_tree(outline: Outline) -> Any:
    """Return the tree with a `TensorInfo` for each tensor."""
    planner = _Planner(Template(), "numpy", trust_callbacks=False, dequantize=False)

    def describe(leaf: Leaf) -> object:
        if not leaf.HasField("tensor"):
            return planner.plan(leaf, None)[0]()
        tensor = leaf.tensor
        return TensorInfo(
            tensor.dtype, tuple(tensor.shape), bool(tensor.torch_class), tensor.numpy_scalar
        )

    return build_tree(outline, list(map(describe, outline.manifest.leaves)), {}, restore)


class _Planner:
    """Decides, leaf by leaf, which bytes to read and what to make of them."""

    def __init__(
        self, template: Template, framework: str, trust_callbacks: bool, dequantize: bool
    ) -> None:
        self._framework = framework
        self._trust_callbacks = trust_callbacks
        self._dequantize = dequantize
        self._plans: dict[object, ReadPlan] = {}  # Most tensors of a tree are read alike.
        # Where `like` shows no array, such as at a step that is still 0, its other arrays decide.
        shown = template.frameworks - {None, "numpy"}
        self._implied = shown.pop() if framework == "numpy" and len(shown) == 1 else None

    def plan(self, leaf: Leaf, example: Any) -> ReadPlan:
        own = None if example is None else template_framework(example)
        if not leaf.HasField("tensor"):
            value = self._value(leaf, example)
            if own and not (isinstance(value, int | float | complex) and _is_scalar(example)):
                raise InvalidInput(
                    f"the tree has a value of type {type(value).__name__} where `like` has an "
                    "array; correct `like`, or put `...` there to take what is stored"
                )
            return ReadPlan(lambda: value, ())
        stored = TensorSpec.of(leaf.tensor)
        key = (stored, example_cache_key(example) if own else None)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._plan_tensor(stored, example, own)
        return plan

    def plan_loosely(self, leaf: Leaf, example: Any) -> ReadPlan:
        """Where `example` does not fit, take only its framework and PyTorch's device from it."""
        with contextlib.suppress(InvalidInput):
            return self.plan(leaf, example)
        own = template_framework(example)
        if not own or not leaf.HasField("tensor") or self._framework not in ("numpy", own):
            return self.plan(leaf, None)
        stored = TensorSpec.of(leaf.tensor)._replace(numpy_scalar=False)
        plan = plan_read(stored, own, self._dequantize)
        if framework_of(example) != "torch" or example.is_meta:
            return plan
        return ReadPlan(lambda data: plan.make(data).to(example.device))

    def _plan_tensor(self, stored: TensorSpec, example: object, own: str | None) -> ReadPlan:
        if own:
            framework = own if self._framework == "numpy" else self._framework
            return plan_read_like(stored, example, framework, self._dequantize)
        if self._implied:
            with contextlib.suppress(InvalidInput):  # The caller asked for no more than NumPy.
                return plan_read(stored, self._implied, self._dequantize)
        return plan_read(stored, self._framework, self._dequantize)

    def _value(self, leaf: Leaf, example: object) -> object:
        if leaf.HasField("callback"):
            return HostCallback.from_proto(leaf.callback, trust=self._trust_callbacks)
        value = restore(decode_literal(leaf.literal))
        if not isinstance(example, Enum):
            return value
        try:
            return type(example)(value)
        except ValueError as error:
            raise InvalidInput(f"{error}; correct the enum in `like`") from None


def _is_scalar(example: object) -> bool:
    return tuple(getattr(example, "shape", ())) == ()
