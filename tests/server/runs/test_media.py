"""Large media lies in the byte store: writing, reading, damage and room."""

import os
from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

import tensorloft
from tensorloft._core.settings import Settings
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.access.tables import workspaces
from tensorloft_server.contents.tables import blobs, contents, leases
from tensorloft_server.runs import trash
from tensorloft_server.runs.embeddings import Embedding, embedding_parts
from tensorloft_server.runs.series import items as item_store
from tensorloft_server.runs.series.columns import checksum
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.tables import chunks, items, series, tiles
from tensorloft_server.runs.wire import decode_report
from tensorloft_server.serve import offline
from tensorloft_server.storage.schema import now_us
from tensorloft_server.storage.store import migrate, open_catalog
from tests.server.runs.local_store import ADMIN, opened
from tests.support import events
from tests.support.trees import MIB


def log_images(store, images, first=0, tag="i"):
    points = enumerate(images, first)
    return store.log(media=[{"tag": tag, "step": n, "image": {"encoded": e}} for n, e in points])


def read_images(store, tag="i", trial="a"):
    found, token = [], ""
    while True:
        query = PointQuery(page_token=token)
        page, token = store.runs.read_media(ADMIN, "sweep", trial, tag, "images", query)
        found += [point.image.encoded for point in page]
        if not token:
            return found


def noise(count, size_bytes=50_000):
    return [os.urandom(size_bytes) for _ in range(count)]


def count(store, table):
    return store.run(sa.select(sa.func.count()).select_from(table))


def catalog_bytes(store):
    """Return what the series take in the catalog, having checked that they say so."""
    sums = [sa.select(sa.func.sum(sa.func.length(table.c.data))) for table in (chunks, items)]
    total = sum(store.run(each) or 0 for each in sums)
    assert total == store.run(sa.select(sa.func.sum(series.c.stored_bytes)))
    in_tiles = sa.func.length(tiles.c.data) + sa.func.length(tiles.c.outline)
    return total + (store.run(sa.select(sa.func.sum(in_tiles))) or 0)


def packs(store):
    return [store.runtime.blobs.local_path(e.key) for e in store.runtime.blobs.list("packs")]


def findings(store, deep=True):
    found = store.domains.admin.check(ADMIN, deep, trash=False)
    return [each.problem for each in found if hasattr(each, "problem")]


@pytest.fixture
def as_the_release(monkeypatch):
    """Return a function that logs images into the catalog, as storage format 1 did."""

    def log(store, images, **more):
        with monkeypatch.context() as patch:
            patch.setattr(item_store, "is_large", lambda kind, item: False)
            log_images(store, images, **more)

    return log


def test_a_batch_is_one_pack_and_what_repeats_is_stored_once(store):
    images, text = noise(5), "long " * 20_000
    log_images(store, [*images, images[0], b"small"])
    log_images(store, images, tag="again")
    for step in range(40):
        store.log([step])
    assert [count(store, each) for each in (blobs, contents, leases)] == [1, 5, 0]
    store.log(media=[{"tag": "t", "text": text}])

    assert catalog_bytes(store) < 3000
    assert read_images(store) == [*images, images[0], b"small"]
    source, ids = store.runs.source, [store.trial.id]
    assert text.encode() in source.read_tensors(Selection(ids, "text"), 9)[0].values[0]
    key = source.read_blob_keys(Selection(ids, "images", ["i"]), 9)[0].values[2][-1]
    assert b"".join(source.read_blob(ids, key)) == images[2]
    assert findings(store) == []


def test_a_crash_after_the_bytes_leaves_no_point_and_only_garbage(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tensorloft_server.runs.series.merging.store", lambda *_: 1 / 0)
        log_images(store, noise(2))
    assert (count(store, items), len(packs(store))) == (0, 1)
    store.domains.admin.collect(ADMIN, empty_trash=True)
    assert packs(store) == []


def test_a_read_follows_images_whose_pack_is_rewritten_meanwhile(store):
    images = noise(10)
    log_images(store, images)
    first, store.trial = store.trial, store.runs.open_trial(ADMIN, "sweep", "b")[0]
    log_images(store, images[:2])
    (old,) = packs(store)
    store.runs.delete_trial(ADMIN, first.id)
    read = store.runtime.blobs.read

    def collect_first(*arguments):
        store.runtime.blobs.read = read
        assert store.domains.admin.collect(ADMIN, empty_trash=True).rewritten_pack_count == 1
        return read(*arguments)

    store.runtime.blobs.read = collect_first
    assert read_images(store, trial="b") == images[:2]
    assert not old.exists()


@pytest.mark.parametrize("fault", ["changed", "missing"])
def test_damage_is_named_and_logging_the_image_again_mends_it(store, fault):
    images = noise(1)
    log_images(store, images)
    (pack,) = packs(store)
    pack.unlink()
    if fault == "changed":
        pack.write_bytes(images[0][::-1])
    source, ids = store.runs.source, [store.trial.id]
    key = source.read_blob_keys(Selection(ids, "images"), 9)[0].values[0][-1]  # Reads no image.

    (finding,) = findings(store, deep=fault == "changed")
    assert finding.startswith("series 'i' of trial 'a' (id 1) has 1 of its items in damaged")
    with pytest.raises(tensorloft.CorruptData, match="series 'i' of trial 'a'"):
        read_images(store)
    with pytest.raises(tensorloft.CorruptData, match="series 'i' of trial 'a'"):
        list(source.read_blob(ids, key))
    log_images(store, images, first=1)
    assert (read_images(store), findings(store)) == (images * 2, [])


def test_a_fork_shares_its_parents_images_and_outlives_it(loft):
    images = np.random.default_rng(0).random((3, 64, 64, 3))
    with loft.trial("sweep", "parent") as parent:
        for step, image in enumerate(images):
            parent.log_image("i", image, step=step)
        version = parent.save({"w": 1}, step=2)
    with loft.trial("sweep", "fork") as fork:
        fork.resume(version=version.ref)
        fork.log({"loss": 1}, step=3)
    expected = [each.encoded for each in loft.images("sweep", "parent", "i")]
    assert min(map(len, expected)) > item_store.MOST_INLINE_BYTES[SeriesKind.BLOBS]
    loft.delete_trial("sweep", "parent")
    loft.gc(empty_trash=True)
    assert [each.encoded for each in loft.images("sweep", "fork", "i")] == expected


def test_neighbours_in_a_bucket_are_one_request(s3, monkeypatch, tmp_path):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    with opened(tmp_path, blobs=s3.new_prefix()) as store:
        images, keys, read = noise(30), [], store.runtime.blobs.read
        for first in 0, 10, 20:
            log_images(store, images[first : first + 10], first)
        store.runtime.blobs.read = lambda key, *rest: keys.append(key) or read(key, *rest)
        assert read_images(store) == images
        assert len(keys) == len(set(keys)) == 3


def test_a_quota_refuses_media_but_no_retry_and_no_scalar(store):
    images = noise(2)
    log_images(store, images)
    store.run(workspaces.update().values(quota_bytes=10))
    store.sequence -= 1
    assert log_images(store, images) == (1, [])
    for more in noise(1), [b"small"]:
        with pytest.raises(tensorloft.QuotaExceeded):
            log_images(store, more, first=2)
    store.log([1])
    assert (read_images(store), store.steps(), len(packs(store))) == (images, [1], 1)


def test_the_reserve_refuses_points_but_no_retry_and_no_report(tmp_path):
    with opened(tmp_path) as store:
        store.log([1])
    with opened(tmp_path, reserve_mb=10**9) as store:
        assert store.log([1]) == (1, [])
        with pytest.raises(tensorloft.StorageFull, match="reserve"):
            store.log([2])
        with pytest.raises(tensorloft.StorageFull, match="reserve"):
            store.runs.files.append(ADMIN, store.trial.id, "f", 0, 0, [events.scalar(2, 1)])
        for state in "ATTEMPT_STATE_RUNNING", "ATTEMPT_STATE_FINISHED":
            request = pb.ReportAttemptRequest(trial_id=store.trial.id, attempt_key="k", state=state)
            store.runs.report_attempt(ADMIN, decode_report(request))
        assert store.steps() == [1]


def test_large_media_in_the_catalog_is_read_checked_and_freed_where_it_is(store, as_the_release):
    images = noise(12, MIB // 4)
    as_the_release(store, images[:10])
    log_images(store, images[10:], first=10)
    as_the_release(store, [b"x" * 9000, *images[:1]], tag="bad")
    store.run(items.update().where(items.c.data == b"x" * 9000).values(data=b"y" * 9000))
    store.domains.admin.collect(ADMIN, empty_trash=True)
    assert (read_images(store), catalog_bytes(store) // MIB) == (images, 2)
    (finding,) = findings(store)
    assert finding.startswith("series 'bad'")

    store.runs.delete_trial(ADMIN, store.trial.id)
    store.domains.admin.collect(ADMIN, empty_trash=True)
    assert (count(store, items), packs(store)) == (0, [])
    assert not store.catalog.is_sqlite or store.catalog.size_bytes() < MIB


def test_an_embedding_is_read_from_the_catalog_too_and_is_sent_again_once_damaged(store):
    halves, embeddings = noise(2, 8), store.runs.embeddings

    def put():
        new = Embedding(store.trial.id, "e", b"", 2, 2, 0, 0)
        embeddings.put(ADMIN, new, [("tensor", each) for each in halves])

    def read():
        (found,) = embeddings.of_trials([store.trial.id])
        return list(embeddings.read(found, "tensor"))

    put()
    as_it_was = {"content_id": None, "data": halves[0], "checksum": checksum(halves[0])}
    store.run(embedding_parts.update().filter_by(start=0).values(as_it_was))
    assert read() == halves

    (pack,) = packs(store)
    pack.unlink()
    assert findings(store) == ["embedding 'e' of trial 'a' (id 1) is damaged"]
    with pytest.raises(tensorloft.CorruptData, match="embedding 'e'"):
        read()
    assert embeddings.page(ADMIN, store.trial.id, 0, "") == ([], "")
    put()
    assert (read(), findings(store)) == (halves, [])


def test_a_moved_store_has_the_media_in_a_catalog_that_can_shrink(tmp_path):
    images, old, new = noise(3), tmp_path / "old", tmp_path / "new"
    with opened(old) as store:
        log_images(store, images)
    offline.move(Settings(data=old), Settings(data=new), lambda *_: None)
    with opened(new) as store:
        assert (read_images(store), findings(store)) == (images, [])
        with store.catalog.read() as connection:
            assert connection.exec_driver_sql("PRAGMA auto_vacuum").scalar()


def test_a_trial_that_is_half_removed_is_no_damage(store):
    log_images(store, noise(1))
    store.runs.delete_trial(ADMIN, store.trial.id)
    with store.catalog.write() as connection:
        trash.give_up(connection, now_us(), None)
    store.run(tiles.delete())
    assert findings(store) == []


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_migration_counts_each_series(database, request, tmp_path):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    with closing(open_catalog(tmp_path, url)) as catalog, catalog.schema_change() as connection:

        def insert(table, **row):
            connection.execute(sa.table(table, *map(sa.column, row)).insert().values(row))

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "tensorloft_migrations:.")
        command.upgrade(config, "0006")
        insert("workspaces", id=1, name="w", folded_name="w", created_us=0)
        insert("experiments", id=1, workspace_id=1, name="sweep", created_us=0)
        insert("trials", id=1, experiment_id=1, name="a", created_us=0, updated_us=0)
        counters = dict.fromkeys(["point_count", "max_step", "max_wall_time", "max_length"], 1)
        for number, data in enumerate([b"small", bytes(5000)], 1):
            names = dict.fromkeys(["tag", "tag_digest", "summary_metadata"], data[:9])
            insert("series", id=number, trial_id=1, kind=3, plugin="images", **names, **counters)
            place = {"series_id": number, "number": 0, "position": 0}
            insert("series_items", **place, checksum=checksum(data), data=data)
        migrate(connection)
        sizes = connection.scalars(sa.select(series.c.stored_bytes).order_by(series.c.id)).all()
        assert sizes == [5, 5000]
