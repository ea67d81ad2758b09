"""What boards cost: memory, listing among many records, and the way to a first curve."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row
from tensorloft import Loft
from tensorloft_server.storage.store import open_catalog
from tests.server.boards.crowd import OWNERS, add_crowd
from tests.server.boards.visits import curve, log_experiment, visit
from tests.support import events
from tests.support.server import ServerProcess, wait_for

OPEN_BOARDS = 200
PAGE = 100
PAGES_TIMED = 20
CURVE = [1 / 2 ** (step % 16) for step in range(1000)]
LISTINGS: dict[str, dict[str, Any]] = {
    "newest first": {"descending": True},
    "all workspaces, by description": {"all_workspaces": True, "sort_by": "description"},
    "one rare user's, by id": {"all_workspaces": True, "users": f"crowd-{OWNERS}", "sort_by": "id"},
    "live ones": {"all_workspaces": True, "states": "running"},
    "one experiment's, by description": {"experiment_ids": 1, "sort_by": "description"},
    "one user's ended ones": {"all_workspaces": True, "users": "admin", "states": "terminated"},
}


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        shown = [log_experiment(loft, trials=["a"], values=CURVE).id]
        yield _memory(server, loft, shown)
        logs = bench.scratch / "logs"
        events.append(logs / "a", events.curve(enumerate(CURVE)))
        shared, process, stock = bench.race(
            _first_curve(server, loft, shown, "shared"),
            _first_curve(server, loft, shown, "process"),
            _stock_first_curve(logs),
        )
        yield Ratio("Launch a shared board, to its first curve of 1,000 points", shared, stock)
        yield Ratio("The same in the process pool", process, stock)
    with ExitStack() as stack:
        few, many = (_crowded(bench, stack, count) for count in (1000, 100_000))
        for name, options in LISTINGS.items():
            small, large = bench.race(_page(few, options), _page(many, options))
            work = f"List {PAGE} boards among 100,000, against 1,000: {name}"
            yield Bound(work, large.median_s / small.median_s, 2, "times")


def _memory(server: ServerProcess, loft: Loft, shown: list[int]) -> Bound:
    def resident_mb_with(more_boards: int) -> float:
        for _ in range(more_boards):
            board = loft.boards.launch(shown)
            assert visit(server, board).status == 200
            assert curve(server, board) == CURVE
        process = psutil.Process(server.process.pid)
        return sum(each.memory_info().rss for each in (process, *process.children())) / 1e6

    one = resident_mb_with(1)
    each_mb = (resident_mb_with(OPEN_BOARDS) - one) / OPEN_BOARDS
    return Bound(
        f"Server and worker memory for each of {OPEN_BOARDS} more boards", each_mb, 1, "MB"
    )


def _first_curve(server: ServerProcess, loft: Loft, shown: list[int], pool: str) -> Contestant:
    def work() -> tuple[str, list[float]]:
        board = loft.boards.launch(shown, pool=pool)
        return board.id, curve(server, board)

    def check(result: tuple[str, list[float]]) -> None:
        loft.boards.kill(result[0])
        assert result[1] == CURVE

    return Contestant("tensorloft", work, check)


def _stock_first_curve(logs: Path) -> Contestant:
    running = ExitStack()

    def work() -> None:
        board = running.enter_context(events.stock_tensorboard(logs))
        wait_for(lambda: board.get("plugin/scalars/scalars", run="a", tag="loss")[0] == 200)

    return Contestant("TensorBoard (Rust loader)", work, lambda _: running.close())


def _crowded(bench: Bench, stack: ExitStack, count: int) -> Loft:
    server = stack.enter_context(bench.server())
    server.stop()
    catalog = open_catalog(server.data, None)
    add_crowd(catalog, count)
    catalog.close()
    return stack.enter_context(server.start().connect())


def _page(loft: Loft, options: dict[str, Any]) -> Contestant:
    def check(pages: list[list[Any]]) -> None:
        assert all(len(page) == PAGE for page in pages)

    return Contestant(
        "tensorloft",
        lambda: [loft.boards.list(limit=PAGE, **options) for _ in range(PAGES_TIMED)],
        check,
    )
