"""Looking for damage in stored series and embeddings."""

from collections.abc import Iterator
from typing import Final

import sqlalchemy as sa

from tensorloft_server.contents.tables import contents
from tensorloft_server.runs.embeddings import embedding_parts, embeddings
from tensorloft_server.runs.series.appending import chunk_outline
from tensorloft_server.runs.series.columns import checksum, unpack
from tensorloft_server.runs.series.curves import describe
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import chunks, items, series, trials
from tensorloft_server.runs.trash import GIVEN_UP
from tensorloft_server.storage.catalog import AnyRow, AnySelect, Catalog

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
_DELETED: Final = sa.select(trials.c.id).where(trials.c.deleted_us.is_not(None)).correlate(None)
_DAMAGED_CONTENTS: Final = sa.select(contents.c.id).where(contents.c.damaged)


def find_damage(catalog: Catalog, deep: bool, trash: bool) -> Iterator[str]:
    """Yield a sentence for each damaged series or embedding.

    `deep` reads every byte in the catalog. Contents count as damaged once they are marked so.
    """
    skipped = GIVEN_UP if trash else _DELETED
    yield from _damaged_series(catalog, deep, skipped)
    yield from _damaged_embeddings(catalog, deep, skipped)


def _damaged_series(catalog: Catalog, deep: bool, skipped: AnySelect) -> Iterator[str]:
    lost = sa.select(items.c.series_id, sa.func.count()).group_by(items.c.series_id)
    with catalog.read() as connection:
        lost = lost.where(items.c.content_id.in_(_DAMAGED_CONTENTS))
        lost_counts = dict(connection.execute(lost).all())
    counts, after = _COUNTS.where(series.c.trial_id.not_in(skipped)), 0
    while True:
        query = counts.where(series.c.id > after).order_by(series.c.id).limit(_SERIES_A_SNAPSHOT)
        with catalog.read() as connection:
            rows = connection.execute(query).all()
            for row in rows:
                plain = _miscount(row) or _lost_media(lost_counts.get(row.id, 0))
                if fault := plain or (deep and _bad_bytes(connection, row.id)):
                    yield f"{describe(connection, row.id)} {fault}"
        if not rows:
            return
        after = rows[-1].id


def _damaged_embeddings(catalog: Catalog, deep: bool, skipped: AnySelect) -> Iterator[str]:
    part = embedding_parts.c
    names = sa.select(embeddings.c.name, trials.c.name, trials.c.id).join_from(embeddings, trials)
    names = names.where(trials.c.id.not_in(skipped))
    with catalog.read() as connection:
        lost = sa.select(part.embedding_id).where(part.content_id.in_(_DAMAGED_CONTENTS))
        ids = set(connection.scalars(lost))
        if deep:
            inline = sa.select(embedding_parts).where(part.content_id.is_(None))
            with connection.execute(inline.execution_options(yield_per=1)) as rows:
                ids |= {row.embedding_id for row in rows if checksum(row.data) != row.checksum}
        for each in sorted(ids):
            for name, trial, trial_id in connection.execute(names.where(embeddings.c.id == each)):
                yield f"embedding {name[:200]!r} of trial {trial!r} (id {trial_id}) is damaged"


def _lost_media(count: int) -> str:
    return f"has {count:,} of its items in damaged or missing blobs" if count else ""


def _miscount(row: AnyRow) -> str:
    is_tensor = row.kind == SeriesKind.TENSOR
    found = min(row.in_chunks, row.item_count) if is_tensor else row.in_chunks
    return "" if found == row.point_count else f"has {found} of its {row.point_count} points"


def _bad_bytes(connection: sa.Connection, series_id: int) -> str:
    for table in chunks, items:
        query = sa.select(table).where(table.c.series_id == series_id)
        if table is items:
            query = query.where(items.c.content_id.is_(None))
        with connection.execute(query.execution_options(yield_per=1)) as rows:
            for row in rows:
                if checksum(row.data) != row.checksum:
                    return "has points that fail their checksum"
                outline = chunk_outline(unpack(row.data)) if table is chunks else {}
                if any(getattr(row, name) != value for name, value in outline.items()):
                    return "has points that are not where their index says"
    return ""
