"""Four PyTorch ranks that save DTensors and a model together, and load them on two and on one.

They are forked from one process, so that PyTorch is imported once.
"""

import json
import multiprocessing
import sys

import torch
import torch._dynamo  # An optimizer's first step would import it in every rank.
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import tensorloft
from tensorloft._values.manifests.per_rank import PerRank
from tests.support.torch_models import new_model, whole


def spread(mesh, *placements):
    """Neither axis of the first divides evenly, and the second leaves ranks with nothing."""
    values = torch.arange(15.0).reshape(5, 3), torch.ones(1, 1, dtype=torch.bfloat16)
    return [distribute_tensor(each, mesh, [where]) for where in placements for each in values]


def step(model, optimizer):
    loss = model(torch.linspace(-1, 1, 16).reshape(2, 8)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def state_of(model, optimizer):
    own = PerRank(torch.get_rng_state())
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": own}


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except tensorloft.InvalidInput as error:
        return str(error)
    return ""


def resume(loft, mesh):
    model, optimizer = new_model(1, mesh)
    found = {}
    if mesh is not None:
        found["refusals"] = [
            refusal(loft.load, "model", like=state_of(model, optimizer)),
            refusal(loft.load, "model", path="optimizer", like=optimizer.state_dict()),
        ]
        get_optimizer_state_dict(model, optimizer)
    restored = loft.load("model", like=state_of(model, optimizer))
    model.load_state_dict(restored["model"])
    optimizer.load_state_dict(restored["optimizer"])
    found["seeds"] = [torch.Generator().set_state(each).initial_seed() for each in restored["rng"]]
    found["weights"] = whole(model.state_dict())
    found["losses"] = [step(model, optimizer) for _ in range(3)]
    return found


def on_four(loft, rank):
    ranks = {"rank": rank, "world_size": 4, "save_id": "first"}
    line = init_device_mesh("cpu", (4,))
    loft.save("spread", spread(line, Shard(0), Shard(1), Replicate()), **ranks)
    scattered = distribute_tensor(torch.arange(16), line, [_StridedShard(0, split_factor=2)])

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model, optimizer = new_model(0, mesh)
    assert type(model[0].weight.placements[0]) is _StridedShard
    step(model, optimizer)
    torch.manual_seed(100 + rank)
    loft.save("model", state_of(model, optimizer), **ranks)
    saved = {"weights": whole(model.state_dict())}
    saved["losses"] = [step(model, optimizer) for _ in range(3)]
    saved["scattered"] = refusal(loft.save, "scattered", scattered)
    return {"saved": saved, "4": resume(loft, mesh)}


def on_two(loft, rank):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    like = spread(mesh, Shard(1), Replicate(), Shard(0))
    for tensor, example in zip(loft.load("spread", like=like), like, strict=True):
        assert (tensor.placements, tensor.shape) == (example.placements, example.shape)
        assert torch.equal(tensor.to_local(), example.to_local())
    found = resume(loft, mesh)

    mesh._device_type = "meta"  # Stands for an accelerator, from which `like` is offloaded.
    assert {each.to_local().device.type for each in loft.load("spread", like=like)} == {"cpu"}
    return {"2": found}


def run_rank(job, rank, size, meeting, results):
    distributed.init_process_group("gloo", f"file://{meeting}{size}", world_size=size, rank=rank)
    with tensorloft.connect() as loft:
        found = job(loft, rank)
    distributed.barrier()
    distributed.destroy_process_group()
    if rank == 0:
        results.put(found)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    results, found = context.SimpleQueue(), {}
    for job, size in (on_four, 4), (on_two, 2):
        ranks = [
            context.Process(
                target=run_rank, args=(job, rank, size, sys.argv[1], results), daemon=True
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(100)
            assert process.exitcode == 0
        found |= results.get()
    with tensorloft.connect() as loft:
        print(json.dumps(found | {"1": resume(loft, None)}))
