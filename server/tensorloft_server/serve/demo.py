"""`serve --demo`: a small network learns two spirals at four learning rates, and one diverges.

A fifth run has two bugs that its curves hardly show, for the findings to find.
"""

import logging
from itertools import pairwise
from typing import Final, TypeAlias

import numpy as np
import numpy.typing as npt

import tensorloft

log = logging.getLogger(__name__)

Array: TypeAlias = npt.NDArray[np.float32]
Layers: TypeAlias = list[dict[str, Array]]

EXPERIMENT: Final = "demo"
VIEW: Final = "#scalars&tagFilter=%5E%28loss%7Caccuracy%29%24"
"""What follows a board's address for it to open on the loss and the accuracy."""
_RATES: Final = (0.01, 0.03, 0.1, 1.0)
_WIDTHS: Final = (2, 48, 48, 1)
_BUGGY: Final = "two-bugs"
_BUGGY_RATE: Final = 0.03
_BUGGY_WIDTHS: Final = (2, 32, 32, 32, 32, 32, 32, 1)
_FORGOTTEN_LAYER: Final = 2
_SPIKING_LAYER, _SPIKE_STEP, _SPIKE_SIZE = 4, 465, 0.08
_STEPS: Final = 600
_WARM_UP_STEPS: Final = 400
_SAVE_EVERY: Final = 25
_BATCH: Final = 128
_MOMENTUM: Final = 0.9


def run(loft: tensorloft.Loft) -> int:
    """Train what an earlier start has not, and return the experiment's id."""
    for name, rate in (_BUGGY, _BUGGY_RATE), *((_trial_name(rate), rate) for rate in _RATES):
        with loft.trial(EXPERIMENT, name, capture=False) as trial:
            latest = trial.latest()
            if latest is None or latest.step != _STEPS:
                log.info("training %s", trial.tree_name)
                with np.errstate(all="ignore"):
                    _train(trial, rate, has_bugs=name == _BUGGY)
    return loft.experiment(EXPERIMENT).id


def commands_to_try() -> list[list[str]]:
    good, diverged = (f"{EXPERIMENT}/{_trial_name(rate)}" for rate in _RATES[-2:])
    return [["ls"], ["findings", EXPERIMENT], ["diff", f"{good}@1", good], ["stats", diverged]]


def _trial_name(rate: float) -> str:
    return f"lr-{rate:g}"


def _train(trial: tensorloft.Trial, rate: float, has_bugs: bool) -> None:
    random = np.random.default_rng(0)
    layers: Layers = [
        {
            "w": random.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32),
            "b": random.normal(0, 0.5, outputs).astype(np.float32),
        }
        for inputs, outputs in pairwise(_BUGGY_WIDTHS if has_bugs else _WIDTHS)
    ]
    velocity: Layers = [{key: np.zeros_like(each[key]) for key in each} for each in layers]
    held_out = _spirals(random, 1000)
    trial.log_hparams({"learning_rate": rate, "momentum": _MOMENTUM, "batch": _BATCH})
    for step in range(1, _STEPS + 1):
        loss, gradients = _loss_and_gradients(layers, *_spirals(random, _BATCH))
        current_rate = rate * min(1, step / _WARM_UP_STEPS)
        for layer, speed, gradient in zip(layers, velocity, gradients, strict=True):
            for key in () if has_bugs and layer is layers[_FORGOTTEN_LAYER] else layer:
                speed[key] = _MOMENTUM * speed[key] + gradient[key]
                layer[key] -= current_rate * speed[key]
        if has_bugs and step == _SPIKE_STEP:
            weights = layers[_SPIKING_LAYER]["w"]
            weights += random.normal(0, _SPIKE_SIZE, weights.shape)
        trial.log({"loss": loss, "learning_rate": current_rate}, step=step)
        if step % _SAVE_EVERY == 0:
            points, labels = held_out
            accuracy = np.mean(np.sign(_forward(layers, points)[-1]) == labels)
            trial.log({"accuracy": accuracy}, step=step)
            trial.log_image("prediction", _picture(layers), step=step)
            trial.save({"layers": layers, "velocity": velocity}, step=step)


def _spirals(random: np.random.Generator, count: int) -> tuple[Array, Array]:
    labels = random.choice([-1, 1], (count, 1))
    radius = random.uniform(0.3, 3, (count, 1))
    points = labels * radius * np.hstack([np.cos(2.5 * radius), np.sin(2.5 * radius)])
    return (points + random.normal(0, 0.12, (count, 2))).astype("f4"), labels.astype("f4")


def _forward(layers: Layers, points: Array) -> list[Array]:
    """Return the input and each layer's output."""
    values = [points]
    for layer in layers:
        value = values[-1] @ layer["w"] + layer["b"]
        values.append(value if layer is layers[-1] else np.maximum(value, 0.1 * value))
    return values


def _loss_and_gradients(layers: Layers, points: Array, labels: Array) -> tuple[float, Layers]:
    *inputs, output = _forward(layers, points)
    error = (output - labels) / len(labels)
    gradients: Layers = []
    for layer, value in zip(reversed(layers), reversed(inputs), strict=True):
        gradients.insert(0, {"w": value.T @ error, "b": error.sum(axis=0)})
        error = error @ layer["w"].T * np.where(value > 0, 1, 0.1).astype("f4")
    return float(np.mean((output - labels) ** 2)), gradients


def _picture(layers: Layers) -> npt.NDArray[np.uint8]:
    """Colour the plane by the class that the network gives each point."""
    axis = np.linspace(-3.2, 3.2, 96, dtype=np.float32)
    plane = np.stack(np.meshgrid(axis, axis), axis=-1)
    share = np.nan_to_num(_forward(layers, plane)[-1]).clip(-1, 1) / 2 + 0.5
    return np.asarray(share * [255, 150, 40] + (1 - share) * [40, 110, 200], np.uint8)
