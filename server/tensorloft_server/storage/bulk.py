"""Writing thousands of rows in a few statements.

The drivers' `executemany` takes a round trip for each row on PostgreSQL. On SQLite it gives up the
GIL for each row, and so waits that often for any busy thread while it holds the write lock.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, Final, TypeAlias

import sqlalchemy as sa

_ROWS_A_STATEMENT: Final = 512

Values: TypeAlias = Mapping[str, Sequence[Any]]
"""By a column's name, its value in each row, as the driver takes it."""


def insert(
    connection: sa.Connection, table: sa.Table, values: Values, on_conflict: str = ""
) -> None:
    """Add rows, in their order. `on_conflict` is SQL that follows those words."""
    ending = on_conflict and f" ON CONFLICT {on_conflict}"
    for rows, parameters in _row_sources(connection, table, values):
        statement = f"INSERT INTO {table.name} ({', '.join(values)}) {rows}{ending}"
        connection.exec_driver_sql(statement, parameters)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return rows that all have the same names as `Values`."""
    return {name: list(map(itemgetter(name), rows)) for name in (rows[0] if rows else ())}


def update(connection: sa.Connection, table: sa.Table, values: Values, where: str = "TRUE") -> None:
    """Change the rows whose `id` is in `values`. In `where`, those values are the table `given`."""
    changes = ", ".join(f"{name} = given.{name}" for name in values if name != "id")
    if connection.dialect.name != "sqlite" and (ids := values["id"]):
        # Without the range, PostgreSQL reads a whole table to join a few thousand rows to it.
        where = f"{table.name}.id BETWEEN {min(ids):d} AND {max(ids):d} AND ({where})"
    for rows, parameters in _row_sources(connection, table, values):
        connection.exec_driver_sql(
            f"WITH given ({', '.join(values)}) AS ({rows}) UPDATE {table.name} SET {changes} "
            f"FROM given WHERE {table.name}.id = given.id AND ({where})",
            parameters,
        )


def _row_sources(
    connection: sa.Connection, table: sa.Table, values: Values
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield queries that together give the rows, each with its parameters."""
    if not ((columns := list(values.values())) and columns[0]):
        return
    if connection.dialect.name == "sqlite":
        row = f"({','.join('?' * len(columns))})"
        for start in range(0, len(columns[0]), _ROWS_A_STATEMENT):
            part = [column[start : start + _ROWS_A_STATEMENT] for column in columns]
            rows = ",".join([row] * len(part[0]))
            yield f"VALUES {rows}", tuple(chain.from_iterable(zip(*part, strict=True)))
    else:
        types = (table.c[name].type.compile(connection.dialect) for name in values)
        arrays = ", ".join(f"%b::{each.partition(' COLLATE')[0]}[]" for each in types)
        yield f"SELECT * FROM unnest({arrays})", tuple(map(list, columns))
