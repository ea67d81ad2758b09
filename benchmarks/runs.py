"""Ingest, a board's first curves and `trial.log`, beside TensorBoard and tensorboardX."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row, fastest, peak_mb
from benchmarks.servers import Server, wait_for
from benchmarks.tensorboards import Board, stock_tensorboard, write_scalars
from tensorloft import Experiment, Loft

RUNS = [f"run{number:02}" for number in range(20)]
TAGS = ["loss", "accuracy", "lr", "grad_norm", "tokens_per_s"]
STEPS = 20_000
LOGGED = 20_000

Wait = Callable[[Board, float], None]
"""Returns once the board has given every curve's last point, or raises after so many seconds."""


def run(bench: Bench) -> Iterator[Row]:
    logs, tenfold, last_points = (bench.scratch / name for name in ("logs", "tenfold", "last"))
    _write_logs(logs, tenfold)
    for name in RUNS:
        write_scalars(last_points / name, [(STEPS - 1, TAGS[0], 1.0)])
    with bench.server() as server, server.connect() as loft:
        shown = loft.sync(logs, "shown")
        ingest, *stocks = bench.race(
            _ingest(loft, logs, len(RUNS)),
            *(_stock(logs, wait) for wait in (_curves_in_turn, _time_series_tab, _scalars_tab)),
            warm_gib=0.3,
        )
        stock = fastest(stocks)
        yield Ratio("Ingest 2,000,000 scalars, durable", ingest, stock, target=1, aim=3)
        with stock_tensorboard(logs) as board:
            _curves_in_turn(board, 600)
            time_series, scalars, in_turn, bare, loaded = bench.race(
                _board(server, loft, shown, _time_series_tab),
                _board(server, loft, shown, _scalars_tab),
                _board(server, loft, shown, _curves_in_turn),
                replace(
                    _board(server, loft, loft.sync(last_points, "last"), _curves_in_turn),
                    name="The same, with one point in each curve",
                ),
                Contestant(
                    "TensorBoard, already loaded", lambda: _curves_in_turn(board, 0), lambda _: None
                ),
                warm_gib=0,
                least_s=8,
            )
        work = "Launch a board on them, to one curve of each run"
        yield Ratio(f"{work}, as the Time Series tab asks", time_series, stock, target=10, aim=30)
        yield Ratio(f"{work}, as the Scalars tab asks", scalars, stock, target=10, aim=30)
        yield Ratio(f"{work}, a request each", in_turn, bare, target=0.6, aim=1)
        yield Ratio(f"{work}, a request each", in_turn, stock, aim=10)
        yield Ratio(f"{work}, a request each", in_turn, loaded, target=1)
        ours, peer = bench.race(_log(loft), _add_scalar(bench.scratch / "written"), warm_gib=0.1)
        yield Ratio(f"`trial.log`, {LOGGED:,} calls, time in the caller", ours, peer, 3, 10)
        small, large = _ingest(loft, logs, len(RUNS)), _ingest(loft, tenfold, 10 * len(RUNS))
        work = "Ingest 20,000,000 scalars, against 2,000,000"
        yield bench.growth(work, small, replace(large, warm_gib=1), 0.2)
        yield Bound("The server's peak memory meanwhile", peak_mb(server.pid), 500, "MB")


def _write_logs(logs: Path, tenfold: Path) -> None:
    """Write one event file, and link it into every run. Nothing stores equal points only once."""
    curves = np.random.default_rng(0).random((STEPS, len(TAGS))).tolist()
    points = [
        (step, tag, value)
        for step, values in enumerate(curves)
        for tag, value in zip(TAGS, values, strict=True)
    ]
    path = write_scalars(logs / RUNS[0], points)
    copies = [tenfold / f"{name}-{copy}" for name in RUNS for copy in range(10)]
    for folder in *(logs / name for name in RUNS[1:]), *copies:
        folder.mkdir(parents=True)
        os.link(path, folder / path.name)


def _ingest(loft: Loft, logs: Path, runs: int) -> Contestant:
    def check(experiment: Experiment) -> None:
        counts = [each.point_count for each in loft.series(experiment.name)]
        assert counts == [STEPS] * runs * len(TAGS)
        curve = loft.scalars(experiment.name, experiment.trials[-1].name, TAGS[-1])
        assert curve.steps.tolist() == list(range(STEPS))

    # Nothing is deleted, so each round writes to new pages of the database.
    names = (f"{logs.name}-{number}" for number in itertools.count())
    return Contestant("tensorloft", lambda: loft.sync(logs, next(names)), check)


def _curves_in_turn(board: Board, timeout_s: float) -> None:
    """As a script may ask. Each request crosses the proxy and the worker, whatever it returns."""

    def is_complete(run_name: str) -> bool:
        return [step for _, step, _ in board.scalars(run_name, TAGS[0])[-1:]] == [STEPS - 1]

    for name in RUNS:
        wait_for(partial(is_complete, name), "a complete curve", timeout_s)


def _scalars_tab(board: Board, timeout_s: float) -> None:
    """That tab asks for a tag's curves in one request, for up to 64 runs."""

    def are_complete() -> bool:
        body = board.post("data/plugin/scalars/scalars_multirun", tag=[TAGS[0]], runs=RUNS)
        curves = json.loads(body or "{}").values()
        return [each[-1][1] for each in curves if each] == [STEPS - 1] * len(RUNS)

    wait_for(are_complete, "complete curves", timeout_s)


def _time_series_tab(board: Board, timeout_s: float) -> None:
    """A board opens on that tab."""
    wanted = json.dumps([{"plugin": "scalars", "tag": TAGS[0]}])

    def are_complete() -> bool:
        body = board.get("data/plugin/timeseries/timeSeries", requests=wanted)
        curves = json.loads(body)[0].get("runToSeries", {}) if body else {}
        return [each[-1]["step"] for each in curves.values()] == [STEPS - 1] * len(RUNS)

    wait_for(are_complete, "complete curves", timeout_s)


def _board(server: Server, loft: Loft, shown: Experiment, wait: Wait) -> Contestant:
    """It is given no second try: its first answer must be complete."""
    return Contestant(
        "tensorloft",
        lambda: wait(Board.on(server, loft.boards.launch([shown.id])), 0),
        lambda _: None,
    )


def _stock(logs: Path, wait: Wait) -> Contestant:
    running = ExitStack()
    return Contestant(
        "TensorBoard (Rust loader)",
        lambda: wait(running.enter_context(stock_tensorboard(logs)), 600),
        lambda _: running.close(),
    )


def _log(loft: Loft) -> Contestant:
    trials = []

    def work() -> None:
        trial = trials[-1]
        for step in range(LOGGED):
            trial.log({"loss": 1 / (step + 1)}, step=step)

    def check(_: None) -> None:
        trials[-1].close()
        assert len(loft.scalars("logged", trials[-1].name, "loss")) == LOGGED

    def prepare() -> None:
        trials.append(loft.trial("logged", f"trial{len(trials)}"))

    return Contestant("tensorloft", work, check, prepare)


def _add_scalar(folder: Path) -> Contestant:
    writers = []

    def work() -> None:
        writer = writers[-1]
        for step in range(LOGGED):
            writer.add_scalar("loss", 1 / (step + 1), step)

    def check(_: None) -> None:
        writers[-1].close()
        (path,) = Path(writers[-1].logdir).iterdir()
        assert path.read_bytes().count(b"\n\x04loss\x15") == LOGGED

    def prepare() -> None:
        # With its default queue of 10, the caller would wait for the writing thread.
        writers.append(SummaryWriter(str(folder / str(len(writers))), max_queue=2 * LOGGED))

    return Contestant("tensorboardX", work, check, prepare)
