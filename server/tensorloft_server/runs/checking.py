"""Looking for damage in stored series and embeddings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np
import sqlalchemy as sa

from tensorloft_server.contents.tables import contents
from tensorloft_server.runs.embeddings import embedding_parts, embeddings
from tensorloft_server.runs.series import ledgers
from tensorloft_server.runs.series import tiles as tile_format
from tensorloft_server.runs.series.columns import checksum, unpack
from tensorloft_server.runs.series.ledgers import Ledger
from tensorloft_server.runs.series.merging import chunk_outline
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.series.stored_points import describe
from tensorloft_server.runs.series.tiles import WHOLE, WIDTHS, DamagedTile, Tile
from tensorloft_server.runs.tables import chunks, items, series, tiles, trials
from tensorloft_server.runs.trash import GIVEN_UP
from tensorloft_server.storage.catalog import AnyRow, AnySelect, Catalog

_SERIES_A_SNAPSHOT: Final = 4096
_NAMED_FOR_EACH_FAULT: Final = 10
_BAD_CHECKSUM: Final = "has points that fail their checksum"

_COUNTS: Final = (
    sa.select(
        *series.c["id", "number", "kind", "revision", "point_count"],
        sa.select(sa.func.coalesce(sa.func.sum(chunks.c.point_count), 0))
        .where(chunks.c.series_id == series.c.id)
        .scalar_subquery()
        .label("in_chunks"),
        sa.select(sa.func.count())
        .where(items.c.series_id == series.c.id)
        .scalar_subquery()
        .label("item_count"),
    )
    .where(series.c.trial_id == sa.bindparam("trial_id"))
    .where(series.c.number >= sa.bindparam("low"), series.c.number < sa.bindparam("high"))
    .order_by(series.c.number)
)
_UNCOUNTED_POINTS: Final = sa.select(sa.func.coalesce(sa.func.sum(tiles.c.point_count), 0)).where(
    tiles.c.trial_id == sa.bindparam("trial_id"),
    tiles.c.width == WHOLE,
    tiles.c.revision > sa.bindparam("counted"),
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
        trial_ids = connection.scalars(sa.select(trials.c.id).order_by(trials.c.id)).all()
    wanted = ledgers.LEDGERS.add_columns(trials.c.name).where(trials.c.id.not_in(skipped))
    wanted = wanted.where(trials.c.id == sa.bindparam("trial_id"))
    for trial_id in trial_ids:
        low, end, name = 0, 1, ""
        faults: Counter[str] = Counter()
        while low < end:
            with catalog.read() as connection:
                if not (found := connection.execute(wanted, {"trial_id": trial_id}).first()):
                    break
                ledger, name = Ledger(*found[:-1]), found.name
                if not low and (count := _missing_points(connection, ledger)):
                    yield f"trial {name!r} (id {trial_id}) is missing {count:,} of its newer points"
                for series_id, fault in _faults(connection, ledger, low, deep, lost_counts):
                    faults[fault] += 1
                    if faults[fault] <= _NAMED_FOR_EACH_FAULT:
                        yield f"{describe(connection, series_id)} {fault}"
            low, end = low + _SERIES_A_SNAPSHOT, ledger.series_count
        for fault, count in faults.items():
            if (more := count - _NAMED_FOR_EACH_FAULT) > 0:
                yield f"each of {more:,} more series of trial {name!r} (id {trial_id}) {fault}"


def _missing_points(connection: sa.Connection, ledger: Ledger) -> int:
    """Return how many points are gone that no series' row has counted."""
    since = {"trial_id": ledger.id, "counted": ledger.counted_revision}
    found = connection.scalar(_UNCOUNTED_POINTS, since) if ledger.uncounted_points else 0
    return ledger.uncounted_points - int(found or 0)


def _faults(
    connection: sa.Connection, ledger: Ledger, low: int, deep: bool, lost_counts: dict[int, int]
) -> Iterator[tuple[int, str]]:
    """Yield the id and the fault of each damaged series among some from the number `low`."""
    high = min(low + _SERIES_A_SNAPSHOT, ledger.series_count)
    rows = connection.execute(_COUNTS, {"trial_id": ledger.id, "low": low, "high": high}).all()
    if not rows:
        return
    in_tiles, is_bad = _in_tiles(connection, ledger, rows, range(low, high), deep)
    for row in rows:
        fault = _BAD_CHECKSUM if is_bad[row.number - low] else ""
        fault = fault or _miscount(row, in_tiles[row.number - low])
        fault = fault or _lost_media(lost_counts.get(row.id, 0))
        if deep and not fault and (row.in_chunks or row.item_count):
            fault = _bad_bytes(connection, row.id)
        if fault:
            yield row.id, fault


def _in_tiles(
    connection: sa.Connection, ledger: Ledger, rows: Sequence[AnyRow], numbers: range, deep: bool
) -> tuple[list[int], list[bool]]:
    """Return how many counted points each series has in tiles, and whether any are damaged."""
    low, high = numbers.start, numbers.stop
    counts, revisions = np.zeros((2, len(numbers)), np.int64)
    revisions[[row.number - low for row in rows]] = [row.revision for row in rows]
    revisions, is_bad = revisions.clip(ledger.counted_revision), np.zeros(len(numbers), bool)
    query = (tile_format.WITH_DATA if deep else tile_format.OUTLINES).add_columns(tiles.c.band)
    query = query.filter_by(trial_id=ledger.id).execution_options(yield_per=16)
    for width in (each for each in WIDTHS if each == WHOLE or each < ledger.series_count):
        bands = tiles.c.width == width, tiles.c.band.between(low // width, (high - 1) // width)
        with connection.execute(query.where(*bands)) as found:
            for *columns, band in found:
                tile = Tile(*columns)
                try:
                    own, sheets = tile.stretches(low, high)
                except DamagedTile:  # It could have had any series of its band.
                    is_bad[max(0, band * width - low) : (band + 1) * width - low] = True
                    continue
                is_counted = tile.revision <= revisions[own - low]
                np.add.at(counts, own - low, tile.sheets[:, 3][sheets] * is_counted)
                is_bad[own - low] |= deep and not tile.is_sound
    return counts.tolist(), is_bad.tolist()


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


def _miscount(row: AnyRow, in_tiles: int) -> str:
    found = row.in_chunks + in_tiles
    if row.kind == SeriesKind.TENSOR:
        found = min(found, row.item_count)
    return "" if found == row.point_count else f"has {found} of its {row.point_count} points"


def _bad_bytes(connection: sa.Connection, series_id: int) -> str:
    for table in chunks, items:
        query = sa.select(table).where(table.c.series_id == series_id)
        if table is items:
            query = query.where(items.c.content_id.is_(None))
        with connection.execute(query.execution_options(yield_per=1)) as rows:
            for row in rows:
                if checksum(row.data) != row.checksum:
                    return _BAD_CHECKSUM
                outline = chunk_outline(unpack(row.data)) if table is chunks else {}
                if any(getattr(row, name) != value for name, value in outline.items()):
                    return "has points that do not match their index"
    return ""
