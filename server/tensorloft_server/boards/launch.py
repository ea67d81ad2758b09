"""A request for a board, and the checks that turn it into a record."""

import json
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final, Self

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound, QuotaExceeded
from tensorloft._core.limits import BOARD_SOURCES, KEY_BYTES
from tensorloft._core.names import check_name, utf8
from tensorloft._core.settings import Settings
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.boards.records import LIVE_STATES, SHARED_POOL, Board, State
from tensorloft_server.boards.repository import RECORDS, BoardTransaction, decode
from tensorloft_server.boards.tables import board_experiments, boards
from tensorloft_server.runs.service import Runs
from tensorloft_server.storage.schema import now_us

DEFAULT_PRIORITY: Final = 42
YEAR_S: Final = 365 * 86400
_DESCRIPTION_CHARACTERS: Final = 100
_BY_REQUEST: Final = RECORDS.where(
    boards.c.user_id == sa.bindparam("user_id"), boards.c.request_id == sa.bindparam("request_id")
)
# TensorBoard's other flags choose files and ports, or tune a loader that is not used here.
_ARGUMENT_VALUES: Final = {
    "--samples_per_plugin": (
        re.compile(r" *\w+ *= *\d{1,9} *(, *\w+ *= *\d{1,9} *)*", re.ASCII),
        "scalars=5000,images=0",
    ),
    "--window_title": (re.compile(r"[^\x00-\x1f]*"), "Sweep"),
}


@dataclass(frozen=True)
class Launch:
    """A request for a board.

    The board shows every trial of `experiment_ids`, and `trial_ids` as well.
    """

    experiment_ids: Sequence[int] = ()
    trial_ids: Sequence[int] = ()
    pool: str = ""
    description: str = ""
    idle_timeout_s: float | None = None
    """None is the pool's default, and 0 is never."""
    priority: int | None = None
    arguments: Sequence[str] = ()
    request_id: str = ""
    matrix_version_id: int | None = None
    """With `matrix_leaf`, one matrix for its projector, which the caller is known to see."""
    matrix_leaf: int | None = None

    @classmethod
    def like(cls, board: Board, request_id: str = "") -> Self:
        return cls(
            board.experiment_ids,
            board.trial_ids,
            board.pool,
            board.description,
            board.idle_timeout_s,
            board.priority,
            board.arguments,
            request_id,
            board.matrix_version_id,
            board.matrix_leaf,
        )


class Launcher:
    """Checks a launch against the pools, the runs and the quotas."""

    def __init__(self, settings: Settings, runs: Runs, pools: Collection[str]) -> None:
        self._settings = settings
        self._runs = runs
        self._pools = pools

    def draft(self, caller: Caller, launch: Launch) -> tuple[Board, set[int]]:
        """Return the QUEUED record that `launch` asks for, and the experiments that it touches."""
        workspace_id = caller.require(Role.EDITOR)
        pool = launch.pool.strip().lower() or SHARED_POOL
        if pool not in self._pools:
            raise InvalidInput(
                f"this server has no pool {launch.pool[:80]!r}; choose {' or '.join(self._pools)}"
            )
        if launch.arguments and pool == SHARED_POOL:
            raise InvalidInput(
                "boards in the shared pool all use the same TensorBoard process, so they take no "
                "arguments; launch this board in the process pool"
            )
        experiment_ids = tuple(dict.fromkeys(launch.experiment_ids))
        trial_ids = tuple(dict.fromkeys(launch.trial_ids))
        if not (experiment_ids or trial_ids or launch.matrix_version_id):
            raise InvalidInput("a board needs something to show; pass experiment ids or trial ids")
        names, shown_experiment_ids = self._sources(caller, experiment_ids, trial_ids)
        description = launch.description.strip() or shortened(", ".join(names))
        board = Board(
            id=str(uuid.uuid4()),
            job_id=str(uuid.uuid4()),
            workspace_id=workspace_id,
            user_id=caller.user_id,
            username=caller.username,
            display_name=caller.display_name,
            description=check_name(description, "board"),
            experiment_ids=experiment_ids,
            trial_ids=trial_ids,
            pool=pool,
            arguments=_allowed_arguments(launch.arguments),
            priority=check_priority(
                DEFAULT_PRIORITY if launch.priority is None else launch.priority
            ),
            idle_timeout_us=self._idle_timeout_us(pool, launch.idle_timeout_s),
            state=State.QUEUED,
            exit_status="",
            started_us=now_us(),
            matrix_version_id=launch.matrix_version_id,
            matrix_leaf=launch.matrix_leaf,
        )
        return board, shown_experiment_ids

    def check_quota(self, change: BoardTransaction, board: Board) -> None:
        shared, settings = board.pool == SHARED_POOL, self._settings
        most = settings.shared_boards_per_user if shared else settings.dedicated_boards_per_user
        pools = [each for each in self._pools if (each == SHARED_POOL) == shared]
        live = change.connection.scalar(
            sa.select(sa.func.count()).where(
                boards.c.pool.in_(pools),
                boards.c.state.in_(LIVE_STATES),
                boards.c.user_id + 0 == board.user_id,  # Not by the index of all their records.
            )
        )
        if (live or 0) >= most:
            kind = "shared" if shared else "dedicated"
            raise QuotaExceeded(
                f"the user {board.username} is at the limit of {most:,} live {kind} boards; kill a "
                "board, or ask an admin to start the server with a larger "
                f"--{kind}-boards-per-user"
            )

    def _sources(
        self, caller: Caller, experiment_ids: Sequence[int], trial_ids: Sequence[int]
    ) -> tuple[list[str], set[int]]:
        BOARD_SOURCES.check(len(experiment_ids) + len(trial_ids), "the board")
        names = []
        for experiment_id in experiment_ids:
            experiment = self._runs.experiment(caller, experiment_id)
            if experiment.workspace_id != caller.workspace_id:
                raise NotFound(
                    f"experiment {experiment_id} is in workspace {experiment.workspace_id}, not in "
                    f"workspace {caller.workspace_id}; launch the board in the experiment's "
                    "workspace"
                )
            names.append(experiment.name)
        possible = [each for each in trial_ids if 0 < each < 2**31]
        trials = self._runs.trials_of(caller.workspace_id, (), possible) if possible else []
        if missing := set(trial_ids).difference(trial.id for trial in trials):
            raise NotFound(
                f"workspace {caller.workspace_id} has no trial with id {min(missing)}; see "
                "`tensorloft trial list`"
            )
        names += [f"{trial.experiment_name}/{trial.name}" for trial in trials]
        return names, {*experiment_ids, *(trial.experiment_id for trial in trials)}

    def _idle_timeout_us(self, pool: str, timeout_s: float | None) -> int:
        if timeout_s is None:
            timeout_s = 0 if pool == SHARED_POOL else self._settings.board_idle_timeout_s
        if not 0 <= timeout_s <= YEAR_S:
            raise InvalidInput(
                f"the idle timeout is {timeout_s} s; pass a positive time of at most a year, or 0 "
                "for no timeout"
            )
        return max(round(timeout_s * 1e6), 1) if timeout_s else 0


def check_priority(priority: int) -> int:
    if not 1 <= priority <= 99:
        raise InvalidInput(f"the priority is {priority}; pass a number from 1 (first) to 99 (last)")
    return priority


def find_earlier_launch(
    change: BoardTransaction, board: Board, request_id: str | None
) -> Board | None:
    """Return the board that an earlier try of this request made."""
    key = {"user_id": board.user_id, "request_id": request_id}
    row = change.connection.execute(_BY_REQUEST, key).first() if request_id else None
    earlier = decode(row) if row else None
    if earlier and Launch.like(earlier) != Launch.like(board):
        raise InvalidInput(
            f"request id {request_id!r} was already used to launch a different board; use a new "
            "request id"
        )
    return earlier


def find_on_matrix(change: BoardTransaction, wanted: Launch, user_id: int | None) -> Board | None:
    """Return a board on that matrix: the user's own, live or asleep, or with None any live one."""
    query = RECORDS.where(
        boards.c.matrix_version_id == wanted.matrix_version_id,
        boards.c.matrix_leaf == wanted.matrix_leaf,
    )
    for board in map(decode, change.connection.execute(query).all()):
        if user_id in (None, board.user_id) and (board.live or (user_id and board.asleep)):
            return board
    return None


def insert(
    change: BoardTransaction,
    board: Board,
    shown_experiment_ids: Collection[int],
    request_id: str | None,
) -> None:
    row = {name: value for name, value in vars(board).items() if name in boards.c}
    for name in "experiment_ids", "trial_ids", "arguments":
        row[f"{name}_json"] = json.dumps(getattr(board, name))
    change.connection.execute(boards.insert(), {**row, "request_id": request_id})
    keys = {"id": board.id, "started_us": board.started_us, "description": board.description}
    if shown := [{"experiment_id": each, **keys} for each in shown_experiment_ids]:
        change.connection.execute(board_experiments.insert(), shown)
    change.add_log_line(
        board, f"launched by {board.username} in the {board.pool} pool", state=board.state
    )


def shortened(text: str) -> str:
    if len(text) <= _DESCRIPTION_CHARACTERS:
        return text
    return text[: _DESCRIPTION_CHARACTERS - 3] + "..."


def _allowed_arguments(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return each flag once, as `--flag=value`, so that no value can be read as a flag."""
    KEY_BYTES.check(len(utf8("".join(arguments), "an argument")), "the list of arguments")
    values, rest = {}, iter(arguments)
    for argument in rest:
        flag, *joined = re.split(r"[= ]", argument.strip(), maxsplit=1)
        if flag not in _ARGUMENT_VALUES:
            raise InvalidInput(
                f"the TensorBoard argument {flag!r} is not allowed; the allowed arguments are "
                + " and ".join(_ARGUMENT_VALUES)
            )
        value = joined[0] if joined else next(rest, None)
        pattern, example = _ARGUMENT_VALUES[flag]
        if value is None or not pattern.fullmatch(value):
            raise InvalidInput(f"{flag} needs a value like {example!r}, but got {value!r}")
        values[flag] = value.strip() if flag == "--window_title" else value.replace(" ", "").lower()
    return tuple(f"{flag}={value}" for flag, value in values.items())
