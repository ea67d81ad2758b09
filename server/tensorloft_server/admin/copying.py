"""Copying a catalog into an empty one, whichever database each is."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.limits import MIB
from tensorloft_server.contents.tables import leases, pins
from tensorloft_server.storage.schema import metadata
from tensorloft_server.storage.store import migrate
from tensorloft_server.trees.tables import rank_parts
from tensorloft_server.webhooks.tables import deliveries, stalls, watches

# With the last three, a copy would send old news, and take every job that runs now for crashed.
_UNDER_WAY: Final = (leases, pins, rank_parts, deliveries, stalls, watches)
_BATCH_ROWS: Final = 2000
_BATCH_BYTES: Final = 16 * MIB
_LARGE_ROWS_FETCHED: Final = 32


def copy_catalog(source: sa.Connection, target: sa.Connection) -> None:
    """Make the schema in `target` and copy every table, less the work that is under way.

    Every domain's tables must have been imported. The counters of ids are copied too, so that the
    copy reuses none.
    """
    migrate(target)
    for table in metadata.sorted_tables:
        if table in _UNDER_WAY:
            continue
        has_bytes = any(isinstance(column.type, sa.LargeBinary) for column in table.columns)
        query = sa.select(table).execution_options(
            yield_per=_LARGE_ROWS_FETCHED if has_bytes else _BATCH_ROWS
        )
        for batch in _batches(source.execute(query).mappings()):
            target.execute(table.insert(), batch)
        if table.autoincrement_column is not None and (last := _last_id(source, table)):
            _set_last_id(target, table, last)


def _batches(rows: Iterable[sa.RowMapping]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    size_bytes = 0
    for row in rows:
        batch.append(dict(row))
        size_bytes += sum(len(value) for value in row.values() if isinstance(value, bytes | str))
        if len(batch) == _BATCH_ROWS or size_bytes > _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


_SQLITE_COUNTERS: Final = sa.table("sqlite_sequence", sa.column("name"), sa.column("seq"))


def _sequence(table: sa.Table) -> sa.ColumnElement[Any]:
    assert table.autoincrement_column is not None
    return sa.func.pg_get_serial_sequence(table.name, table.autoincrement_column.name)


def _last_id(connection: sa.Connection, table: sa.Table) -> int:
    if connection.dialect.name == "sqlite":
        counter = sa.select(_SQLITE_COUNTERS.c.seq).where(_SQLITE_COUNTERS.c.name == table.name)
    else:
        counter = sa.select(sa.func.pg_sequence_last_value(_sequence(table)))
    greatest = sa.select(sa.func.max(table.autoincrement_column))
    found: list[Any] = [connection.scalar(counter), connection.scalar(greatest)]
    return max(int(each or 0) for each in found)


def _set_last_id(connection: sa.Connection, table: sa.Table, last: int) -> None:
    if connection.dialect.name == "sqlite":
        connection.execute(_SQLITE_COUNTERS.delete().where(_SQLITE_COUNTERS.c.name == table.name))
        connection.execute(_SQLITE_COUNTERS.insert().values(name=table.name, seq=last))
    else:
        connection.execute(sa.select(sa.func.setval(_sequence(table), last)))
