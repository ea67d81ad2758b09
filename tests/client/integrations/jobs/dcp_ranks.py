"""Jobs of several PyTorch ranks that save and load through DCP, forked from one process."""

import json
import multiprocessing
import os
import signal
import sys

import torch
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tensorloft
from tensorloft.integrations.dcp import TensorloftReader, TensorloftWriter
from tests.support.torch_models import new_model, whole

GRID = torch.arange(16.0).reshape(4, 4)


def train(loft, name, mesh, until, killed_at=None):
    rank = distributed.get_rank() if mesh else 0
    model, optimizer = new_model(0, mesh)
    with loft.trial("sweep", name) as trial:

        def state():
            weights, moments = get_state_dict(model, optimizer)
            return {"model": weights, "optimizer": moments, "rng": torch.get_rng_state()}

        done, saving = 0, None
        if trial.latest():
            reader, saved = TensorloftReader(trial), state()
            dcp.load(saved, storage_reader=reader)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=saved["model"],
                optim_state_dict=saved["optimizer"],
            )
            torch.set_rng_state(saved["rng"])
            done = reader.version.step
        else:
            trial.mark_started()
        saving_group = mesh and distributed.new_group()
        for step in range(done + 1, until + 1):
            loss = model(torch.randn(2, 8)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                trial.log({"loss": loss}, step=step)
            if saving and (step % 3 == 0 or step == killed_at):
                saving.result()
            if step == killed_at:
                trial.flush()
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 3 == 0:
                writer = TensorloftWriter(trial, step, keep_last=2)
                saving = dcp.async_save(state(), storage_writer=writer, process_group=saving_group)
        if saving:
            saving.result()
    return whole(model.state_dict())


def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def killed(loft, rank):
    train(loft, "killed", two_by_two(), 9, killed_at=5)


def on_four(loft, rank):
    mesh = two_by_two()
    return {name: train(loft, name, mesh, 9) for name in ("killed", "whole")}


def failure(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except dcp.CheckpointException as error:
        return str(error.failures[1][0])
    except tensorloft.InvalidInput as error:  # Without collectives, each rank raises its own.
        return str(error)
    return ""


class LateReader(TensorloftReader):
    """A version appears between the first rank's look and the second's."""

    def read_metadata(self):
        if distributed.get_rank() == 0:
            metadata = super().read_metadata()
            self._loft.save("moving", {"w": torch.tensor([2])})
        distributed.barrier()
        return super().read_metadata() if distributed.get_rank() else metadata


def on_two(loft, rank):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    found = {"2": train(loft, "whole", mesh, 9)}
    spread = distribute_tensor(GRID, mesh, [Shard(1)])

    def save(name, state, **options):
        dcp.save(state, storage_writer=TensorloftWriter(name, 1, loft=loft), **options)

    def rows(at):
        metadata = sharded_tensor.ShardMetadata([at, 0], [1, 4], f"rank:{rank}/cpu")
        return sharded_tensor.Shard(GRID[at : at + 1].clone(), metadata)

    striped = sharded_tensor.init_from_local_shards([rows(rank), rows(rank + 2)], 4, 4)
    save("striped", {"w": striped})
    for shard in striped.local_shards():
        shard.tensor.zero_()
    dcp.load({"w": striped}, storage_reader=TensorloftReader("striped"))
    found["rows"] = [shard.tensor.tolist() for shard in striped.local_shards()]

    lists = [GRID, 2 * GRID, spread, 7, {"a": 1, "b": [GRID[0], GRID[1]]}, torch.tensor(3)]
    stages = {"model": {f"layer{rank}": GRID + rank}, "list": lists}
    save("stages", stages)
    save("alone", stages, use_collectives=False)
    dcp.save(stages, checkpoint_id=f"{sys.argv[1]}/stages")
    dcp.save(stages, checkpoint_id=f"{sys.argv[1]}/alone", use_collectives=False)

    for turn in 1, 2:
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        writer = TensorloftWriter("cached", step=1)
        dcp.save({"w": spread * turn}, storage_writer=writer, planner=planner)

    found["failure"] = failure(save, "failed", {"w": spread, f"own{rank}": rank and object()})
    found["conflict"] = failure(save, "failed", {"n": rank}, use_collectives=False)

    if rank == 0:
        loft.save("moving", {"w": torch.tensor([1])})
    moving, seen = {"w": torch.tensor([0])}, [None, None]
    dcp.load(moving, storage_reader=LateReader("moving", loft=loft))
    distributed.all_gather_object(seen, moving["w"].item())
    return found | {"seen": seen}


def from_a_process(loft, rank):
    multiprocessing.current_process()._config["daemon"] = False
    with loft.trial("sweep", "process") as trial:
        for step in 1, 2:
            dcp.async_save(
                {"w": GRID * step},
                storage_writer=TensorloftWriter(trial, step),
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            ).result()
    return {}


def run_rank(job, rank, size, results):
    meeting = f"{sys.argv[1]}/{job.__name__}"
    os.environ["TENSORLOFT_SPOOL"] = f"{meeting}-spool"  # Each launch has an empty disk.
    distributed.init_process_group("gloo", f"file://{meeting}", world_size=size, rank=rank)
    with tensorloft.connect() as loft:
        found = job(loft, rank)
    distributed.barrier()
    distributed.destroy_process_group()
    if rank == 0:
        results.put(found)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    results, found = context.SimpleQueue(), {}
    for job, size in (killed, 4), (on_four, 4), (on_two, 2), (from_a_process, 1):
        ranks = [
            context.Process(target=run_rank, args=(job, rank, size, results), daemon=True)
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(100)
            assert process.exitcode == 0 or job is killed
        if job is killed:
            assert -signal.SIGKILL in [process.exitcode for process in ranks]
        else:
            found |= results.get()
    with tensorloft.connect() as loft:
        print(json.dumps(found | {"1": train(loft, "whole", None, 9)}))
