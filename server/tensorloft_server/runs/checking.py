"""Looking for damage in stored series."""

from collections.abc import Iterator
from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.appending import chunk_outline
from tensorloft_server.runs.columns import checksum, unpack
from tensorloft_server.runs.curves import describe
from tensorloft_server.runs.source import SeriesKind
from tensorloft_server.runs.tables import chunks, items, series
from tensorloft_server.storage.catalog import AnyRow, Catalog

_SERIES_A_SNAPSHOT: Final = 200

_COUNTS: Final = sa.select(
    *series.c["id", "kind", "point_count"],
    sa.select(sa.func.coalesce(sa.func.sum(chunks.c.point_count), 0))
    .where(chunks.c.series_id == series.c.id)
    .scalar_subquery()
    .label("in_chunks"),
    sa.select(sa.func.count())
    .where(items.c.series_id == series.c.id)
    .scalar_subquery()
    .label("item_count"),
)


def find_damage(catalog: Catalog, deep: bool) -> Iterator[str]:
    """Yield a sentence for each damaged series. `deep` reads every byte."""
    after = 0
    while True:
        query = _COUNTS.where(series.c.id > after).order_by(series.c.id).limit(_SERIES_A_SNAPSHOT)
        with catalog.read() as connection:
            rows = connection.execute(query).all()
            for row in rows:
                if fault := _miscount(row) or (deep and _bad_bytes(connection, row.id)):
                    yield f"{describe(connection, row.id)} {fault}"
        if not rows:
            return
        after = rows[-1].id


def _miscount(row: AnyRow) -> str:
    is_tensor = row.kind == SeriesKind.TENSOR
    found = min(row.in_chunks, row.item_count) if is_tensor else row.in_chunks
    return "" if found == row.point_count else f"has {found} of its {row.point_count} points"


def _bad_bytes(connection: sa.Connection, series_id: int) -> str:
    for table in chunks, items:
        query = sa.select(table).where(table.c.series_id == series_id)
        with connection.execute(query.execution_options(yield_per=1)) as rows:
            for row in rows:
                if checksum(row.data) != row.checksum:
                    return "has points that fail their checksum"
                outline = chunk_outline(unpack(row.data)) if table is chunks else {}
                if any(getattr(row, name) != value for name, value in outline.items()):
                    return "has points that are not where their index says"
    return ""
