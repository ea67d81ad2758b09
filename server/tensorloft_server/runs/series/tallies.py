"""What the rows of series say of their points, as arrays, so that thousands are counted at once."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Final

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from tensorloft_server.runs.series import tiles as tile_format
from tensorloft_server.runs.series.batch import finite
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.ledgers import NARROW, Ledger
from tensorloft_server.runs.series.point_sets import Integers, PointSet, merged
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.series.stored_points import SeriesRef
from tensorloft_server.runs.series.tiles import WHOLE, Tile
from tensorloft_server.runs.tables import series, tiles, writers
from tensorloft_server.storage import bulk
from tensorloft_server.storage.catalog import AnyRow

_STALE: Final = -1
_PIECE: Final = 4096
_VALUES: Final = "last", "least", "greatest"
_SHOWN: Final = *_VALUES, *(f"{name}_step" for name in _VALUES)
COLUMNS: Final = "point_count", "max_step", "max_wall_time", "shown_count", *_SHOWN
"""The columns of `series` that can be behind its points."""
_LOADED: Final = "id", "number", "kind", "revision", *COLUMNS
_IS_FLOAT: Final = {name: isinstance(series.c[name].type, sa.Double) for name in _LOADED}
_ROW: Final = np.dtype([(name, "f8" if _IS_FLOAT[name] else "i8") for name in _LOADED])

_ROWS: Final = sa.select(
    *(
        series.c[name]
        if _IS_FLOAT[name] or not series.c[name].nullable
        else sa.func.coalesce(series.c[name], sa.literal_column(str(_STALE)))
        for name in _LOADED
    )
).where(series.c.trial_id == sa.bindparam("trial_id"))
_BETWEEN: Final = _ROWS.where(
    series.c.number.between(sa.bindparam("low"), sa.bindparam("high"))
).order_by(series.c.number)
_AMONG: Final = _ROWS.where(series.c.number.in_(sa.bindparam("numbers", expanding=True))).order_by(
    series.c.number
)
_UNCOUNTED: Final = tile_format.WITH_DATA.where(
    tiles.c.trial_id == sa.bindparam("trial_id"),
    tiles.c.width == WHOLE,
    tiles.c.revision > sa.bindparam("counted"),
).order_by(tiles.c.revision)
_BEGIN_TIME: Final = sa.select(writers.c.begin_time).where(writers.c.id == sa.bindparam("writer"))


class Tally:
    """The rows of some series of a trial, by ascending number, being brought up to date.

    A summary is stale if its `shown_count` is negative. Points that extend a curve keep its summary
    current. Whatever can change a curve further back, such as a repeated step, makes it stale.
    """

    def __init__(self, connection: sa.Connection, ledger: Ledger, numbers: Integers) -> None:
        """`numbers` ascend, and there is at least one."""
        self._connection, self._ledger = connection, ledger
        low, high = int(numbers[0]), int(numbers[-1])
        is_range = high - low + 1 == len(numbers) or len(numbers) > NARROW
        which = {"low": low, "high": high} if is_range else {"numbers": numbers.tolist()}
        found = connection.execute(
            _BETWEEN if is_range else _AMONG, {"trial_id": ledger.id, **which}
        )
        with found:  # Only numbers, so the driver's own tuples will do, at a third of the time.
            rows = np.array(found.cursor.fetchall(), _ROW)
        if len(rows) > len(numbers):
            rows = rows[np.isin(rows["number"], numbers)]
        self.rows: dict[str, NDArray[Any]] = {name: rows[name].copy() for name in _LOADED}
        self.rows["shown_count"][self.rows["revision"] < ledger.line_revision] = _STALE
        self._is_changed = np.zeros(len(rows), bool)
        self._is_recomputed = np.zeros(len(rows), bool)

    @property
    def is_stale(self) -> NDArray[np.bool_]:
        return np.asarray((self.rows["shown_count"] < 0) & (self.rows["kind"] == SeriesKind.SCALAR))

    def index_of(self, numbers: Integers) -> NDArray[np.intp]:
        return self.rows["number"].searchsorted(numbers)

    def count(self, new: PointSet, begin_time: float) -> None:
        """Add the points of a writer that began then. They are grouped, and in these series."""
        rows, at, steps = self.rows, self.index_of(new.numbers), new.points.steps
        had_points = rows["point_count"][at] > 0
        # Where a launch takes a series up again can move the cut of the launch before it.
        is_cut = (rows["shown_count"][at] == 0) | (rows["last_step"][at] != rows["max_step"][at])
        is_cut &= had_points & (rows["max_wall_time"][at] < begin_time)
        rows["shown_count"][at[is_cut]] = _STALE
        self._extend(at, new)
        greatest = np.maximum.reduceat(steps, new.starts)
        before = np.where(had_points, rows["max_step"][at], greatest)
        rows["max_step"][at] = np.maximum(before, greatest)
        latest = np.maximum.reduceat(finite(new.points.wall_times), new.starts)
        rows["max_wall_time"][at] = np.maximum(rows["max_wall_time"][at], latest)
        rows["point_count"][at] += new.counts
        self._is_changed[at] = True

    def catch_up(self, uncounted: Sequence[Tile]) -> None:
        """Add what the tiles from `uncounted_tiles` have for these series."""
        numbers, revisions = self.rows["number"], self.rows["revision"]
        sound = [each for each in uncounted if each.is_sound]
        if len(sound) < len(uncounted):
            self.rows["shown_count"][:] = _STALE
            self._is_changed[:] = True
        if not (len(numbers) and sound):
            return
        is_range = numbers[-1] - numbers[0] + 1 == len(numbers)

        def news_in(tile: Tile) -> PointSet:
            new = tile.point_set(int(numbers[0]), int(numbers[-1]) + 1)
            if is_range and revisions.max() < tile.revision:
                return new
            at = self.index_of(new.numbers)
            return new.take((numbers[at] == new.numbers) & (revisions[at] < tile.revision))

        for writer_id, own in groupby(sound, lambda tile: int(tile.sheets[0, 2])):
            if len(new := merged(list(map(news_in, own)))):
                begin_time = self._connection.scalar(_BEGIN_TIME, {"writer": writer_id})
                self.count(new, begin_time or 0.0)

    def recompute(self, curves: Curves) -> None:
        """Read the curves whose summaries are stale. Raises `CorruptData`."""
        rows, at = self.rows, np.flatnonzero(self.is_stale)
        self._is_changed[at] = self._is_recomputed[at] = True
        rows["shown_count"][at] = 0
        for name in _VALUES:
            rows[name][at] = np.nan
        pairs = zip(rows["id"][at].tolist(), rows["number"][at].tolist(), strict=True)
        wanted = [SeriesRef(series_id, self._ledger.id, number) for series_id, number in pairs]
        for alike, curve in curves.in_groups(wanted):
            for block in curve.blocks():
                shown = PointSet.of_table([each.number for each in alike], block)
                self._extend(self.index_of(shown.numbers), shown)

    def values(self, names: Iterable[str], at: Any = slice(None)) -> dict[str, list[Any]]:
        """Return columns as the catalog has them.

        SQLite has no NaN, and PostgreSQL sorts it above every number, so it is kept as NULL.
        """
        found = {}
        for name in names:
            column = self.rows[name][at]
            if name in _VALUES or name == "shown_count":
                is_null = np.isnan(column) if name in _VALUES else column < 0
                if is_null.any():
                    column = np.where(is_null, np.array(None), column)
            found[name] = column.tolist()
        return found

    @property
    def is_changed(self) -> bool:
        return bool(self._is_changed.any())

    def store(self, connection: sa.Connection, revision: int) -> bool:
        """Write what has changed to a locked trial, and say whether any of it is stale.

        The rows were read earlier, at `revision`, and a row that has since got further is kept.
        """
        self.rows["revision"][:] = revision
        names = "id", "revision", *COLUMNS
        counted = self._is_changed & ~self._is_recomputed
        if counted.any():
            is_older = "series.revision < given.revision"
            bulk.update(connection, series, self.values(names, counted), is_older)
        if self._is_recomputed.any():
            is_older = "series.revision <= given.revision"
            bulk.update(connection, series, self.values(names, self._is_recomputed), is_older)
            # A row that a busy writer keeps ahead of us stays stale, but searches see these values.
            newer = self.values(("id", *_SHOWN), self._is_recomputed)
            bulk.update(connection, series, newer, "series.shown_count IS NULL")
        return bool((self.is_stale & self._is_changed).any())

    def _extend(self, at: NDArray[np.intp], new: PointSet) -> None:
        """Add points to the summaries of the curves that they extend, and make the others stale."""
        rows, steps, values, starts = self.rows, new.points.steps, new.points.values, new.starts
        ends, shown = starts + new.counts - 1, rows["shown_count"][at]
        goes_back = np.append(steps[1:] <= steps[:-1], False)
        goes_back[ends] = False
        extends = (shown == 0) | ((shown > 0) & (steps[starts] > rows["last_step"][at]))
        if goes_back.any():
            extends &= ~np.logical_or.reduceat(goes_back, starts)
        rows["shown_count"][at] = np.where(extends, shown + new.counts, _STALE)

        def take(name: str, which: NDArray[np.bool_], points: Integers) -> None:
            own, points = at[which], points[which]
            rows[name][own], rows[f"{name}_step"][own] = values[points], steps[points]

        take("last", extends, ends)
        is_nan = np.isnan(values)
        has_nan = bool(is_nan.any())
        for name, best, is_better, worst in (
            ("least", np.minimum, np.less, np.inf),
            ("greatest", np.maximum, np.greater, -np.inf),
        ):
            extremes = best.reduceat(np.where(is_nan, worst, values) if has_nan else values, starts)
            hits = np.append(np.flatnonzero(values == np.repeat(extremes, new.counts)), len(values))
            first = hits[hits.searchsorted(starts)]
            has_number, old = first <= ends, rows[name][at]
            improves = (shown == 0) | (has_number & (np.isnan(old) | is_better(extremes, old)))
            take(name, extends & improves, np.where(has_number, first, starts))


def uncounted_tiles(connection: sa.Connection, ledger: Ledger) -> list[Tile]:
    """Return the batches that some rows may not have counted yet, oldest first."""
    if not ledger.uncounted_points:
        return []
    since = {"trial_id": ledger.id, "counted": ledger.counted_revision}
    rows: Sequence[AnyRow] = connection.execute(_UNCOUNTED, since).all()
    return [Tile(*row) for row in rows]


def pieces(numbers: Integers) -> list[Integers]:
    """Cut ascending numbers into as many as one short transaction may write."""
    return [numbers[start : start + _PIECE] for start in range(0, len(numbers), _PIECE)]
