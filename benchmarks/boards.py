"""What boards cost: memory, listing among many records, a first curve, and the HParams page."""

import random
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import psutil

from benchmarks import search
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row
from benchmarks.servers import Server, serving, wait_for
from benchmarks.tensorboards import Board, stock_tensorboard, write_scalars
from tensorloft import Loft
from tensorloft_server.boards.records import State
from tensorloft_server.boards.tables import board_experiments, boards
from tensorloft_server.storage import bulk
from tensorloft_server.storage.store import open_catalog

OPEN_BOARDS = 200
PAGE = 100
PAGES_TIMED = 5
OWNERS = WORKSPACES = 4
"""Their ids count from 1, and the last of each is rare."""
RARE = 110
"""How many records have the rare workspace, the rare owner, experiment 2, or are live."""
CURVE = [1 / 2 ** (step % 16) for step in range(1000)]
LISTINGS: dict[str, dict[str, Any]] = {
    "newest first": {"descending": True},
    "all workspaces, by description": {"all_workspaces": True, "sort_by": "description"},
    "one rare user's, by id": {"all_workspaces": True, "users": f"user{OWNERS}", "sort_by": "id"},
    "live ones": {"all_workspaces": True, "states": "running"},
    "one experiment's, by description": {"experiment_ids": 1, "sort_by": "description"},
    "one user's ended ones": {"all_workspaces": True, "users": "admin", "states": "terminated"},
}


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        shown = [_log_curve(loft)]
        yield _memory(server, loft, shown)
        logs = bench.scratch / "logs"
        write_scalars(logs / "a", ((step, "loss", value) for step, value in enumerate(CURVE)))
        shared, process, stock = bench.race(
            _first_curve(server, loft, shown, "shared"),
            _first_curve(server, loft, shown, "process"),
            _stock_first_curve(logs),
            warm_gib=0.3,
        )
        yield Ratio("Launch a shared board, to its first curve of 1,000 points", shared, stock)
        yield Ratio("The same in the process pool", process, stock)
        small, large = bench.race(*(hparams_page(server, loft, n) for n in (200, 2000)), warm_gib=0)
        work = f"The HParams page of 2,000 trials with {len(search.TAGS)} tags"
        yield Bound(work, large.median_s, 2, "s")
        yield Bound(f"{work}, against 200", large.median_s / small.median_s, 12, "times")
    with ExitStack() as stack:
        few, many = (_with_records(bench, stack, count) for count in (1000, 100_000))
        for name, options in LISTINGS.items():
            small, large = bench.race(
                _page(few, options), _page(many, options), warm_gib=0, least_s=0.7
            )
            work = f"List {PAGE} boards among 100,000, against 1,000: {name}"
            yield Bound(work, large.median_s / small.median_s, 2, "times")


def hparams_page(server: Server, loft: Loft, trial_count: int) -> Contestant:
    """Make that many trials, and ask for their first page as the tab does, sorted by a metric."""
    name = f"sweep{trial_count}"
    search.fill(server, loft, name, trial_count, search.STEPS)
    board = Board.on(server, loft.boards.launch([loft.experiment(name).id]))
    endless = {"minValue": "-Infinity", "maxValue": "Infinity"}

    def work() -> Any:
        metrics = [each["name"] for each in board.hparams("experiment", {})["metricInfos"]]
        columns = [{"metric": each, "filterInterval": endless} for each in metrics]
        columns[0]["order"] = "ORDER_ASC"
        wanted = {"allowedStatuses": ["STATUS_UNKNOWN"], "colParams": columns, "sliceSize": PAGE}
        return board.hparams("session_groups", wanted)

    def check(page: Any) -> None:
        values = [[m["value"] for m in each["metricValues"]] for each in page["sessionGroups"]]
        assert page["totalSize"] == trial_count
        assert [len(each) for each in values] == [len(search.TAGS)] * PAGE
        assert values == sorted(values)

    return Contestant(name, work, check)


def _log_curve(loft: Loft) -> int:
    """Log `CURVE`, and return the id of its experiment."""
    with loft.trial("sweep", "a") as trial:
        for step, value in enumerate(CURVE):
            trial.log({"loss": value}, step=step)
    return loft.experiment("sweep").id


def _curve(board: Board) -> list[float]:
    return [value for _, _, value in board.scalars("a", "loss")]


def _memory(server: Server, loft: Loft, shown: list[int]) -> Bound:
    def resident_mb_with(more_boards: int) -> float:
        for _ in range(more_boards):
            board = Board.on(server, loft.boards.launch(shown))
            assert board.get("")
            assert _curve(board) == CURVE
        process = psutil.Process(server.pid)
        return sum(each.memory_info().rss for each in (process, *process.children())) / 1e6

    one = resident_mb_with(1)
    each_mb = (resident_mb_with(OPEN_BOARDS) - one) / OPEN_BOARDS
    return Bound(
        f"Server and worker memory for each of {OPEN_BOARDS} more boards", each_mb, 1, "MB"
    )


def _first_curve(server: Server, loft: Loft, shown: list[int], pool: str) -> Contestant:
    def work() -> tuple[str, list[float]]:
        board = loft.boards.launch(shown, pool=pool)
        return board.id, _curve(Board.on(server, board))

    def check(result: tuple[str, list[float]]) -> None:
        loft.boards.kill(result[0])
        assert result[1] == CURVE

    return Contestant("tensorloft", work, check)


def _stock_first_curve(logs: Path) -> Contestant:
    running = ExitStack()

    def work() -> None:
        board = running.enter_context(stock_tensorboard(logs))
        wait_for(lambda: _curve(board), "a curve")

    return Contestant("TensorBoard (Rust loader)", work, lambda _: running.close())


def _with_records(bench: Bench, stack: ExitStack, count: int) -> Loft:
    """Connect to a new server that has the records of `count` boards."""
    with bench.server() as server, server.connect() as loft:
        for number in range(2, OWNERS + 1):
            loft.access.add_user(f"user{number}")
        for number in range(2, WORKSPACES + 1):
            loft.access.add_workspace(f"workspace{number}")
        loft.boards.kill(loft.boards.launch([_log_curve(loft)], wait=False).id)
    _copy_record(server.data, count - 1)
    return stack.enter_context(stack.enter_context(serving(server.data)).connect())


def _copy_record(data: Path, count: int) -> None:
    """Add varied copies of a stopped server's one board. Launching as many would take minutes."""
    chance = random.Random(count)
    in_rare_workspace, of_rare_owner, on_rare_experiment, live = (
        set(chance.sample(range(count), RARE)) for _ in range(4)
    )
    with closing(open_catalog(data, None)) as catalog, catalog.write() as connection:
        original = connection.execute(boards.select()).one()._asdict()
        copies, links = [], []
        for n in range(count):
            experiment_id = 2 if n in on_rare_experiment else 1
            copy = original | {
                "id": str(uuid.UUID(int=chance.getrandbits(128))),
                "request_id": None,
                "started_us": original["started_us"] - chance.randrange(count // 2),
                "description": f"{chance.choice('aBé')} {chance.randrange(count // 2)}",
                "experiment_ids_json": f"[{experiment_id}]",
                "workspace_id": _pick(chance, WORKSPACES, n in in_rare_workspace),
                "user_id": _pick(chance, OWNERS, n in of_rare_owner),
                "state": State.RUNNING if n in live else State.TERMINATED,
            }
            copies.append(copy)
            link = copy | {"experiment_id": experiment_id}
            links.append({name: link[name] for name in board_experiments.c.keys()})  # noqa: SIM118
        bulk.insert(connection, boards, bulk.columns_of(copies))
        bulk.insert(connection, board_experiments, bulk.columns_of(links))


def _pick(chance: random.Random, last_id: int, is_rare: bool) -> int:
    return last_id if is_rare else chance.randrange(1, last_id)


def _page(loft: Loft, options: dict[str, Any]) -> Contestant:
    def check(pages: list[list[Any]]) -> None:
        assert all(len(page) == PAGE for page in pages)

    return Contestant(
        "tensorloft",
        lambda: [loft.boards.list(limit=PAGE, **options) for _ in range(PAGES_TIMED)],
        check,
    )
