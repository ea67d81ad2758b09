"""Turning rows into columns: moving a trial's points to narrower bands, many steps at a time.

A batch is stored in the band that has all series. When a band has many tiles they are joined, and
when it has enough points they go to the narrower bands inside it. A narrow trial's points end in
chunks of one series each. A wide trial's end in sealed tiles of 16 series, which share their steps.
So a point is written a bounded number of times, and a curve is read from a bounded number of rows
beside those that are full. All the work is done on a snapshot, and only its result takes the lock.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Final

import sqlalchemy as sa

from tensorloft_server.runs.series import ledgers
from tensorloft_server.runs.series import tiles as tile_format
from tensorloft_server.runs.series.columns import Columns, checksum, pack
from tensorloft_server.runs.series.ledgers import NARROW, Ledger
from tensorloft_server.runs.series.point_sets import PointSet, merged
from tensorloft_server.runs.series.tiles import WHOLE, WIDTHS, Tile
from tensorloft_server.runs.tables import chunks, series, tiles
from tensorloft_server.storage import bulk
from tensorloft_server.storage.catalog import Catalog

_MOST_OPEN_TILES: Final = 16
_POINTS_FOR_EACH: Final = 4096
"""A band is full when it has so many points for each of the parts that it is cut into."""
_WIDE_FACTOR: Final = 2
"""A wide trial's bands hold that much more, since counting its batches writes every series' row."""
_MOST_POINTS: Final = 1 << 21
_POINTS_A_TRANSACTION: Final = 1 << 19
_SERIES_DECODED_AT_ONCE: Final = 4096
_CHUNK_POINTS: Final = 1 << 16
_CHUNKS: Final = 1
"""The width of the bands that are chunks."""

_IS_OPEN: Final = sa.and_(
    tiles.c.trial_id == sa.bindparam("trial_id"),
    tiles.c.width == sa.bindparam("width"),
    tiles.c.sealed == sa.false(),
)
_OPEN_SIZES: Final = (
    sa.select(tiles.c.band, sa.func.count(), sa.func.sum(tiles.c.point_count))
    .where(_IS_OPEN)
    .group_by(tiles.c.band)
)
_OPEN_TILES: Final = tile_format.WITH_DATA.add_columns(tiles.c.point_count).where(
    _IS_OPEN, tiles.c.band == sa.bindparam("band"), tiles.c.revision <= sa.bindparam("counted")
)
_AMONG: Final = tiles.c.id.in_(sa.bindparam("ids", expanding=True))
_CHECKSUMS: Final = sa.select(tiles.c.id, tiles.c.checksum).where(_AMONG, ~tiles.c.sealed)
_SERIES_IDS: Final = sa.select(series.c.number, series.c.id).where(
    series.c.trial_id == sa.bindparam("trial_id"),
    series.c.number.between(sa.bindparam("low"), sa.bindparam("high")),
)
_GROW_SERIES: Final = (
    series.update()
    .where(series.c.id == sa.bindparam("row"))
    .values(stored_bytes=series.c.stored_bytes + sa.bindparam("more_bytes"))
)


@dataclass
class _Change:
    """The rows that one transaction replaces, and those that take their place."""

    ledger: Ledger
    taken: list[Tile] = field(default_factory=list)
    damaged: list[Tile] = field(default_factory=list)
    point_count: int = 0
    joined_tiles: list[dict[str, Any]] = field(default_factory=list)
    new_tiles: list[dict[str, Any]] = field(default_factory=list)
    new_chunks: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    """Each with the number of its series."""

    def tile(self, points: PointSet, width: int, band: int, sealed: bool) -> dict[str, Any]:
        place = {"trial_id": self.ledger.id, "width": width, "band": band, "sealed": sealed}
        return {**place, "revision": self.ledger.counted_revision, **tile_format.encode(points)}

    def place(self, points: PointSet, width: int) -> None:
        """Put points after those that the bands of this width have."""
        if width != _CHUNKS:
            self.new_tiles += (self.tile(e, width, band, False) for band, e in points.bands(width))
            return
        points = points.grouped()
        for at, number in enumerate(points.numbers.tolist()):
            own, writer_id = points.part(at, at + 1).points, int(points.writer_ids[at])
            for start in range(0, len(own), _CHUNK_POINTS):
                row = _chunk_row(own[start : start + _CHUNK_POINTS])
                self.new_chunks.append((number, {"writer_id": writer_id, **row}))

    def write(self, connection: sa.Connection) -> None:
        for rows in self.joined_tiles, self.new_tiles:
            bulk.insert(connection, tiles, bulk.columns_of(rows))
        if self.new_chunks:
            numbers = [number for number, _ in self.new_chunks]
            which = {"trial_id": self.ledger.id, "low": min(numbers), "high": max(numbers)}
            ids = dict(connection.execute(_SERIES_IDS, which).all())
            rows = [{"series_id": ids[number], **row} for number, row in self.new_chunks]
            bulk.insert(connection, chunks, bulk.columns_of(rows))
            sizes: Counter[int] = Counter()
            for row in rows:
                sizes[row["series_id"]] += len(row["data"])
            connection.execute(
                _GROW_SERIES, [{"row": k, "more_bytes": v} for k, v in sizes.items()]
            )


def store(connection: sa.Connection, ledger: Ledger, points: PointSet) -> bool:
    """Store the grouped points of the batch at a locked trial's revision.

    Returns:
        Whether `merge` now has work to do.
    """
    sizes = connection.execute(_OPEN_SIZES, {"trial_id": ledger.id, "width": WHOLE}).first()
    _, tile_count, point_count = sizes or (0, 0, 0)
    full, change = _full_points(ledger, WHOLE), _Change(ledger)
    # A long batch that nothing is waiting before would only be moved at once.
    if not (tile_count or ledger.uncounted_points) and len(points.points) >= full:
        change.place(points, _next_width(ledger, WHOLE) or WHOLE)
        change.write(connection)
        return bool(change.new_tiles)
    row = change.tile(points, WHOLE, 0, False) | {"revision": ledger.revision}
    connection.execute(tiles.insert(), row)
    return bool(
        tile_count + 1 >= _most_tiles(ledger, WHOLE) or point_count + len(points.points) >= full
    )


def merge(catalog: Catalog, trial_id: int, is_idle: bool = False) -> None:
    """Join or move the tiles of the bands that are due. It leaves the batches not yet counted.

    Args:
        is_idle: No more points are expected soon, so a narrow trial's all go to chunks.
    """
    for width in reversed(WIDTHS):
        with catalog.read() as connection:
            ledger = ledgers.of(connection, trial_id)
            if width != WHOLE and width >= ledger.series_count:
                continue
            full = _full_points(ledger, width)
            drains = is_idle and ledger.series_count <= NARROW
            most_tiles = (
                1 if drains else 2 if is_idle and width == WHOLE else _most_tiles(ledger, width)
            )
            sizes = connection.execute(_OPEN_SIZES, {"trial_id": trial_id, "width": width}).all()
        # A wide run's bands fill together. Taking a few each time keeps this call short, and lets
        # PostgreSQL reuse the space of the first before the last have moved.
        due, spare_points = [], _full_points(ledger, WHOLE)
        for band, count, points in sorted(sizes, key=lambda each: -each[2]):
            fullness = max(count / most_tiles, points / full)
            if fullness >= (1 if drains or spare_points > 0 else 2):
                due.append(band)
                spare_points -= points
        while due:
            with catalog.read() as connection:
                change = _Change(ledgers.of(connection, trial_id))
                while due and change.point_count < _POINTS_A_TRANSACTION:
                    _plan(connection, change, width, due.pop(), drains)
            if change.taken or change.damaged:
                _apply(catalog, change)


def _plan(connection: sa.Connection, change: _Change, width: int, band: int, drains: bool) -> None:
    ledger, taken, point_count = change.ledger, [], 0
    key = {"trial_id": ledger.id, "width": width, "band": band, "counted": ledger.counted_revision}
    with connection.execute(_OPEN_TILES.order_by(tiles.c.id), key) as rows:
        for *row, count in rows:
            if not (tile := Tile(*row)).is_sound:
                change.damaged.append(tile)  # It must not get a fresh checksum, or stop the rest.
                continue
            taken.append(tile)
            if (point_count := point_count + count) >= 2 * _MOST_POINTS:
                break
    is_full = drains or 2 * point_count >= _full_points(ledger, width)
    if len(taken) < (1 if is_full else 2):
        return
    change.taken += taken
    change.point_count += point_count
    if is_full and (narrower := _next_width(ledger, width)):
        end = min((band + 1) * width, ledger.series_count)
        for low in range(band * width, end, _SERIES_DECODED_AT_ONCE):
            high = low + _SERIES_DECODED_AT_ONCE
            change.place(merged([each.point_set(low, high) for each in taken]), narrower)
    else:  # With the id of its last part, it stays before the tiles that have come meanwhile.
        points = merged([each.point_set() for each in taken])
        change.joined_tiles.append(
            {"id": taken[-1].id, **change.tile(points, width, band, is_full)}
        )


def _apply(catalog: Catalog, change: _Change) -> None:
    """Make a change, unless another call has merged any of its tiles first."""
    expected = {each.id: each.checksum for each in change.taken + change.damaged}
    with catalog.write() as connection:
        ledgers.of(connection, change.ledger.id, lock=True)
        if dict(connection.execute(_CHECKSUMS, {"ids": list(expected)}).all()) != expected:
            return
        if change.damaged:
            ids = [each.id for each in change.damaged]
            connection.execute(tiles.update().where(_AMONG).values(sealed=True), {"ids": ids})
        connection.execute(tiles.delete().where(_AMONG), {"ids": [e.id for e in change.taken]})
        change.write(connection)


def _next_width(ledger: Ledger, width: int) -> int | None:
    """Return the width of the bands that a full band is cut into, or None if it is sealed.

    A trial only gets wider, so its points never pass a band that has older ones.
    """
    narrower = [each for each in WIDTHS if each < min(width, ledger.series_count)]
    return max(narrower, default=_CHUNKS if ledger.series_count <= NARROW else None)


def _full_points(ledger: Ledger, width: int) -> int:
    part_count = -(-min(width, ledger.series_count) // (_next_width(ledger, width) or 1))
    factor = _WIDE_FACTOR if ledger.series_count > NARROW else 1
    return min(factor * _POINTS_FOR_EACH * part_count, _MOST_POINTS)


def _most_tiles(ledger: Ledger, width: int) -> int:
    is_wide = width == WHOLE and ledger.series_count > NARROW
    return _MOST_OPEN_TILES * (_WIDE_FACTOR if is_wide else 1)


def _chunk_row(points: Columns) -> dict[str, Any]:
    data = pack(points)
    return {**chunk_outline(points), "sealed": True, "checksum": checksum(data), "data": data}


def chunk_outline(points: Columns) -> dict[str, int]:
    """Return the columns that let a reader skip a chunk without loading it."""
    return {
        "point_count": len(points),
        "first_step": int(points.steps[0]),
        "min_step": int(points.steps.min()),
        "max_step": int(points.steps.max()),
    }
