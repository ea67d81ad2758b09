"""Timing contestants fairly, and the rows that a suite reports.

A suite is a module of this package with `def run(bench: Bench) -> Iterator[Row]`.
"""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Final

import numpy as np

from benchmarks.servers import Server, serving

_MOST_ROUNDS: Final = 99
_LINEAR: Final = 12
_CLEARLY_LINEAR: Final = 11


class Missing(Exception):
    """This machine lacks a program or a file that a row needs. The text says how to get it."""


@dataclass(frozen=True)
class Contestant:
    """One way of doing the work that a race times."""

    name: str
    work: Callable[[], Any]
    """The part that is timed."""
    check: Callable[[Any], object]
    """Given what `work` returned; raises if that is wrong. It may also clean up."""
    prepare: Callable[[], object] = lambda: None
    most_rounds: int | None = None
    """For a peer that takes seconds: it runs in only this many rounds, and all of them count."""
    clock: Callable[[], float] = time.perf_counter
    warm_gib: float | None = None
    """How much new memory it needs, if that is not what the race says."""


@dataclass(frozen=True)
class Timing:
    """What each counted round took one contestant."""

    name: str
    seconds: Sequence[float]

    @property
    def median_s(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        scale, unit = next(
            (pair for pair in ((1, "s"), (1e3, "ms")) if self.median_s * pair[0] >= 1), (1e6, "us")
        )
        low, middle, high = (
            f"{value * scale:.4g}" if value * scale >= 100 else f"{value * scale:.3g}"
            for value in (min(self.seconds), self.median_s, max(self.seconds))
        )
        return f"{middle} {unit} ({low} to {high})"


@dataclass(frozen=True)
class Ratio:
    """How many times faster we are than a peer. With no `target`, it is only for comparison."""

    work: str
    ours: Timing
    peer: Timing
    target: float | None = None
    aim: float | None = None

    @property
    def value(self) -> float:
        return self.peer.median_s / self.ours.median_s

    @property
    def has_target(self) -> bool:
        return self.target is not None

    @property
    def met(self) -> bool:
        return self.target is None or self.value >= self.target


@dataclass(frozen=True)
class Bound:
    """A figure that must not pass `most`."""

    work: str
    value: float
    most: float
    unit: str
    aim: float | None = None
    has_target: ClassVar[bool] = True

    @property
    def met(self) -> bool:
        return self.value <= self.most


@dataclass(frozen=True)
class Skipped:
    """Work that could not be measured, because something is `Missing`. That is no failure."""

    work: str
    reason: str
    met: ClassVar[bool] = True


@dataclass(frozen=True)
class Failed:
    """Work that ended in an error."""

    work: str
    reason: str
    met: ClassVar[bool] = False


Row = Ratio | Bound | Skipped | Failed


class Bench:
    """What a suite is given: a scratch folder, new servers, and races."""

    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch = scratch
        """An empty folder, removed after the suite."""
        self.rounds = rounds
        self._servers = itertools.count()

    def server(self, *arguments: object) -> AbstractContextManager[Server]:
        """Run `tensorloft serve` on a new store, with checksums, tokens and fsync as always."""
        return serving(self.scratch / f"store{next(self._servers)}", *arguments)

    def race(
        self,
        *contestants: Contestant,
        rounds: int | None = None,
        warm_gib: float = 1,
        least_s: float = 0,
    ) -> list[Timing]:
        """Time each in turn, round after round, after a round that is not counted.

        The order turns from round to round, so that nobody always follows the same contestant.
        `warm_gib` is how much new memory the work needs. Brief work varies most, so more rounds
        follow until the counted ones have lasted `least_s`.
        """
        seconds: list[list[float]] = [[] for _ in contestants]
        order, rounds = list(zip(contestants, seconds, strict=True)), rounds or self.rounds
        gc.freeze()  # Or each collection would go through all that the suite has imported.
        try:
            for contestant in reversed(contestants):
                if contestant.most_rounds is None:
                    _time(contestant, warm_gib)
            enough_at = time.monotonic() + least_s
            for number in range(max(rounds, _MOST_ROUNDS)):
                if number >= rounds and time.monotonic() >= enough_at:
                    break
                for contestant, taken in order:
                    if len(taken) != contestant.most_rounds:
                        taken.append(_time(contestant, warm_gib))
                order.reverse()
        finally:
            gc.unfreeze()
        return [Timing(each.name, taken) for each, taken in zip(contestants, seconds, strict=True)]

    def growth(self, work: str, small: Contestant, tenfold: Contestant, warm_gib: float) -> Bound:
        """Return the row that says how many times as long ten times the work takes.

        The larger work takes seconds, so it is repeated only if its first time is near the bound.
        """
        one, ten = self.race(small, replace(tenfold, most_rounds=1), warm_gib=warm_gib)
        if ten.median_s > _CLEARLY_LINEAR * one.median_s:
            tenfold = replace(tenfold, most_rounds=self.rounds)
            one, ten = self.race(small, tenfold, warm_gib=warm_gib)
        return Bound(work, ten.median_s / one.median_s, _LINEAR, "times")


def _time(contestant: Contestant, warm_gib: float) -> float:
    contestant.prepare()
    os.sync()  # Or its first fsync would pay for what was written and deleted before it.
    gc.collect()
    warm_memory(contestant.warm_gib or warm_gib)
    started = contestant.clock()
    result = contestant.work()
    taken = contestant.clock() - started
    contestant.check(result)
    return taken


def warm_memory(gib: float) -> None:
    """Touch and free some memory, which the next work will then be given.

    On a virtual machine, memory that has lain free can take many times longer to touch than the
    work itself, and chance decides who gets it.
    """
    np.empty(int(gib * 2**30), np.uint8)[::4096] = 1


def median_rows(runs: Sequence[Sequence[Row]]) -> list[Row]:
    """Return each row of a suite from the run that gave its median result.

    If a run ended in an error, its rows are returned as they are.
    """
    if ended_early := [rows for rows in runs if any(isinstance(row, Failed) for row in rows)]:
        return list(ended_early[0])
    by_value = (
        sorted(same, key=lambda row: row.value if isinstance(row, Bound | Ratio) else 0)
        for same in zip(*runs, strict=True)
    )
    return [same[len(same) // 2] for same in by_value]


def fastest(timings: list[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing.median_s)


def peak_mb(pid: int | str = "self") -> float:
    """Return the most memory that a process has had resident. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
