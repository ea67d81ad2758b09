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
    for placement in tensor.placements:
        if type(placement) not in (module.Shard, module.Replicate):
            raise InvalidInput(
                f"a DTensor placed as {placement!r} is not made of boxes; `redistribute` it to "
                "Shard or Replicate first"
            )
    local = tensor.detach().to_local()
    if tensor.device_mesh.get_coordinate() is None:
        raise InvalidInput("this process is not in the DTensor's mesh, so it has no part of it")
    # The hook that PyTorch's own checkpoints use.
    (chunk,) = tensor.__create_chunk_list__()
    return Shard(local, chunk.offsets, tensor.shape)


def is_first_replica(tensor: Any) -> bool:
    """Whether this process, of those that hold the same box, is the one to save it."""
    axes = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and place for placement, place in axes)


def distributed_like(local: Any, example: Any) -> Any:
    """Return a tensor that is spread as `example` is, with `local` as this process's box."""
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    stride = sys.modules["torch"].empty(example.shape, device="meta").stride()
    return dtensor.from_local(
        local, example.device_mesh, example.placements, shape=example.shape, stride=stride
    )
