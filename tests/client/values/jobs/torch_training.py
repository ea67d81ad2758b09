"""Trains with PyTorch. With no arguments it saves half way; given lanes, it resumes over each."""

import json
import random
import sys

import numpy as np
import torch
from torch import nn

import tensorloft

HALF, STEPS = 6, 14


class Run:
    """Every source of state that a real loop has: moments, a schedule, batch norm, three RNGs."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        self.batches = np.random.default_rng(seed)
        self.model = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 8)
        )
        self.model[4].weight = self.model[0].weight
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)
        schedules = torch.optim.lr_scheduler
        self.scheduler = schedules.SequentialLR(
            self.optimizer,
            [
                schedules.LinearLR(self.optimizer, total_iters=3),
                schedules.MultiStepLR(self.optimizer, [2, 5, 8], gamma=0.5),
            ],
            milestones=[3],
        )

    def step(self):
        x = torch.from_numpy(self.batches.normal(size=(16, 8)).astype(np.float32))
        loss = (self.model(x) - x.sin() * random.random()).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss.item().hex()

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "random": (torch.get_rng_state(), self.batches.bit_generator.state, random.getstate()),
        }

    def restore(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        torch.set_rng_state(state["random"][0])
        self.batches.bit_generator.state = state["random"][1]
        random.setstate(state["random"][2])


def never_stopping():
    run = Run(seed=0)
    for _ in range(HALF):
        run.step()
    with tensorloft.connect() as loft:
        loft.save("run", run.state(), step=HALF)
    return [run.step() for _ in range(HALF, STEPS)]


def resumed(lane, with_template):
    run = Run(seed=1)
    with tensorloft.connect(lane=lane) as loft:
        options = {"like": run.state()} if with_template else {"framework": "torch"}
        run.restore(loft.load("run", **options))
    return [run.step() for _ in range(HALF, STEPS)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = [resumed(lane, like) for lane in sys.argv[1:] for like in (False, True)]
    print(json.dumps(runs or never_stopping()))
