"""Filling a server's catalog with copies of real rows, where making them by calls takes minutes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import sqlalchemy as sa

from benchmarks.servers import Server
from tensorloft_server.storage.store import open_catalog


class Copier:
    """Adds copies of a table's newest rows. Their foreign keys lead to the copies made before."""

    def __init__(self, connection: sa.Connection, copy_count: int) -> None:
        self._connection = connection
        numbers = (sa.select(sa.literal(n + 1).label("number")) for n in range(copy_count))
        self._copies = sa.union_all(*numbers).subquery()
        self.number = self._copies.c.number
        """Which copy a row is, from 1."""
        self._originals: dict[sa.Table, range] = {}
        """The ids that have been copied."""

    def copy(self, table: sa.Table, which: sa.ColumnElement[bool], **changes: Any) -> None:
        """Copy the rows that `which` selects. No other row may have a greater id."""
        columns: dict[str, Any] = dict(table.c.items())
        if "id" in table.c:
            ends = sa.select(sa.func.min(table.c.id), sa.func.max(table.c.id)).where(which)
            first, last = self._connection.execute(ends).one()
            if first is None:
                return
            self._originals[table] = range(first, last + 1)
            columns["id"] = self.copy_of(table.c.id, table)
        copied = {f"{each.name}.id": each for each in self._originals}
        for key in table.foreign_keys:
            if (target := copied.get(key.target_fullname)) is not None:
                columns[key.parent.name] = self.copy_of(key.parent, target)
        rows = sa.select(*(columns | changes).values()).join_from(table, self._copies, sa.true())
        self._connection.execute(table.insert().from_select(list(columns), rows.where(which)))

    def copy_of(self, id_column: Any, table: sa.Table) -> Any:
        """Return the id of this copy of the row of `table` that `id_column` names."""
        return id_column + self.number * len(self._originals[table])


@contextmanager
def copying(server: Server, copy_count: int) -> Iterator[Copier]:
    with closing(open_catalog(server.data, None)) as catalog, catalog.write() as connection:
        yield Copier(connection, copy_count)
