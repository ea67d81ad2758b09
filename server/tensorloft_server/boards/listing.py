"""Finding records: filters, orders and pages."""

import enum
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import BOARD_FILTER_VALUES
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.names import folded
from tensorloft_server.access.tables import users
from tensorloft_server.boards.records import Board, State
from tensorloft_server.boards.repository import RECORDS, decode
from tensorloft_server.boards.tables import board_experiments, boards
from tensorloft_server.storage import paging


class SortKey(enum.Enum):
    """What boards can be sorted by.

    Each names a column and a field of `Board`. Ties go by id.
    """

    START_TIME = "started_us"
    DESCRIPTION = "description"
    ID = "id"
    WORKSPACE = "workspace_id"


@dataclass(frozen=True)
class Order:
    """How a listing of boards is sorted."""

    key: SortKey = SortKey.START_TIME
    descending: bool = False

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys([self.key.value, "id"]))


@dataclass(frozen=True)
class BoardFilter:
    """Which boards a listing selects.

    A record must pass each part that is set, and passes a collection by matching any value.
    """

    workspace_ids: Collection[int] = ()
    """By default, the call's workspace."""
    all_workspaces: bool = False
    """With no `workspace_ids`: all that the caller can see."""
    users: Collection[str] = ()
    user_ids: Collection[int] = ()
    """The owner is in `users` or here."""
    states: Collection[int] = ()
    experiment_ids: Collection[int] = ()
    id_prefix: str = ""
    ended_after_us: int | None = None
    """Leaves out the boards that had ended by then."""
    asleep: bool | None = None
    """Keeps only the boards that are asleep, or only those that are not."""


_KINDS: Final[Mapping[str, type[int] | type[str]]] = {
    "started_us": int,
    "workspace_id": int,
    "description": str,
    "id": str,
}


class Search:
    """The records that one caller's filter selects, in one snapshot."""

    def __init__(self, connection: sa.Connection, caller: Caller, wanted: BoardFilter) -> None:
        self._connection = connection
        self._wanted = wanted
        self._prefix = wanted.id_prefix.strip().lower()
        if not re.fullmatch(r"[0-9a-f-]{0,36}", self._prefix):
            raise InvalidInput(
                f"no board's id begins with {wanted.id_prefix[:80]!r}, because board ids are UUIDs"
            )
        self._values = self._allowed_values(caller)

    def page(self, order: Order, page_size: int, page_token: str) -> tuple[list[Board], str]:
        size = paging.page_size(page_size)
        after = paging.after_key(page_token, *(_KINDS[name] for name in order.fields))
        # An index gives one value's records in order, so each value of the leading filter is
        # asked for a page, and those are merged.
        leading = None if self._prefix else next(iter(self._values), None)
        keys: set[tuple[Any, ...]] = set()
        for value in self._values[leading] if leading else [None]:
            query = self._keys(order, leading, value, after).limit(size + 1)
            keys.update(map(tuple, self._connection.execute(query)))
        ordered = sorted(keys, reverse=order.descending)
        ids = [key[-1] for key in ordered[:size]]
        rows = self._connection.execute(RECORDS.where(boards.c.id.in_(ids)))
        found = {board.id: board for board in map(decode, rows)}
        token = paging.page_token(*ordered[size - 1]) if len(ordered) > size else ""
        return [found[each] for each in ids], token

    def count(self) -> int:
        query = sa.select(sa.func.count()).select_from(boards).where(*self._conditions())
        return self._connection.scalar(query) or 0

    def slice(self, order: Order, offset: int, limit: int | None) -> list[Board]:
        columns = [boards.c[name] for name in order.fields]
        query = RECORDS.where(*self._conditions()).order_by(*_with_direction(columns, order))
        return [decode(row) for row in self._connection.execute(query.offset(offset).limit(limit))]

    def _allowed_values(self, caller: Caller) -> dict[str, Collection[int]]:
        """Return the values by column, with the filter that is likely to be narrowest first."""
        wanted = self._wanted
        parts = wanted.workspace_ids, wanted.users, wanted.user_ids, wanted.experiment_ids
        BOARD_FILTER_VALUES.check(sum(map(len, parts)), "the filter")
        values: dict[str, Collection[int]] = {}
        if wanted.experiment_ids:
            values["experiment_id"] = _ids(wanted.experiment_ids)
        states = set(State).intersection(wanted.states)
        if wanted.states and State.TERMINATED not in states:  # Live boards are few.
            values["state"] = states
        if wanted.users or wanted.user_ids:
            is_named = users.c.folded_name.in_([folded(name, "user") for name in wanted.users])
            named = self._connection.scalars(sa.select(users.c.id).where(is_named))
            values["user_id"] = {*_ids(wanted.user_ids), *named}
        if wanted.workspace_ids or not wanted.all_workspaces:
            chosen = wanted.workspace_ids or [caller.workspace_id]
            values["workspace_id"] = _ids([caller.require(Role.VIEWER, each) for each in chosen])
        elif not caller.is_admin:
            values["workspace_id"] = set(caller.roles)
        if wanted.states:
            values.setdefault("state", states)
        return values

    def _keys(
        self, order: Order, leading: str | None, value: int | None, after: Sequence[Any] | None
    ) -> sa.Select[Any]:
        table = board_experiments if leading == "experiment_id" else boards
        columns = [table.c.get(name, boards.c[name]) for name in order.fields]
        query = sa.select(*columns).where(*self._conditions(leading))
        if leading:
            query = query.where(table.c[leading] == value)
        if table is not boards:
            query = query.select_from(table.join(boards))
        if after:
            key = sa.tuple_(*columns)
            last = sa.tuple_(*map(sa.literal, after))
            query = query.where(key < last if order.descending else key > last)
        return query.order_by(*_with_direction(columns, order))

    def _conditions(self, leading: str | None = None) -> list[sa.ColumnElement[bool]]:
        conditions: list[sa.ColumnElement[bool]] = []
        for name, values in self._values.items():
            if name == leading:
                continue
            if name == "experiment_id":
                shown = sa.select(board_experiments.c.id).where(
                    board_experiments.c.id == boards.c.id, board_experiments.c[name].in_(values)
                )
                conditions.append(shown.exists())
            else:
                # Adding nothing hides the column's own index, which would displace a better one.
                column = boards.c[name] + 0 if leading or self._prefix else boards.c[name]
                conditions.append(column.in_(values))
        if self._prefix:
            conditions.append(boards.c.id.between(self._prefix, self._prefix + "~"))
        if (since_us := self._wanted.ended_after_us) is not None:
            conditions.append(boards.c.ended_us.is_(None) | (boards.c.ended_us > since_us))
        if self._wanted.asleep is not None:
            conditions.append(boards.c.asleep == self._wanted.asleep)
        return conditions


def _ids(numbers: Collection[int]) -> set[int]:
    return {each for each in numbers if 0 < each < 2**31}


def _with_direction(columns: Sequence[Any], order: Order) -> list[Any]:
    return [column.desc() if order.descending else column for column in columns]
