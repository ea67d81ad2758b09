"""One of two PyTorch processes that save DTensors together, and read them cut in other ways."""

import json
import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import tensorloft


def spread(mesh, *placements):
    """Neither axis of the first divides evenly, and the second leaves a rank with nothing."""
    values = torch.arange(15.0).reshape(5, 3), torch.ones(1, 1, dtype=torch.bfloat16)
    return [distribute_tensor(each, mesh, [where]) for where in placements for each in values]


def sharded_model(mesh, seed):
    torch.manual_seed(seed)
    return fully_shard(torch.nn.Linear(4, 3), mesh=mesh)


if __name__ == "__main__":
    rank, meeting_file = int(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo", f"file://{meeting_file}", world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    model, blank = sharded_model(mesh, seed=0), sharded_model(mesh, seed=1)
    state = {"cuts": spread(mesh, Shard(0), Shard(1), Replicate()), "model": model.state_dict()}
    like = {"cuts": spread(mesh, Shard(1), Replicate(), Shard(0)), "model": blank.state_dict()}

    with tensorloft.connect() as loft:
        loft.save("spread", state, rank=rank, world_size=2, save_id="first")
        restored = loft.load("spread", like=like)

    for tensor, example in zip(restored["cuts"], like["cuts"], strict=True):
        assert (tensor.placements, tensor.shape) == (example.placements, example.shape)
        assert torch.equal(tensor.to_local(), example.to_local())
    blank.load_state_dict(restored["model"])
    print(json.dumps([each(torch.ones(4)).tolist() for each in (model, blank)]))
    distributed.destroy_process_group()
