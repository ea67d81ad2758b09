"""The step of each W&B metric: the value of the x axis that `define_metric` gave it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tensorloft._api.trackers.wandb_values import Keys, keys_of, value_of


class Axes:
    """A run's x axes. Names are W&B's, with nested keys joined by dots."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.fractional: set[str] = set()
        """The axes that have had a value which cannot be a step, such as an epoch of 0.5."""
        self._by_name: dict[str, str] = {}
        self._by_prefix: dict[str, str] = {}
        self._logged: set[str] = set()
        self._reached: dict[str, int] = {}
        self._own_step = 0
        self._chosen: dict[Keys, str | None] = {}

    def define(self, metric: Any) -> None:
        if not metric.step_metric:
            return
        self.names.add(metric.step_metric)
        if metric.glob_name:
            self._by_prefix[metric.glob_name.removesuffix("*")] = metric.step_metric
        else:
            self._by_name[metric.name] = metric.step_metric

    def survey(self, items: Iterable[Any]) -> None:
        """Look at a row before any is converted, to learn which axes can serve as steps."""
        for item in items:
            if (name := ".".join(keys_of(item))) in self.names:
                self._logged.add(name)
                value = value_of(item)
                if value is not None and _step_in(value) != value:
                    self.fractional.add(name)

    def advance(self, row: Mapping[Keys, Any], own_step: int) -> None:
        self._own_step = own_step
        for keys, value in row.items() if self.names else ():
            if (name := ".".join(keys)) in self.names and (step := _step_in(value)) is not None:
                self._reached[name] = step

    def step_of(self, keys: Keys, is_running: bool) -> int:
        """Return a metric's step in the latest row. A metric keeps the axis that it began with."""
        if keys not in self._chosen:
            axis = self._axis_of(".".join(keys))
            is_usable = axis not in self.fractional and (is_running or axis in self._logged)
            self._chosen[keys] = axis if is_usable else None
        axis = self._chosen[keys]
        return self._own_step if axis is None else self._reached.get(axis, 0)

    def _axis_of(self, name: str) -> str | None:
        if name in self._by_name or name in self.names:
            return self._by_name.get(name)
        matching = (prefix for prefix in self._by_prefix if name.startswith(prefix))
        longest = max(matching, key=len, default=None)
        return None if longest is None else self._by_prefix[longest]


def _step_in(value: Any) -> int | None:
    is_in_range = isinstance(value, int | float) and -(2**63) <= value < 2**63
    return math.floor(value) if is_in_range else None
