"""Noticing that a resumed `fit` ignores a new learning rate."""

from collections.abc import Mapping
from pprint import pformat
from typing import Any

from tensorloft.integrations.lightning._configs import as_plain


def rate_in_use(trainer: Any, checkpoint: Mapping[str, Any]) -> float | None:
    """Return the checkpoint's peak learning rate, if it is about to replace another.

    Call it before the optimizers are restored. Under the same hyperparameters, a rate differs only
    because the run itself has changed it, as `ReduceLROnPlateau` does.
    """
    before, now = checkpoint.get("hyper_parameters", {}), trainer.lightning_module.hparams
    if _described(before) == _described(now):
        return None
    asked = _peaks([{"param_groups": each.param_groups} for each in trainer.optimizers])
    restored = _peaks(checkpoint.get("optimizer_states", ()))
    return max(
        (used for used, new in zip(restored, asked, strict=False) if used != new), default=None
    )


def _described(hparams: Any) -> str:
    """Values such as arrays cannot be compared, but their text can."""
    plain = as_plain(hparams)
    return pformat(dict(plain) if isinstance(plain, Mapping) else plain)


def _peaks(states: Any) -> list[float]:
    groups = (group for state in states for group in state.get("param_groups", ()))
    return [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
