"""The series that were logged, as a source for boards."""

import functools
import math
import operator
import re
from collections import defaultdict, namedtuple
from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft._core.limits import MIB
from tensorloft_server.runs.series import ledgers, sampling, tallies
from tensorloft_server.runs.series.batch import tag_digest
from tensorloft_server.runs.series.columns import Columns, joined
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.items import ITEM_ROWS, ItemStore, item_of, items_at
from tensorloft_server.runs.series.source import Points, Selection, SeriesInfo, SeriesKind, V
from tensorloft_server.runs.series.stored_points import damaged
from tensorloft_server.runs.tables import IS_UNCOUNTED, items, series, trials
from tensorloft_server.storage.catalog import AnyRow, Catalog, batches

_BLOB_KEY: Final = re.compile(r"logged-([0-9]{1,18})-([0-9]{1,18})-([0-9]{1,9})")
_MOST_TAGS_LOOKED_UP: Final = 100
ANY_BEHIND: Final = sa.select(
    sa.exists().where(trials.c.summaries_stale == sa.true()),
    sa.select(trials.c.id).where(IS_UNCOUNTED).exists(),
)
"""Whether any trial has stale summaries, and whether any has batches that are not counted."""
_BEHIND: Final = ledgers.LEDGERS.where(
    trials.c.id.in_(sa.bindparam("trial_ids", expanding=True)),
    IS_UNCOUNTED | trials.c.summaries_stale,
)


class StoredSeries:
    """The `SeriesSource` of what was logged or synced."""

    def __init__(self, catalog: Catalog, store: ItemStore) -> None:
        self._catalog = catalog
        self._store = store

    def plugins(self, trial_ids: Sequence[int]) -> set[str]:
        query = sa.select(series.c.plugin).distinct()
        with self._catalog.read() as connection:
            return {
                plugin
                for part in batches(list(trial_ids))
                for plugin in connection.scalars(query.where(series.c.trial_id.in_(part)))
            }

    def list_series(self, kind: SeriesKind, selection: Selection) -> list[SeriesInfo]:
        wanted = "point_count", "summary_metadata", "max_step", "max_wall_time", "max_length"
        with self._catalog.read() as connection:
            rows = selected(connection, kind, selection, *wanted)
        return [SeriesInfo(row.trial_id, row.tag.decode(), *row[5:]) for row in rows if row[4]]

    def read_scalars(self, selection: Selection, most_points: int) -> list[Points[float]]:
        if most_points == 1:
            return self._last_points(selection)
        found = []
        with self._catalog.read() as connection:
            curves = Curves(connection)
            for row in selected(connection, SeriesKind.SCALAR, selection):
                points = curves.of(row).sample(most_points)
                found.append(_points(row, points, points.values.tolist()))
        return found

    def read_tensors(self, selection: Selection, most_points: int) -> list[Points[bytes]]:
        found = []
        with self._catalog.read() as connection:
            for row, points, numbers in _spread(
                connection, SeriesKind.TENSOR, selection, most_points
            ):
                values = items_at(connection, row.id, numbers)
                if not all(values):
                    raise damaged(connection, row.id)
                found.append((row, points, [parts[0] for parts in values]))
        return [_points(row, points, self._store.load(row.id, each)) for row, points, each in found]

    def read_blob_keys(self, selection: Selection, most_points: int) -> list[Points[list[str]]]:
        found = []
        with self._catalog.read() as connection:
            for row, points, numbers in _spread(
                connection, SeriesKind.BLOBS, selection, most_points
            ):
                keys = defaultdict(list)
                for number, position in sorted(_positions(connection, row.id, numbers)):
                    keys[number].append(f"logged-{row.id}-{number}-{position}")
                found.append(_points(row, points, [keys[number] for number in numbers]))
        return found

    def read_blob(self, trial_ids: Sequence[int], key: str) -> Iterator[bytes]:
        missing = NotFound("these trials have no such blob; reload the board")
        if not (parts := _BLOB_KEY.fullmatch(key)):
            raise missing
        series_id, number, position = map(int, parts.groups())
        owner = sa.select(series.c.trial_id).where(series.c.id == series_id)
        query = ITEM_ROWS.where(items.c.series_id == series_id, items.c.number == number)
        query = query.where(items.c.position == position)
        with self._catalog.read() as connection:
            ours = connection.scalar(owner) in trial_ids
            if not (row := connection.execute(query).first() if ours else None):
                raise missing
            item = item_of(connection, row)
        chunks = self._store.stream(series_id, item)
        return (data[at : at + MIB] for data in chunks for at in range(0, len(data), MIB))

    def _last_points(self, selection: Selection) -> list[Points[float]]:
        """Take each from its series' summary, with the time of the series' latest point."""
        wanted = "shown_count", "last_step", "max_wall_time", "last"
        with self._catalog.read() as connection:
            rows = selected(connection, SeriesKind.SCALAR, selection, *wanted)
        return [
            Points(trial_id, tag.decode(), (step,), (time,), (math.nan if last is None else last,))
            for _, trial_id, tag, _, count, step, time, last in rows
            if count
        ]


def selected(
    connection: sa.Connection, kind: SeriesKind, selection: Selection, *more: str
) -> list[AnyRow]:
    """Return the `id`, `trial_id`, `tag`, `number` and `more` of each series, oldest first.

    Counts and summaries among `more` are `up_to_date`.
    """
    if "\0" in selection.plugin:
        return []
    tags = None if selection.tags is None else {tag.encode() for tag in selection.tags}
    values: dict[str, Any] = {"kind": int(kind), "plugin": selection.plugin}
    if selection.tags is not None and len(selection.tags) <= _MOST_TAGS_LOOKED_UP:
        values["digests"] = [tag_digest(tag) for tag in selection.tags]
    query = _selecting(more, by_tag="digests" in values)
    rows = [
        row
        for part in batches(list(selection.trial_ids))
        for row in connection.execute(query, {**values, "trial_ids": part}).all()
        if tags is None or row.tag in tags
    ]
    return up_to_date(connection, sorted(rows, key=operator.itemgetter(0)))


def up_to_date(connection: sa.Connection, rows: Sequence[AnyRow]) -> list[AnyRow]:
    """Return rows of `series` with the counts and summaries that they lack, and write nothing.

    The rows must have `trial_id` and `number`. Stale summaries are computed if they have
    `shown_count`, which may raise `CorruptData`.
    """
    rows, fields = list(rows), rows[0]._fields if rows else ()
    if not (wanted := [name for name in fields if name in tallies.COLUMNS]):
        return rows
    if not any(connection.execute(ANY_BEHIND).one()):
        return rows
    trial_ids = list(map(operator.itemgetter(fields.index("trial_id")), rows))
    behind = {
        row.id: ledgers.Ledger(*row)
        for part in batches(list(set(trial_ids)))
        for row in connection.execute(_BEHIND, {"trial_ids": part})
        if row.uncounted_points or "shown_count" in wanted
    }
    places: dict[int, dict[int, int]] = defaultdict(dict)
    for place, trial_id in enumerate(trial_ids if behind else ()):
        if trial_id in behind:
            places[trial_id][rows[place].number] = place
    for trial_id, own in places.items():
        uncounted = tallies.uncounted_tiles(connection, behind[trial_id])
        for numbers in tallies.pieces(np.array(sorted(own))):
            tally = tallies.Tally(connection, behind[trial_id], numbers)
            tally.catch_up(uncounted)
            if "shown_count" in wanted:
                tally.recompute(Curves(connection))
            at = [own[number] for number in numbers.tolist()]
            columns = dict(zip(fields, zip(*(rows[e] for e in at), strict=True), strict=True))
            fresh = map(_row_type(fields), *(columns | tally.values(wanted)).values())
            for place, row in zip(at, fresh, strict=True):
                rows[place] = row
    return rows


@functools.cache
def _row_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("SeriesRow", fields)


@functools.cache
def _selecting(more: tuple[str, ...], by_tag: bool) -> sa.Executable:
    query = sa.select(*series.c["id", "trial_id", "tag", "number", *more]).where(
        series.c.kind == sa.bindparam("kind"),
        series.c.plugin == sa.bindparam("plugin"),
        series.c.trial_id.in_(sa.bindparam("trial_ids", expanding=True)),
    )
    tagged = series.c.tag_digest.in_(sa.bindparam("digests", expanding=True))
    return query.where(tagged) if by_tag else query


def _spread(
    connection: sa.Connection, kind: SeriesKind, selection: Selection, most_points: int
) -> Iterator[tuple[AnyRow, Columns, list[int]]]:
    """Yield each series, an even sample of its points, and the numbers of their items."""
    curves = Curves(connection)
    for row in selected(connection, kind, selection):
        points = joined(list(curves.of(row, plugin=selection.plugin).blocks()))
        points = points[sampling.evenly(len(points), most_points)]
        yield row, points, points.values.astype(int).tolist()


def _positions(connection: sa.Connection, series_id: int, numbers: list[int]) -> Iterator[AnyRow]:
    query = sa.select(items.c.number, items.c.position).where(items.c.series_id == series_id)
    for part in batches(numbers):
        yield from connection.execute(query.where(items.c.number.in_(part)))


def _points(row: AnyRow, points: Columns, values: Sequence[V]) -> Points[V]:
    steps, wall_times = points.steps.tolist(), points.wall_times.tolist()
    return Points(row.trial_id, row.tag.decode(), steps, wall_times, values)
