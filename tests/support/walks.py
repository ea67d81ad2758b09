"""A model whose weights take a random walk, which is all that findings see of a healthy run."""

import numpy as np


class Walk:
    def __init__(self, seed=0, state=None, layers=4):
        self._random = np.random.default_rng(seed)
        self.state = state or {"layers": [self._layer() for _ in range(layers)]}

    def step(self, spike=False):
        """Change every tensor a little, and with `spike` the third layer's matrix a lot."""
        self.state = {
            "layers": [
                {key: layer[key] + change / 100 for key, change in self._layer().items()}
                for layer in self.state["layers"]
            ]
        }
        if spike:
            self.state["layers"][2]["w"][3] *= 50
        return self.state

    def save(self, trial, steps, spike_at=None, **rule):
        for step in steps:
            trial.save(self.step(spike=step == spike_at), step, **rule)
        return self

    def _layer(self):
        shapes = {"w": (16, 16), "b": 16}
        return {key: self._random.standard_normal(shape, "f4") for key, shape in shapes.items()}
