"""Evaluations that a framework runs outside of training."""

from collections.abc import Mapping
from typing import Any, Final

from tensorloft import NotFound, Trial, Unavailable, Version

_PREFIX: Final = "eval_only/"


def mark_measuring(trial: Trial, version: str | Version | None) -> None:
    """Declare an evaluation of a checkpoint that the trial may not have, or may have deleted."""
    try:
        trial.mark_measuring(version)
    except (NotFound, Unavailable):
        trial.mark_measuring()


def log_without_step(trial: Trial, values: Mapping[str, Any]) -> None:
    """Log what was measured on weights of no known step, where it is part of no curve."""
    try:
        tags = {tag: _PREFIX * _has_curve(trial, tag) + tag for tag in values}
    except Unavailable:
        tags = {tag: _PREFIX + tag for tag in values}
    trial.log({tags[tag]: value for tag, value in values.items()}, 0)


def _has_curve(trial: Trial, tag: str) -> bool:
    try:
        return bool(trial.loft.scalars(trial.experiment, trial.name, tag, samples=1).steps.any())
    except NotFound:
        return False
