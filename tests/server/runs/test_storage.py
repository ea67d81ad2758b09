"""How points lie in the catalog, and what happens when they are damaged there."""

import pytest
import sqlalchemy as sa

import tensorloft
from tensorloft_server.runs.series.source import Selection
from tensorloft_server.runs.tables import chunks, items, series, tiles, writers
from tests.server.runs.local_store import ADMIN


def count(table):
    return sa.select(sa.func.count()).select_from(table)


def test_many_small_appends_end_up_in_few_rows(store):
    for start in range(0, 10_000, 50):
        store.log(range(start, start + 50))

    assert 2 <= store.run(count(chunks)) <= 4 and store.run(count(tiles)) < 16
    assert store.run(sa.select(sa.func.sum(sa.func.length(chunks.c.data)))) < 17 * 10_000
    assert store.steps(raw=True) == list(range(10_000))
    assert store.runs.check(deep=True) == []


def test_points_that_extend_a_curve_keep_its_summary_current(store):
    for start in range(0, 30, 10):
        store.log(range(start, start + 10))
    store.run(tiles.delete())  # So a listing that read points would find none.
    [[trial], _] = store.runs.summarize(ADMIN, "sweep", [], 0, "", where="max('loss') == 14.5")
    assert [(each.count, each.least, each.last_step) for each in trial.scalars] == [(30, 0, 29)]


def test_damaged_points_are_never_returned_and_logging_goes_on(store):
    store.log([1], tag="sound")
    store.log([1, 2, 3])
    store.flip_a_bit(tiles)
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
    store.run(tiles.delete().where(tiles.c.min_step == 3))
    assert store.runs.check(deep=False) == [
        "series 'loss' of trial 'a' (id 1) has 2 of its 3 points"
    ]


def test_deleting_an_experiment_leaves_no_row(store):
    store.log([1], media=[{"tag": "t", "text": "hello"}])
    store.runs.delete_experiment(ADMIN, store.trial.experiment_id)
    store.domains.admin.collect(ADMIN, empty_trash=True)
    assert [store.run(count(table)) for table in (writers, series, tiles, items)] == [0] * 4
