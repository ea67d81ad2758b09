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
    asked = (group for each in trainer.optimizers for group in each.param_groups)
    states = checkpoint.get("optimizer_states", ())
    restored = (group for each in states for group in each.get("param_groups", ()))
    pairs = zip(map(_peak, restored), map(_peak, asked), strict=False)
    if not (replacing := [used for used, new in pairs if used != new]):
        return None
    before, now = checkpoint.get("hyper_parameters", {}), trainer.lightning_module.hparams
    return None if _described(before) == _described(now) else max(replacing)


def _described(hparams: Any) -> str:
    """Values such as arrays cannot be compared, but their text can."""
    plain = as_plain(hparams)
    return pformat(dict(plain) if isinstance(plain, Mapping) else plain)


def _peak(group: Mapping[str, Any]) -> float:
    return float(group.get("initial_lr", group.get("lr")) or 0)
