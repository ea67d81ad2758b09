"""Opening a store: migration, and the refusal of anything that is not one whole store."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

import tensorloft_server.domains  # noqa: F401 (declares every table)
from tensorloft import Conflict, CorruptData
from tensorloft_server.storage import schema
from tensorloft_server.storage.store import (
    FORMAT_VERSION,
    MARKER_KEY,
    open_blobs,
    open_catalog,
    open_store,
)


@pytest.fixture
def blobs(tmp_path):
    return open_blobs(tmp_path, None)


def contents(catalog, blobs):
    tables = sa.MetaData()
    with catalog.read() as connection:
        tables.reflect(connection)
        rows = {
            name: connection.execute(each.select()).all() for name, each in tables.tables.items()
        }
    return rows, {each.key: blobs.local_path(each.key).read_bytes() for each in blobs.list("")}


def assert_refused_untouched(catalog, blobs, error, match):
    before = contents(catalog, blobs)
    with pytest.raises(error, match=match):
        open_store(catalog, blobs)
    assert contents(catalog, blobs) == before


def test_the_models_equal_the_migrated_schema(catalog, blobs):
    open_store(catalog, blobs)
    with catalog.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_opening_again_changes_nothing(catalog, blobs):
    first, before = open_store(catalog, blobs), contents(catalog, blobs)
    assert open_store(catalog, blobs) == first
    assert contents(catalog, blobs) == before


def test_replicas_that_start_together_make_one_store(postgres_url, tmp_path, blobs):
    catalogs = [open_catalog(tmp_path, postgres_url) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        stores = list(threads.map(lambda each: open_store(each, blobs), catalogs))
    for each in catalogs:
        each.close()
    assert len({(each.id, each.secret) for each in stores}) == 1


def test_a_first_start_that_was_cut_off_before_the_marker_is_finished(catalog, blobs):
    store_id = open_store(catalog, blobs).id
    blobs.delete(MARKER_KEY)
    with catalog.write() as connection:
        connection.execute(schema.store.update().values(paired=False))
    assert open_store(catalog, blobs).id == store_id
    assert json.loads(blobs.local_path(MARKER_KEY).read_text())["id"] == store_id


@pytest.mark.parametrize("catalog_format", [1, FORMAT_VERSION], ids=["both", "cut off between"])
def test_a_store_of_an_earlier_format_is_marked_with_the_present(catalog, blobs, catalog_format):
    store_id = open_store(catalog, blobs).id
    with catalog.write() as connection:
        connection.execute(schema.store.update().values(format_version=catalog_format))
    blobs.local_path(MARKER_KEY).write_text(json.dumps({"id": store_id, "format_version": 1}))
    open_store(catalog, blobs)
    with catalog.read() as connection:
        assert connection.scalar(sa.select(schema.store.c.format_version)) == FORMAT_VERSION
    marker = json.loads(blobs.local_path(MARKER_KEY).read_text())
    assert marker == {"id": store_id, "format_version": FORMAT_VERSION}


@pytest.mark.parametrize(
    "change",
    ["UPDATE store SET format_version = 99", "UPDATE alembic_version SET version_num = 'later'"],
)
def test_a_database_from_a_newer_release_is_refused(catalog, blobs, change):
    open_store(catalog, blobs)
    with catalog.write() as connection:
        connection.exec_driver_sql(change)
    assert_refused_untouched(catalog, blobs, Conflict, "upgrade Tensorloft")


def test_blobs_from_a_newer_release_or_with_a_damaged_marker_are_refused(catalog, blobs):
    store_id = open_store(catalog, blobs).id
    blobs.local_path(MARKER_KEY).write_text(json.dumps({"id": store_id, "format_version": 99}))
    assert_refused_untouched(catalog, blobs, Conflict, "upgrade Tensorloft")
    blobs.local_path(MARKER_KEY).write_text("{")
    assert_refused_untouched(catalog, blobs, CorruptData, MARKER_KEY)


def test_a_database_and_blobs_that_do_not_belong_together_are_refused(catalog, blobs, tmp_path):
    other = open_store(open_catalog(tmp_path / "other", None), open_blobs(tmp_path / "other", None))
    other.catalog.close()
    assert_refused_untouched(catalog, other.blobs, Conflict, r"database \(empty\)")
    open_store(catalog, blobs)
    assert_refused_untouched(catalog, other.blobs, Conflict, "do not belong together")
    assert_refused_untouched(
        catalog, open_blobs(tmp_path / "new", None), Conflict, r"blobs \(empty"
    )


def test_another_programs_database_is_refused(catalog, blobs):
    with catalog.write() as connection:
        connection.exec_driver_sql("CREATE TABLE users (email TEXT)")
    assert_refused_untouched(catalog, blobs, Conflict, "another program's table 'users'")
