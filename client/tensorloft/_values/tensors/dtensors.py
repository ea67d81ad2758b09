"""PyTorch's distributed tensors, which FSDP and tensor parallelism put in a state dict."""

import sys
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.shards import Shard


def is_distributed(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shard(tensor: Any) -> Shard:
    """Return this process's box of `tensor`. No other process is asked."""
    module = sys.modules["torch.distributed.tensor"]
    strided = module.placement_types._StridedShard
    for placement in tensor.placements:
        if type(placement) not in (module.Shard, module.Replicate, strided):
            raise _not_boxes(placement)
    local = tensor.detach().to_local()
    if tensor.device_mesh.get_coordinate() is None:
        raise InvalidInput("this process is not in the DTensor's mesh, so it has no part of it")
    for axis in {placement.dim for placement in tensor.placements if type(placement) is strided}:
        _check_contiguous(tensor, axis)
    # The hook that PyTorch's own checkpoints use.
    (chunk,) = tensor.__create_chunk_list__()
    return Shard(local, chunk.offsets, tensor.shape)


def _check_contiguous(tensor: Any, axis: int) -> None:
    """Refuse a strided shard whose rows are not adjacent, as PyTorch gives only the first's place.

    Those of FSDP2 are adjacent, since tensor parallelism divides the same axis again.
    """
    mesh = tensor.device_mesh
    rows = sys.modules["torch"].arange(tensor.shape[axis], device="cpu").view(*[1] * axis, -1)
    for mesh_axis, placement in enumerate(tensor.placements):
        if getattr(placement, "dim", None) == axis:
            shards, _ = placement._split_tensor(rows, mesh.size(mesh_axis), with_padding=False)
            rows = shards[mesh.get_coordinate()[mesh_axis]]
    if (rows.flatten().diff() != 1).any():
        raise _not_boxes(tensor.placements)


def _not_boxes(placement: object) -> InvalidInput:
    return InvalidInput(
        f"a DTensor placed as {placement!r} cannot be stored as rectangular slices; `redistribute` "
        "it to Shard or Replicate first"
    )


def is_first_replica(tensor: Any) -> bool:
    """Whether this process, of those that hold the same box, is the one to save it."""
    axes = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and place for placement, place in axes)


def distributed_like(local: Any, example: Any) -> Any:
    """Return a tensor that is spread as `example` is, with `local` as this process's box."""
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    stride = sys.modules["torch"].empty(example.shape, device="meta").stride()
    layout = {"shape": example.shape, "stride": stride}
    if example.to_local().is_meta:
        return dtensor.from_local(local, example.device_mesh, example.placements, **layout)
    # `from_local` moves all but a meta tensor to the mesh's device, which would undo offloading.
    empty = dtensor.from_local(local.to("meta"), example.device_mesh, example.placements, **layout)
    return dtensor(local, empty._spec, requires_grad=False)


def fully_sharded_shapes() -> set[tuple[int, ...]]:
    """Return the shapes of the parameters that FSDP2 has sharded in this process."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = list(getattr(registry, "_module_state_mapping", ()))
    parameters = (each for module in modules for each in module.parameters())
    return {tuple(each.shape) for each in parameters if is_distributed(each)}
