"""How long a background save holds the caller, beside a copy, torch's DCP and Orbax."""

import itertools
import logging
import shutil
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import workloads
from benchmarks.harness import Bench, Contestant, Ratio, Row
from benchmarks.workloads import Tree, assert_equal
from tensorloft import Loft, Version

WORK = "`save_async` of the model, time in the caller"


def run(bench: Bench) -> Iterator[Row]:
    logging.getLogger("absl").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    model = workloads.model()
    with bench.server() as server, server.connect() as loft:
        ours, copy, reused, by_dcp, by_orbax = bench.race(
            _ours(loft, model),
            Contestant(
                "A plain copy",
                lambda: {name: array.copy() for name, array in model.items()},
                lambda found: assert_equal(found, model),
            ),
            _into_used_memory(model),
            _dcp(bench.scratch / "dcp", model),
            _orbax(bench.scratch / "orbax", model),
            warm_gib=0.5,
        )
    yield Ratio(WORK, ours, copy, target=round(1 / 1.3, 2))
    yield from (Ratio(WORK, ours, peer) for peer in (reused, by_dcp, by_orbax))


def _ours(loft: Loft, model: Tree) -> Contestant:
    steps, trial = itertools.count(), loft.trial("background", "a")

    def check(future: Future[Version]) -> None:
        assert_equal(loft.load(future.result()), model)

    return Contestant(
        "tensorloft", lambda: trial.save_async(model, next(steps), keep_last=1), check
    )


def _into_used_memory(model: Tree) -> Contestant:
    copies = {name: np.empty_like(array) for name, array in model.items()}

    def copy() -> None:
        for name, array in model.items():
            np.copyto(copies[name].view(np.uint8), array.view(np.uint8))

    return Contestant("A copy into memory used before", copy, lambda _: assert_equal(copies, model))


def _dcp(folder: Path, model: Tree) -> Contestant:
    state = {
        name: torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        for name, array in model.items()
    }

    def check(future: Any) -> None:
        assert future.result().state_dict_metadata.keys() == model.keys()

    return Contestant(
        "torch DCP, async_save",
        lambda: dcp.async_save(state, checkpoint_id=folder, no_dist=True),
        check,
        lambda: shutil.rmtree(folder, ignore_errors=True),
    )


def _orbax(folder: Path, model: Tree) -> Contestant:
    orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def check(_: None) -> None:
        orbax.wait_until_finished()
        assert_equal(orbax.restore(folder), model)

    return Contestant(
        "Orbax, AsyncCheckpointer",
        lambda: orbax.save(folder, model),
        check,
        lambda: shutil.rmtree(folder, ignore_errors=True),
    )
