"""How points lie in the catalog, and what happens when they are damaged there."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa

import tensorloft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.tables import workspaces
from tensorloft_server.runs.queries import PointQuery
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.source import Selection
from tensorloft_server.runs.tables import chunks, items, series, writers
from tensorloft_server.runs.wire import decode_batch
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store

ADMIN = Caller(1, "admin", "", is_admin=True, roles={}, workspace_id=1)


class Store:
    """The service on a catalog that the test can reach into."""

    def __init__(self, catalog):
        self.catalog = catalog
        self.runs = Runs(SimpleNamespace(catalog=catalog), None)
        self.trial = self.runs.open_trial(ADMIN, "sweep", "a")[0]
        self.sequence = 0

    def log(self, steps=(), media=(), tag="loss"):
        self.sequence += 1
        scalars = [{"tag": tag, "steps": steps, "values": [step / 2 for step in steps]}]
        request = pb.LogRequest(
            trial_id=self.trial.id,
            writer_id="w",
            sequence=self.sequence,
            scalars=scalars,
            media=media,
        )
        self.runs.log(ADMIN, decode_batch(request))

    def steps(self, tag="loss", **query):
        return self.runs.read_scalars(ADMIN, "sweep", "a", tag, PointQuery(**query))[
            0
        ].steps.tolist()

    def run(self, statement):
        with self.catalog.write() as connection:
            result = connection.execute(statement)
            return result.scalar() if result.returns_rows else None

    def flip_a_bit(self, table):
        data = self.run(
            sa.select(table.c.data).order_by(sa.func.length(table.c.data).desc()).limit(1)
        )
        self.run(
            table.update()
            .where(table.c.data == data)
            .values(data=data[:-1] + bytes([data[-1] ^ 1]))
        )


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    catalog = open_store(open_catalog(tmp_path, url), open_blobs(tmp_path, None)).catalog
    with catalog.write() as connection:
        connection.execute(workspaces.insert().values(name="w", folded_name="w", created_us=0))
    yield Store(catalog)
    catalog.close()


def count(table):
    return sa.select(sa.func.count()).select_from(table)


def test_many_small_appends_end_up_in_few_rows(store):
    for start in range(0, 10_000, 50):
        store.log(range(start, start + 50))

    assert store.run(count(chunks)) <= 2 + 16
    assert store.run(sa.select(sa.func.sum(sa.func.length(chunks.c.data)))) < 17 * 10_000
    assert store.steps(raw=True) == list(range(10_000))
    assert store.runs.check(deep=True) == []


def test_points_that_extend_a_curve_keep_its_summary_current(store):
    for start in range(0, 30, 10):
        store.log(range(start, start + 10))
    store.run(chunks.delete())  # So a listing that read points would find none.
    [[trial], _] = store.runs.summarize(ADMIN, "sweep", [], 0, "", where="max('loss') == 14.5")
    assert [(each.count, each.least, each.last_step) for each in trial.scalars] == [(30, 0, 29)]


def test_damaged_points_are_never_returned_and_logging_goes_on(store):
    store.log([1], tag="sound")
    store.log([1, 2, 3])
    store.flip_a_bit(chunks)
    for step in range(4, 44):
        store.log([step])

    for query in {}, {"raw": True}, {"samples": 5}:
        with pytest.raises(tensorloft.CorruptData, match="series 'loss' of trial 'a'"):
            store.steps(**query)
    assert store.steps(min_step=4) == list(range(4, 44))
    assert store.steps("sound") == [1]
    assert store.runs.check(deep=False) == []
    (finding,) = store.runs.check(deep=True)
    assert finding == "series 'loss' of trial 'a' (id 1) has points that fail their checksum"


def test_damaged_media_is_never_returned(store):
    source, ids = store.runs.source, [store.trial.id]
    store.log(media=[{"tag": "i", "image": {"encoded": b"pixels"}}])
    key = source.read_blob_keys(Selection(ids, "images"), 1)[0].values[0][-1]
    assert b"".join(source.read_blob(ids, key)) == b"pixels"
    with pytest.raises(tensorloft.NotFound):
        source.read_blob([store.trial.id + 1], key)

    store.flip_a_bit(items)
    store.log(media=[{"tag": "t", "text": "longer than the image"}])
    store.flip_a_bit(items)

    with pytest.raises(tensorloft.CorruptData, match="series 'i'"):
        source.read_blob(ids, key)
    with pytest.raises(tensorloft.CorruptData, match="series 't'"):
        source.read_tensors(Selection(ids, "text"), 1)
    assert len(store.runs.check(deep=True)) == 2


def test_a_quick_check_finds_missing_rows(store):
    store.log([1, 2])
    store.log([3])
    store.run(chunks.delete().where(chunks.c.first_step == 3))
    assert store.runs.check(deep=False) == [
        "series 'loss' of trial 'a' (id 1) has 2 of its 3 points"
    ]


def test_deleting_an_experiment_leaves_no_row(store):
    store.log([1], media=[{"tag": "t", "text": "hello"}])
    store.runs.delete_experiment(ADMIN, store.trial.experiment_id)
    assert [store.run(count(table)) for table in (writers, series, chunks, items)] == [0] * 4
