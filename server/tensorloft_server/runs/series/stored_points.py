"""Finding and loading what is stored of a series: its own chunks, and its part of each tile."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Final, NamedTuple, Protocol

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, NotFound
from tensorloft_server.runs.series import tiles as tile_format
from tensorloft_server.runs.series.columns import Columns, checksum, joined, unpack
from tensorloft_server.runs.series.point_sets import Integers
from tensorloft_server.runs.series.resumes import Chunk
from tensorloft_server.runs.series.tiles import WIDTHS, DamagedTile, Sheet, Tile
from tensorloft_server.runs.tables import chunks, series, tiles, trials
from tensorloft_server.runs.trials.lineage import GREATEST_STEP, LEAST_STEP
from tensorloft_server.storage.catalog import AnyRow, batches

_STEPS_LOOKED_UP: Final = 32
_NO_BAND: Final = -1

_CHUNK_ROWS: Final = sa.select(*chunks.c[Chunk._fields], chunks.c.series_id).order_by(chunks.c.id)
_CHUNKS: Final = _CHUNK_ROWS.where(chunks.c.series_id == sa.bindparam("series_id"))
_CHUNKS_OF_SOME: Final = _CHUNK_ROWS.where(
    chunks.c.series_id.in_(sa.bindparam("series_ids", expanding=True))
)
_CHUNK_DATA: Final = sa.select(chunks.c.id, chunks.c.checksum, chunks.c.data).where(
    chunks.c.id.in_(sa.bindparam("ids", expanding=True))
)
_TILES: Final = sa.union_all(
    *(
        tile_format.WITH_OPEN_DATA.where(
            tiles.c.trial_id == sa.bindparam("trial_id"),
            tiles.c.width == sa.literal_column(str(width)),
            tiles.c.band == sa.bindparam(f"band_{width}"),
            tiles.c.max_step >= sa.bindparam("low"),
            tiles.c.min_step <= sa.bindparam("high"),
        )
        for width in WIDTHS
    )
)
_TILE_DATA: Final = sa.select(tiles.c.data).where(tiles.c.id == sa.bindparam("id"))


class Series(Protocol):
    """What finds a series' points. The rows that `selected` returns have it."""

    @property
    def id(self) -> int: ...
    @property
    def trial_id(self) -> int: ...
    @property
    def number(self) -> int: ...


class SeriesRef(NamedTuple):
    """A `Series` and nothing more."""

    id: int
    trial_id: int
    number: int


class StoredPoints:
    """The points of one series, or of neighbours that have the same steps in the same tiles.

    Args:
        width: For such neighbours, how many they are. Their points then load as a table, with a
            column of values for each series, and one of wall times unless they share those.
    """

    def __init__(
        self,
        connection: sa.Connection,
        first: Series,
        chunk_rows: Sequence[AnyRow],
        sheets: Sequence[tuple[Tile, Sheet]],
        width: int | None = None,
    ) -> None:
        self._connection = connection
        self.series_id, self._number, self._width = first.id, first.number, width
        self._chunk_ids = [row[0] for row in chunk_rows]
        self._sheets = sheets
        self._shares_times = (width or 1) == 1 or all(each.shares_times for _, each in sheets)
        outlines = [*(row[1:6] for row in chunk_rows), *(each[2:7] for _, each in sheets)]
        self.written: dict[int, list[Chunk]] = {}
        """By writer, in the order written. Their ids are places in that order."""
        for place, outline in enumerate(outlines):
            self.written.setdefault(outline[0], []).append(Chunk(place, *outline))

    def load(self, wanted: Sequence[Chunk]) -> list[Columns]:
        """Raises `CorruptData`."""
        own = len(self._chunk_ids)
        places = {self._chunk_ids[each.id]: each.id for each in wanted if each.id < own}
        loaded = {}
        for ids in batches(list(places)):
            for chunk_id, expected, data in self._connection.execute(_CHUNK_DATA, {"ids": ids}):
                if checksum(data) != expected:
                    raise damaged(self._connection, self.series_id)
                points = unpack(data)
                if self._width:
                    points = Columns(points.steps, points.wall_times, points.values[:, None])
                loaded[places[chunk_id]] = points
        in_tiles = sorted(each.id for each in wanted if each.id >= own)
        for tile, some in groupby(in_tiles, lambda place: self._sheets[place - own][0]):
            whole = tile
            if tile.data is None:
                whole = tile.with_data(self._connection.scalar(_TILE_DATA, {"id": tile.id}))
            for place in some:
                loaded[place] = self._from_tile(whole, self._sheets[place - own][1])
        return [loaded[each.id] for each in wanted]

    def _from_tile(self, tile: Tile, sheet: Sheet) -> Columns:
        try:
            steps, times, values = tile.table(
                sheet, self._number, self._number + (self._width or 1)
            )
        except DamagedTile:
            raise damaged(self._connection, self.series_id) from None
        times = times[0] if self._shares_times else np.broadcast_to(times, values.shape).T
        # A copy, since a view would keep the whole tile in memory.
        return Columns.of(steps, times, values.T.copy() if self._width else values[0].copy())


class Finder:
    """Finds series' points in one snapshot. It is quickest when asked by ascending number.

    Args:
        low, high: Tiles that have no step between these are left out.
    """

    def __init__(
        self, connection: sa.Connection, low: int = LEAST_STEP, high: int = GREATEST_STEP
    ) -> None:
        self._connection = connection
        self._steps = {"low": low, "high": high}
        self._bands: dict[int, tuple[tuple[int, int], list[Tile]]] = {}
        """By width, the trial and the band that were last read, and their tiles."""

    def of(self, one: Series, chunk_query: sa.Executable = _CHUNKS) -> StoredPoints:
        rows = self._connection.execute(chunk_query, {"series_id": one.id}).all()
        return StoredPoints(self._connection, one, rows, self._sheets(one, one.number + 1))

    def in_groups(
        self, some: Sequence[Series], needs_times: bool
    ) -> Iterator[tuple[Sequence[Series], StoredPoints]]:
        """Yield a trial's series, which are sorted by number, in groups that load as tables.

        With `needs_times`, the series of a group also have the same wall times.
        """
        for _, members in groupby(some, lambda each: each.number // WIDTHS[0]):
            band, own = list(members), defaultdict(list)
            ids = {"series_ids": [each.id for each in band]}
            for row in self._connection.execute(_CHUNKS_OF_SOME, ids):
                own[row[-1]].append(row)
            nearby = self._sheets(band[0], band[-1].number + 1)
            edges = {edge for _, sheet in nearby for edge in sheet[:2]}
            are_apart = needs_times and not all(sheet.shares_times for _, sheet in nearby)
            groups: list[list[Series]] = []
            for each in band:
                last = groups[-1][-1] if groups else None
                is_next = last and last.number + 1 == each.number and last.id not in own
                if not is_next or are_apart or each.number in edges or each.id in own:
                    groups.append([])
                groups[-1].append(each)
            for group in groups:
                first = group[0]
                sheets = [each for each in nearby if each[1].low <= first.number < each[1].high]
                rows = own.get(first.id, ())
                yield group, StoredPoints(self._connection, first, rows, sheets, len(group))

    def _sheets(self, first: Series, high: int) -> list[tuple[Tile, Sheet]]:
        """Return, oldest first, the sheets with a series from `first` to before a nearby number."""
        wanted = {width: (first.trial_id, first.number // width) for width in WIDTHS}
        if new := [e for e in WIDTHS if e not in self._bands or self._bands[e][0] != wanted[e]]:
            bands = {f"band_{e}": wanted[e][1] if e in new else _NO_BAND for e in WIDTHS}
            query = {"trial_id": first.trial_id, **bands, **self._steps}
            found = [Tile(*row) for row in self._connection.execute(_TILES, query).all()]
            found.sort(key=lambda tile: tile.id)
            self._bands |= {e: (wanted[e], [t for t in found if t.width == e]) for e in new}
        try:
            return [
                (tile, sheet)
                for width in WIDTHS
                for tile in self._bands[width][1]
                for sheet in tile.overlapping(first.number, high)
            ]
        except DamagedTile:
            raise damaged(self._connection, first.id) from None


class AtSteps:
    """Reads the points that series have at some steps, shown or not, and nothing else."""

    def __init__(self, connection: sa.Connection, steps: Collection[int]) -> None:
        self._query, self._steps = _CHUNKS, np.array(ordered := sorted(set(steps)), np.int64)
        if len(ordered) <= _STEPS_LOOKED_UP:
            holds = ((chunks.c.min_step <= e) & (chunks.c.max_step >= e) for e in ordered)
            self._query = _CHUNKS.where(sa.or_(sa.false(), *holds))
        self._finder = Finder(connection, min(ordered, default=1), max(ordered, default=0))

    def of(self, one: Series) -> dict[int, Columns]:
        """Return them by writer, in the order written."""
        stored, wanted = self._finder.of(one, self._query), self._steps
        every = [chunk for own in stored.written.values() for chunk in own]
        lows, highs = np.array([each[-2:] for each in every], np.int64).reshape(-1, 2).T
        has_any = wanted.searchsorted(lows) < wanted.searchsorted(highs, "right")
        parts = defaultdict(list)
        for some in batches([every[at] for at in np.flatnonzero(has_any)]):
            for chunk, points in zip(some, stored.load(some), strict=True):
                parts[chunk.writer_id].append(points[np.isin(points.steps, wanted)])
        return {writer_id: joined(own) for writer_id, own in parts.items()}


def point_count(connection: sa.Connection, one: Series, writer_id: int) -> int:
    return sum(each.point_count for each in Finder(connection).of(one).written.get(writer_id, ()))


def has_points(
    connection: sa.Connection, trial_id: int, writer_ids: Sequence[int], numbers: Integers
) -> bool:
    """Say whether any of these writers has points in any of these series, as far as is readable."""
    numbers = np.unique(numbers)
    for width in reversed(WIDTHS):
        low, high = int(numbers[0]) // width, int(numbers[-1]) // width
        query = tile_format.OUTLINES.filter_by(trial_id=trial_id, width=width)
        with connection.execute(query.where(tiles.c.band.between(low, high))) as rows:
            for row in rows:
                with suppress(DamagedTile):
                    sheets = Tile(*row).sheets
                    sheets = sheets[np.isin(sheets[:, 2], writer_ids)]
                    if (
                        numbers.searchsorted(sheets[:, 0]) < numbers.searchsorted(sheets[:, 1])
                    ).any():
                        return True
    pairs = (
        sa.select(chunks.c.writer_id).join(series).where(series.c.trial_id == trial_id).distinct()
    )
    return any(
        not set(connection.scalars(pairs.where(series.c.number.in_(part)))).isdisjoint(writer_ids)
        for part in batches(numbers.tolist())
    )


def describe(connection: sa.Connection, series_id: int) -> str:
    query = sa.select(series.c.tag, trials.c.name, trials.c.id).join(trials)
    if not (row := connection.execute(query.where(series.c.id == series_id)).first()):
        raise NotFound("the series has been deleted")
    tag, name, trial_id = row
    return f"series {tag.decode(errors='replace')[:200]!r} of trial {name!r} (id {trial_id})"


def damaged(connection: sa.Connection, series_id: int) -> CorruptData:
    return CorruptData(
        f"stored points of {describe(connection, series_id)} are damaged; restore a backup, or "
        "delete the trial and sync its event files again"
    )
