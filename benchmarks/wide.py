"""Runs with tens of thousands of tags: logging, syncing, reading and forking them.

The values are random float64, which no narrower type holds. Each event has its own time.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.databases import Database, databases
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row, peak_mb
from benchmarks.servers import Server, wait_for
from benchmarks.stalls import beside
from benchmarks.tensorboards import stock_tensorboard
from tensorloft import Loft, Trial
from tensorloft_server.storage.catalog import Catalog

TAGS: Final = 20_000
STEPS: Final = 40
LONG_STEPS: Final = 500
CURVE_STEPS: Final = 5000
FORKED_STEPS: Final = 100
_STEPS_A_VACUUM: Final = 50

_names = (f"trial{number}" for number in itertools.count())


def run(bench: Bench) -> Iterator[Row]:
    logs = bench.scratch / "logs"
    _write_events(logs / "run")
    for database in databases(bench):
        for row in _rows(bench, database, logs):
            yield replace(row, work=row.work + database.suffix)


def _rows(bench: Bench, database: Database, logs: Path) -> Iterator[Row]:
    with database.server(bench) as (server, url), server.connect() as loft:
        yield from _growth(bench, server, loft)
        yield from _beside_tensorboard(bench, loft, logs)
        yield from _later_steps(bench, loft, url)
        yield _reading(bench, loft)
        yield from _forks(bench, server, loft)
    with database.server(bench) as (server, url), server.connect() as loft:
        yield from _long_run(server, loft, url)


class _Steps:
    """The values that a run of some width logs, which come round every few steps."""

    def __init__(self, tag_count: int) -> None:
        self.tags = [
            f"layers/{each // 20}/attention/metric_{each % 20}" for each in range(tag_count)
        ]
        values = np.random.default_rng(0).random((7, tag_count)).tolist()
        self._rows = [dict(zip(self.tags, each, strict=True)) for each in values]

    def at(self, step: int) -> dict[str, float]:
        return self._rows[step % len(self._rows)]

    def log(self, trial: Trial, steps: Sequence[int], flush: bool = True) -> None:
        for step in steps:
            trial.log(self.at(step), step)
            if flush:
                trial.flush()

    def check(self, loft: Loft, name: str, step_count: int) -> None:
        for tag in self.tags[0], self.tags[-1]:
            expected = [self.at(step)[tag] for step in range(step_count)]
            assert loft.scalars("wide", name, tag).values.tolist() == expected


def _logging(loft: Loft, tag_count: int, most_rounds: int | None = None) -> Contestant:
    steps = _Steps(tag_count)

    def work() -> str:
        with loft.trial("wide", next(_names)) as trial:
            steps.log(trial, range(STEPS))
        return trial.name

    return Contestant(
        "tensorloft", work, lambda name: steps.check(loft, name, STEPS), most_rounds=most_rounds
    )


def _growth(bench: Bench, server: Server, loft: Loft) -> Iterator[Row]:
    racers = _logging(loft, 10_000), _logging(loft, 100_000, most_rounds=2)
    small, large = bench.race(*racers, rounds=min(bench.rounds, 3), warm_gib=0.5)
    work = f"Log 100,000 tags for {STEPS} steps ({large}), against 10,000 ({small})"
    yield Bound(work, large.median_s / small.median_s, 12, "times")
    yield Bound("The server's peak memory meanwhile", peak_mb(server.pid), 500, "MB")


def _beside_tensorboard(bench: Bench, loft: Loft, logs: Path) -> Iterator[Row]:
    last_tag, running = _Steps(TAGS).tags[-1], ExitStack()

    def sync() -> str:
        return loft.sync(logs, next(_names)).name

    def check_synced(name: str) -> None:
        assert loft.scalars(name, "run", last_tag).steps.tolist() == list(range(STEPS))

    def load() -> None:
        board = running.enter_context(stock_tensorboard(logs))
        wait_for(lambda: len(board.scalars("run", last_tag)) == STEPS, "a complete curve")

    logged, synced, stock = bench.race(
        _logging(loft, TAGS, most_rounds=3),
        Contestant("tensorloft", sync, check_synced, most_rounds=3),
        Contestant("TensorBoard (Rust loader)", load, lambda _: running.close(), most_rounds=3),
        rounds=min(bench.rounds, 3),
        warm_gib=0.5,
    )
    yield Ratio(f"Log {TAGS:,} tags for {STEPS} steps, flushing each", logged, stock, 0.5, 2)
    yield Ratio("Sync the same from an event file", synced, stock, 1, 3)


def _later_steps(bench: Bench, loft: Loft, url: str) -> Iterator[Row]:
    steps, numbers = _Steps(TAGS), itertools.count()
    row = np.array(list(steps.at(0).values())).tobytes()
    with (
        closing(Catalog(url)) as catalog,
        loft.trial("wide", next(_names)) as trial,
        loft.trial("wide", next(_names)) as narrow,
    ):
        # The driver alone writes the row, to the same database with the same settings.
        with catalog.write() as connection:
            connection.exec_driver_sql("CREATE TABLE bare_rows (data BYTEA)")
            driver: Any = connection.connection.driver_connection
        statement = f"INSERT INTO bare_rows VALUES ({'?' if catalog.is_sqlite else '%b'})"

        def insert() -> None:
            driver.execute(statement, [row])
            driver.commit()

        ours, one_tag, peer = bench.race(
            Contestant("tensorloft", lambda: steps.log(trial, [next(numbers)]), lambda _: None),
            Contestant("A step of one tag", lambda: _flush_one(narrow), lambda _: None),
            Contestant("One synced row of its values", insert, lambda _: None),
            rounds=32,
            warm_gib=0,
        )
    steps.check(loft, trial.name, next(numbers))
    # What a flush costs at any width is most of a step, and on a fast disk it is many synced rows.
    yield Ratio("A later step of that run", ours, one_tag, target=0.4, aim=1)
    yield Ratio("A later step of that run", ours, peer, aim=1 / 4)
    means = (replace(each, seconds=[float(np.mean(each.seconds))]) for each in (ours, peer))
    yield Ratio("The mean step, with those that wait for a merge", *means)


def _flush_one(trial: Trial) -> None:
    trial.log({"loss": 0.5})
    trial.flush()


def _reading(bench: Bench, loft: Loft) -> Row:
    def reader(tag_count: int) -> Contestant:
        steps = _Steps(tag_count)
        trial, tag = loft.trial("wide", next(_names)), steps.tags[tag_count // 2]
        for start in range(0, CURVE_STEPS, 20):
            steps.log(trial, range(start, start + 20), flush=False)
            trial.flush()
        trial.close()
        steps.check(loft, trial.name, CURVE_STEPS)
        return Contestant(trial.name, lambda: loft.scalars("wide", trial.name, tag), len)

    wide, narrow = bench.race(reader(2000), reader(5), rounds=21, warm_gib=0)
    work = f"Read a curve of {CURVE_STEPS:,} steps among 2,000 tags ({wide}), against 5 ({narrow})"
    return Bound(work, wide.median_s / narrow.median_s, 3, "times", aim=1)


def _forks(bench: Bench, server: Server, loft: Loft) -> Iterator[Row]:
    def forking(tag_count: int) -> Contestant:
        steps = _Steps(tag_count)
        with loft.trial("wide", next(_names)) as parent:
            steps.log(parent, range(FORKED_STEPS), flush=False)
            version = parent.save(np.ones(4), FORKED_STEPS - 1)

        def work() -> Trial:
            fork = loft.trial("wide", next(_names))
            fork.resume(version=version)
            fork.flush()
            return fork

        def check(fork: Trial) -> None:
            steps.check(loft, fork.name, FORKED_STEPS)
            fork.close()

        return Contestant(str(tag_count), work, check)

    racers = forking(800), forking(8000)
    small, large = bench.race(*racers, rounds=min(bench.rounds, 2), warm_gib=0.25)
    work = f"Fork {FORKED_STEPS} steps of 8,000 tags ({large}), against 800 ({small})"
    yield Bound(work, large.median_s / small.median_s, 12, "times", aim=1)
    yield beside(server, "that fork", lambda: racers[1].check(racers[1].work()))


def _long_run(server: Server, loft: Loft, url: str) -> Iterator[Row]:
    steps, trial = _Steps(TAGS), loft.trial("wide", "long")
    with closing(Catalog(url)) as catalog:
        before_bytes = catalog.size_bytes()

        def train() -> None:
            for start in range(0, LONG_STEPS, _STEPS_A_VACUUM):
                steps.log(trial, range(start, start + _STEPS_A_VACUUM))
                if not catalog.is_sqlite:  # Autovacuum's minute is that many steps of a real run.
                    catalog.shrink()
                if start + 2 * _STEPS_A_VACUUM == LONG_STEPS:
                    trial.save(np.ones(4), start + _STEPS_A_VACUUM - 1)
            trial.close()

        yield beside(server, f"a run of {TAGS:,} tags", train)
        size_bytes = catalog.size_bytes() - before_bytes
    steps.check(loft, "long", LONG_STEPS)
    work = f"The catalog's bytes a point, over {LONG_STEPS} steps of it"
    yield Bound(work, size_bytes / (TAGS * LONG_STEPS), 12, "bytes", aim=8)

    def resume_and_list() -> None:
        with loft.trial("wide", "long") as again:
            _, step = again.resume()
            steps.log(again, [step + 1])
            [summary] = loft.summary("wide")
        assert [each.count for each in summary.scalars.values()] == [step + 2] * TAGS

    yield beside(server, "recomputing its summaries after a resume", resume_and_list)


def _write_events(run: Path) -> None:
    """Write an event for each point, as PyTorch does, without protobuf's time for each."""
    steps = _Steps(TAGS)
    values = ({"value": [{"tag": tag, "simple_value": 1}]} for tag in steps.tags)
    heads = [Event(summary=each).SerializeToString()[:-4] for each in values]
    run.mkdir(parents=True)
    with (run / "events.out.tfevents.0.host").open("wb") as file:
        for step in range(STEPS):
            stepped = Event(step=step).SerializeToString()
            for at, (head, value) in enumerate(zip(heads, steps.at(step).values(), strict=True)):
                timed = struct.pack("<Bd", 9, 1.7e9 + step + at / 1e5)
                event = timed + stepped + head + struct.pack("<f", value)
                length = struct.pack("<Q", len(event))
                file.write(length + _masked_crc(length) + event + _masked_crc(event))


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
