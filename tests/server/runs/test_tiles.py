"""Wide batches: whatever has been counted or merged, every read gives what was written."""

import math
import threading
from collections import defaultdict

import numpy as np
import pytest
import sqlalchemy as sa
import zstandard

import tensorloft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.admin.holdings import Holdings
from tensorloft_server.runs.series import directory, merging, tallies, upkeep
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.point_sets import PointSet
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.tiles import WHOLE, Tile, encode
from tensorloft_server.runs.tables import chunks, series, tiles
from tensorloft_server.runs.wire import decode_batch
from tests.server.runs.local_store import ADMIN

ODD = [math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.5, 0.5]


def tag_list(tags):
    packed = pb.ScalarRows.Tags(tags=tags).SerializeToString()
    return {"compressed": zstandard.compress(packed), "tag_count": len(tags)}


def names(count):
    return [f"t{number}" for number in range(count)]


class Writer:
    """Logs rows, and keeps what each series should then have."""

    def __init__(self, store):
        self.store, self.sequence = store, 0
        self.written = defaultdict(list)

    def log(self, *rows):
        """Each row is a step, its tags and their values."""
        message = pb.ScalarRows(
            tag_lists=[tag_list(tags) for _, tags, _ in rows],
            tag_list_indices=range(len(rows)),
            steps=[step for step, _, _ in rows],
            wall_times=[1e9 + step / 7 for step, _, _ in rows],
            values=np.concatenate([values for _, _, values in rows], dtype="<f8").tobytes(),
        )
        self.send(message)
        for step, tags, values in rows:
            for tag, value in zip(tags, values, strict=True):
                self.written[tag].append((step, 1e9 + step / 7, float(value)))

    def send(self, message):
        self.sequence += 1
        ids = {"trial_id": self.store.trial.id, "writer_id": "w", "sequence": self.sequence}
        self.store.runs.log(ADMIN, decode_batch(pb.LogRequest(**ids, rows=[message])))

    def read(self, tag, **query):
        points, _ = self.store.runs.read_scalars(ADMIN, "sweep", "a", tag, PointQuery(**query))
        return list(zip(*(each.tolist() for each in vars(points).values()), strict=True))

    def shown(self, tag):
        return sorted({point[0]: point for point in self.written[tag]}.values())

    def check(self, tags):
        runs, source = self.store.runs, self.store.runs.source
        selection = Selection([self.store.trial.id], "scalars")
        for tag in tags:
            assert repr(self.read(tag, raw=True)) == repr(self.written[tag])
            assert repr(self.read(tag)) == repr(self.shown(tag))
        listed = source.list_series(SeriesKind.SCALAR, selection)
        assert {e.tag: e.max_step for e in listed} == {
            tag: max(step for step, _, _ in own) for tag, own in self.written.items()
        }
        last = {
            each.tag: (each.steps[0], each.values[0] + 0)
            for each in source.read_scalars(selection, 1)
        }
        assert repr(sorted(last.items())) == repr(
            sorted(
                (tag, (self.shown(tag)[-1][0], self.shown(tag)[-1][2] + 0)) for tag in self.written
            )
        )
        [[trial], _] = runs.summarize(ADMIN, "sweep", tags, 0, "")
        assert len(trial.scalars) == len(set(tags))
        for each in trial.scalars:
            numbers = [(v, step) for step, _, v in self.shown(each.tag) if not math.isnan(v)]
            assert each.count == len(self.shown(each.tag))
            if numbers:
                assert (each.least, each.least_step) == min(numbers)
                assert (-each.greatest, each.greatest_step) == min((-v, s) for v, s in numbers)
        assert runs.check(deep=True) == []


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(merging, "_MOST_OPEN_TILES", 3)
    monkeypatch.setattr(merging, "_POINTS_FOR_EACH", 12)
    monkeypatch.setattr(merging, "_WIDE_FACTOR", 1)
    monkeypatch.setattr(merging, "_SERIES_DECODED_AT_ONCE", 256)
    monkeypatch.setattr(tallies, "_PIECE", 200)
    monkeypatch.setattr(directory, "_MADE_AT_ONCE", 150)


def test_a_tile_gives_back_every_bit():
    random = np.random.default_rng(0)
    for _ in range(200):
        size = int(random.integers(1, 12))
        counts = random.integers(1, 3, size)
        total = int(counts.sum())
        steps = random.choice([[1, 1], [1, 2], [-(2**63), 2**63 - 1]][random.integers(3)], total)
        times = random.choice([[7.0], [1e9, 1e9 + 0.1], ODD][random.integers(3)], total)
        bits = random.integers(-(2**63), 2**63, total).view(np.float64)
        values = bits if random.integers(2) else random.choice([0.5, -0.0, math.inf], total)
        numbers, writers = random.integers(0, 9, size), random.integers(1, 3, size)
        points = PointSet(numbers, writers, counts, Columns(steps, times, values)).grouped()
        row = encode(points)
        tile = Tile(
            1, WHOLE, 1, *(row[e] for e in ("outline_checksum", "checksum", "outline", "data"))
        )
        low, high = sorted(random.integers(0, 10, 2))
        expected = points.take((low <= points.numbers) & (points.numbers < high))
        found = tile.point_set(low, high)
        for name in "numbers", "writer_ids", "counts":
            assert getattr(found, name).tolist() == getattr(expected, name).tolist()
        for name, column in vars(expected.points).items():
            assert getattr(found.points, name).tobytes() == column.tobytes()


def test_a_trial_that_grows_wide_reads_the_same_through_every_merge(store, small_bands):
    random, writer, step, places = np.random.default_rng(1), Writer(store), 0, set()
    for batch, width in enumerate([3] * 14 + [40] * 12 + [600] * 22):
        rows = []
        for _ in range(random.integers(1, 4)):
            step += random.choice([1, 1, 1, 1, 1, 1, 2, 0, -3])
            tags = names(width)
            if random.random() < 0.3:
                tags = random.choice(tags, random.integers(1, width)).tolist()  # With repeats.
            values = random.normal(size=len(tags))
            values = np.where(values > 1, random.choice(ODD, len(tags)), values)
            rows.append((int(step), tags, values))
        writer.log(*rows)
        with store.catalog.read() as connection:
            places |= set(map(tuple, connection.execute(sa.select(tiles.c.width, tiles.c.sealed))))
        if batch % 4 == 3:
            writer.check(random.choice(sorted(writer.written), 3).tolist())
    assert places == {(WHOLE, False), (256, False), (16, False), (16, True)}
    assert store.run(sa.select(sa.func.count()).select_from(chunks))
    upkeep.tidy(store.catalog, store.trial.id, is_idle=True)
    writer.check(names(600)[::25])


def test_a_later_step_is_one_row_and_is_searched_at_once(store):
    writer, tags, statements = Writer(store), names(1000), []
    writer.log((1, tags, np.zeros(1000)))

    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        writer.log((2, tags, np.arange(1000.0)))
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)

    assert [each.split()[2] for each in statements if "INSERT" in each] == ["series_tiles"]
    assert not any("UPDATE series" in each or "FROM series " in each for each in statements)
    [[trial], _] = store.runs.summarize(ADMIN, "sweep", ["t3"], 0, "", where="last('t999') == 999")
    assert [(each.tag, each.last) for each in trial.scalars] == [("t3", 3)]
    assert store.run(sa.select(sa.func.count()).where(series.c.point_count > 0)) == 2


def test_merges_and_searches_beside_a_writer_lose_and_repeat_nothing(store, small_bands):
    writer, done, failures = Writer(store), threading.Event(), []

    def interfere():
        try:
            while not done.is_set():
                upkeep.tidy(store.catalog, store.trial.id, is_idle=True)
                store.runs.summarize(ADMIN, "sweep", ["t7"], 0, "")
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=interfere)
    thread.start()
    try:
        for step in range(30):
            writer.log((step - step % 7 // 6, names(300), np.arange(300.0) * step))
    finally:
        done.set()
        thread.join()
    assert failures == []
    writer.check(names(300)[::30])


@pytest.mark.parametrize("column", ["data", "outline"])
def test_a_damaged_wide_batch_is_reported_once_and_logging_goes_on(store, small_bands, column):
    writer = Writer(store)
    writer.log((0, names(300), np.ones(300)))
    stored = store.run(sa.select(tiles.c[column]))
    store.run(tiles.update().values({column: stored[:-1] + bytes([stored[-1] ^ 1])}))
    for step in range(1, 9):
        writer.log((step, names(300), np.ones(300)))

    with pytest.raises(tensorloft.CorruptData, match="series 't299'"):
        writer.read("t299")
    if column == "data":
        assert len(writer.read("t299", min_step=1)) == 8
    found = store.runs.check(deep=True)
    assert len(found) == 11 and found[-1].startswith("each of 290 more series of trial 'a'")


def test_a_quick_check_finds_a_lost_batch_that_no_series_has_counted(store):
    writer = Writer(store)
    writer.log((0, names(300), np.ones(300)))
    writer.log((1, names(300), np.ones(300)))
    store.run(tiles.delete().where(tiles.c.min_step == 0))
    for _ in range(2):
        assert store.runs.check(deep=False) == [
            "trial 'a' (id 1) is missing 300 of its newer points"
        ]
        upkeep.tidy(store.catalog, store.trial.id)


def test_usage_counts_tiles(store):
    Writer(store).log(*((step, names(300), np.arange(300) / 7) for step in range(10)))
    with store.catalog.read() as connection:
        assert 8 * 3000 < Holdings(1).catalog_bytes(connection)[1] < 8.2 * 3000


def test_malformed_rows_are_refused_and_store_nothing(store):
    sound = {"tag_list_indices": [0], "steps": [1], "values": bytes(8 * 300)}
    listed = tag_list(names(300))
    for change, message in (
        ({"tag_list_indices": [1]}, "has no tags"),
        ({"tag_list_indices": [-1]}, "has no tags"),
        ({"steps": []}, "one step and one wall time"),
        ({"wall_times": [1, 2]}, "one step and one wall time"),
        ({"values": bytes(8)}, "8 for each"),
        ({"tag_lists": [listed | {"tag_count": 2**31 - 1}]}, "8 for each"),
        ({"tag_lists": [listed | {"compressed": b"plain"}]}, "Zstandard"),
        ({"tag_lists": [tag_list(names(299)) | {"tag_count": 300}]}, "has 299 tags"),
        ({"tag_lists": [tag_list([*names(299), ""])]}, "tag is empty"),
        ({"tag_lists": [tag_list([*names(299), "é" * 2049])]}, "past the limit"),
        ({"tag_lists": [listed | {"compressed": zstandard.compress(bytes(65 << 20))}]}, "64 MiB"),
    ):
        with pytest.raises(tensorloft.InvalidInput, match=message):
            Writer(store).send(pb.ScalarRows(**{**sound, "tag_lists": [listed], **change}))
    assert store.run(sa.select(sa.func.count()).select_from(series)) == 0
