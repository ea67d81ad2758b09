"""PyTorch's objects that are not one dense tensor, as the tensors that they are made of."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._values.structure.typed_values import torch_constant
from tensorloft._values.tensors.dtypes import DTYPES
from tensorloft._values.tensors.frameworks import TORCH_FLOAT4
from tensorloft._values.tensors.host import framework_of

SIZE: Final = "torch.Size"
_GENERATOR: Final = "torch.Generator"
_SPARSE_INDICES: Final = {
    "sparse_coo": ("_indices",),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices")),
}


class TorchParts(dict[Any, Any]):
    """The arrays of a PyTorch object, such as a sparse tensor, that is loaded outside PyTorch.

    `attributes` has the rest of its state. Saving it stores the original again.
    """

    def __init__(self, type_name: str, parts: Mapping[Any, Any], /, **attributes: Any) -> None:
        super().__init__(parts)
        self.type_name = type_name
        self.attributes = attributes


def torch_parts(value: Any) -> TorchParts | None:
    """Take `value` apart, or return None if it is a dense tensor or not PyTorch's."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.Tensor):
        parts = _tensor_parts(torch, value)
        if parts is not None and isinstance(value, torch.nn.Parameter):
            parts.attributes["parameter_requires_grad"] = value.requires_grad
        return parts
    if isinstance(value, torch.Size):
        return TorchParts(SIZE, dict(enumerate(value)))
    if isinstance(value, torch.Generator):
        return TorchParts(_GENERATOR, {"state": value.get_state()}, device=str(value.device))
    if isinstance(value, torch.UntypedStorage):
        return TorchParts("torch.storage", {"bytes": _bytes_of(torch, value)})
    if isinstance(value, torch.TypedStorage):
        data = _bytes_of(torch, value._untyped_storage)
        return TorchParts("torch.storage", {"bytes": data}, dtype=_name(value.dtype))
    return None


@functools.cache
def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _bytes_of(torch: Any, storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensor_parts(torch: Any, tensor: Any) -> TorchParts | None:
    if tensor.is_nested:
        if tensor.layout is not torch.jagged:
            return TorchParts("torch.nested", dict(enumerate(tensor.detach().unbind())))
        parts = {"values": tensor.values(), "offsets": tensor.offsets()}
        parts["lengths"] = tensor.lengths()
        return TorchParts("torch.nested", parts, jagged_dim=tensor._ragged_idx)
    if tensor.layout is not torch.strided:
        return _sparse_parts(torch, tensor.detach())
    if tensor.is_quantized:
        return _quantised_parts(torch, tensor)
    dtype = _name(tensor.dtype)
    if dtype in DTYPES or dtype == TORCH_FLOAT4:
        return None
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return TorchParts("torch.bits", {"values": bits}, dtype=dtype, shape=tuple(tensor.shape))


def _sparse_parts(torch: Any, tensor: Any) -> TorchParts | None:
    layout = _name(tensor.layout)
    if layout not in _SPARSE_INDICES:
        return None
    parts = {name.lstrip("_"): getattr(tensor, name)() for name in _SPARSE_INDICES[layout]}
    sparse = TorchParts("torch.sparse", parts, layout=layout, shape=tuple(tensor.shape))
    if tensor.layout is torch.sparse_coo:
        sparse["values"] = tensor._values()
        sparse.attributes["is_coalesced"] = tensor.is_coalesced()
    else:
        sparse["values"] = tensor.values()
    return sparse


def _quantised_parts(torch: Any, tensor: Any) -> TorchParts:
    parts = TorchParts(
        "torch.quantized",
        {"values": tensor.int_repr()},
        dtype=_name(tensor.dtype),
        shape=tuple(tensor.shape),
    )
    if tensor.qscheme() == torch.per_tensor_affine:
        parts.attributes |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        parts["scales"] = tensor.q_per_channel_scales()
        parts["zero_points"] = tensor.q_per_channel_zero_points()
        parts.attributes["axis"] = tensor.q_per_channel_axis()
    return parts


def torch_object(parts: TorchParts) -> Any:
    """Return the object, or `parts` where they were not loaded as PyTorch's.

    Raises `InvalidInput` if the type is unknown or the parts do not make one.
    """
    torch = sys.modules.get("torch")
    if parts.type_name == SIZE:
        is_size = torch and all(type(n) is int and n.bit_length() < 64 for n in parts.values())
        return torch.Size(parts.values()) if torch and is_size else tuple(parts.values())
    if parts.type_name not in _MAKERS:
        raise InvalidInput(
            f"the type {parts.type_name[:80]!r} is unknown; a newer Tensorloft may have written it"
        )
    frameworks = {framework_of(part) for part in parts.values() if part is not None}
    wanted = {"numpy", "torch", "jax"} if parts.type_name == _GENERATOR else {"torch"}
    if torch is None or not frameworks <= wanted:
        return parts
    try:
        with warnings.catch_warnings(action="ignore"):  # Of features in beta, or deprecated.
            made = _MAKERS[parts.type_name](torch, parts, parts.attributes)
        if (requires_grad := parts.attributes.get("parameter_requires_grad")) is not None:
            return torch.nn.Parameter(made, requires_grad)
        return made
    except Exception as error:  # PyTorch checks the parts, and raises errors of many classes.
        cause = str(error).partition("\n")[0][:200]
        raise InvalidInput(
            f"the stored parts do not make a {parts.type_name} object ({cause}); use "
            "framework='numpy' to see them"
        ) from None


def _constant(kind: str, name: str) -> Any:
    if (constant := torch_constant(kind, name)) is None:
        raise ValueError(f"this PyTorch has no {kind} {name!r}")
    return constant


def _generator(torch: Any, parts: TorchParts, state: Mapping[str, Any]) -> Any:
    generator = None
    with contextlib.suppress(RuntimeError):  # A checkpoint from a GPU must load without one.
        generator = torch.Generator(state["device"])
    if generator is None:
        return parts
    return generator.set_state(torch.tensor(parts["state"].tolist(), dtype=torch.uint8))


def _sparse(torch: Any, parts: TorchParts, state: Mapping[str, Any]) -> Any:
    indices = [parts[name.lstrip("_")] for name in _SPARSE_INDICES[state["layout"]]]
    arguments = (*indices, parts["values"], state["shape"])
    # Unchecked, a stored index that is out of range would corrupt memory.
    options = {"check_invariants": True, "device": parts["values"].device}
    if state["layout"] == "sparse_coo":
        return torch.sparse_coo_tensor(*arguments, is_coalesced=state["is_coalesced"], **options)
    layout = _constant("layout", state["layout"])
    return torch.sparse_compressed_tensor(*arguments, layout=layout, **options)


def _quantised(torch: Any, parts: TorchParts, state: Mapping[str, Any]) -> Any:
    shape, values = state["shape"], parts["values"]
    options = {"dtype": _constant("dtype", state["dtype"]), "device": values.device}
    if "axis" in state:
        axis, scales, zero_points = state["axis"], parts["scales"], parts["zero_points"]
        if axis < 0 or not scales.shape == zero_points.shape == (shape[axis],):
            raise ValueError("there is not one scale and one zero point for each channel")
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scales, zero_points=zero_points, axis=axis, **options
        )
    else:
        tensor = torch._empty_affine_quantized(
            shape, scale=state["scale"], zero_point=state["zero_point"], **options
        )
    target, data = _bytes_of(torch, tensor.untyped_storage()), values.flatten().view(torch.uint8)
    # Sub-byte values lie with no gaps, in a storage that has room to pad each row.
    if data.numel() > target.numel() or tensor.int_repr().shape != values.shape:
        raise ValueError("the values do not fit the shape")
    target.zero_()[: data.numel()] = data
    return tensor


def _nested(torch: Any, parts: TorchParts, state: Mapping[str, Any]) -> Any:
    if "jagged_dim" not in state:
        return torch.nested.nested_tensor(list(parts.values()))
    values, offsets, lengths = parts["values"], parts["offsets"], parts["lengths"]
    starts = offsets if lengths is None else offsets[: len(lengths)]
    ends = offsets[1:] if lengths is None else starts + lengths
    is_ordered = (starts >= 0).all() and (ends >= starts[: len(ends)]).all()
    if not is_ordered or (ends > values.shape[state["jagged_dim"] - 1]).any():
        raise ValueError("its offsets are outside its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, state["jagged_dim"])


def _bits(torch: Any, parts: TorchParts, state: Mapping[str, Any]) -> Any:
    if state["dtype"].startswith("q"):  # Such a view would have no scale.
        raise ValueError("a quantised dtype is not one of bits")
    return parts["values"].view(_constant("dtype", state["dtype"]))


def _storage(torch: Any, parts: TorchParts, state: Mapping[str, Any]) -> Any:
    storage = parts["bytes"].clone().untyped_storage()
    if "dtype" not in state:
        return storage
    return torch.TypedStorage(wrap_storage=storage, dtype=_constant("dtype", state["dtype"]))


_MAKERS: Final[Mapping[str, Callable[[Any, TorchParts, Mapping[str, Any]], Any]]] = {
    _GENERATOR: _generator,
    "torch.sparse": _sparse,
    "torch.quantized": _quantised,
    "torch.nested": _nested,
    "torch.bits": _bits,
    "torch.storage": _storage,
}
