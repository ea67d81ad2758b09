"""A small model for jobs of several ranks, under FSDP2 and tensor parallelism."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def new_model(seed, mesh=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    if mesh is not None and mesh.ndim == 2:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if mesh is not None:
        fully_shard(model, mesh=mesh["dp"])
    return model, torch.optim.Adam(model.parameters(), 0.1)


def whole(state_dict):
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).tolist()
        for name, each in state_dict.items()
    }
