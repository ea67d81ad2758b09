"""Writes runs with the real wandb, offline, in the current folder."""

import runpy
import sys
from pathlib import Path

import numpy as np
import wandb

wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_machine_info=True))
runpy.run_path(Path(__file__).with_name("wandb_script.py"))

config = {"lr": 1e-4, "seed": 2**62 + 1, "opt": {"name": "adam"}, "hf_token": "abcdefghijkl"}
run = wandb.init(project="lm", name="baseline", config=config, tags=["a"], group="g")
run.define_metric("train/global_step")
run.define_metric("*", step_metric="train/global_step", step_sync=True)  # As the Trainer does.
run.define_metric("by_epoch", step_metric="epoch")
values = [0.1, 1 / 3, float("nan"), float("inf"), -float("inf"), 5e-324, -0.0]
for number, value in enumerate(values, 1):
    run.log({"train/loss": value, "train/global_step": 10 * number, "nested": {"x": number}})
run.log({"eval/loss": 0.25, "by_epoch": 1, "epoch": 0.5})
pictures = [wandb.Image(np.full((2, 3, 3), n, np.uint8), caption=f"c{n}") for n in (1, 2)]
histogram = wandb.Histogram(np_histogram=([1, 2], [0, 0.5, 1]))
run.log({"batch": pictures, "weights": histogram, "page": wandb.Html("<b>"), "long": "x" * 70_000})
run.log({"late": 1.5, "tokens": 4096})
run.define_metric("late", step_metric="tokens")
print("a line of output")
print("0%\r50%\r100%")
print("a warning", file=sys.stderr)
run.config.update({"added": True})
run.summary["best"] = 0.1
run.tags += ("b",)
run.notes = "Edited"
run.finish(exit_code=1)

for steps in (1, 2, 3, 4), (3,):  # A run that goes back to a checkpoint, in a folder of its own.
    with wandb.init(project="lm", id="twice", dir="resumed") as run:
        run.define_metric("loss", step_metric="global_step")
        for step in steps:
            run.log({"loss": len(steps), "global_step": step})

for launch, steps in enumerate([(None, None), (None, None), (None,), (4, 5)]):
    with wandb.init(project="lm", id="on", resume="allow", dir="resumed") as run:
        for step in steps:
            run.log({"loss": launch}, step=step)
