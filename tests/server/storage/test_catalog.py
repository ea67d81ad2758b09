"""What domains may count on, whichever database is underneath."""

import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from tensorloft import CorruptData, InvalidInput, Unavailable
from tensorloft._cli.serve import serve_command
from tensorloft_server.storage.catalog import Catalog, batches, check_database
from tensorloft_server.storage.schema import BigId, Text

tables = sa.MetaData()
counters = sa.Table(
    "counters",
    tables,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("name", Text, unique=True),
    sa.Column("value", sa.BigInteger),
    sa.Column("parent_id", sa.ForeignKey("counters.id")),
    sqlite_autoincrement=True,
)


@pytest.fixture
def catalog(catalog):
    with catalog.schema_change() as connection:
        tables.create_all(connection)
        connection.execute(counters.insert().values(name="a", value=0))
    return catalog


def column(catalog, which):
    with catalog.read() as connection:
        return connection.scalars(sa.select(which).order_by(which)).all()


def test_a_write_that_raises_is_undone_schema_and_all(catalog):
    with pytest.raises(ZeroDivisionError), catalog.schema_change() as connection:
        connection.execute(counters.update().values(value=1))
        counters.drop(connection)
        raise ZeroDivisionError
    assert column(catalog, counters.c.value) == [0]


def test_a_read_sees_one_snapshot_and_holds_no_writer_up(catalog):
    with catalog.read() as reader:
        assert reader.scalar(sa.select(counters.c.value)) == 0
        with catalog.write() as writer:
            writer.execute(counters.update().values(value=2**62))
        assert reader.scalar(sa.select(counters.c.value)) == 0
    assert column(catalog, counters.c.value) == [2**62]


@pytest.mark.parametrize("guard", ["row", "name"])
def test_fifty_writers_lose_no_update(catalog, guard):
    def increment(_):
        with catalog.write() as connection:
            query = sa.select(counters.c.value)
            if guard == "name":
                catalog.lock(connection, "counter")
            value = connection.scalar(query.with_for_update() if guard == "row" else query)
            connection.execute(counters.update().values(value=value + 1))

    with ThreadPoolExecutor(50) as threads:
        list(threads.map(increment, range(150)))
    assert column(catalog, counters.c.value) == [150]


def test_text_sorts_by_its_bytes_and_a_conflict_spares_the_transaction(catalog):
    names = ["B", "a", "a b", "a/b", "ab", "é", "\U0001f600", "_"]
    with catalog.write() as connection:
        for name in names:
            connection.execute(catalog.insert(counters).values(name=name).on_conflict_do_nothing())
    assert column(catalog, counters.c.name) == sorted(names, key=str.encode)


def test_references_are_enforced_and_ids_are_not_reused(catalog):
    with pytest.raises(sa.exc.IntegrityError), catalog.write() as connection:
        connection.execute(counters.insert().values(parent_id=99))
    with catalog.write() as connection:
        connection.execute(counters.delete())
        assert connection.scalar(counters.insert().returning(counters.c.id)) > 1


def test_batches_fit_an_in_clause(catalog):
    with catalog.read() as connection:
        counts = [
            connection.scalar(sa.select(sa.func.count()).where(counters.c.id.in_(part)))
            for part in batches(range(70_000))
        ]
    assert sum(counts) == 1


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    (tmp_path / "notes").write_text("a page of notes " * 100)
    with pytest.raises(CorruptData), Catalog(f"sqlite:///{tmp_path}/notes").schema_change():
        pass
    assert (tmp_path / "notes").read_text() == "a page of notes " * 100


def test_a_user_who_may_not_make_tables_is_told_so(postgres, postgres_url):
    postgres.execute("CREATE USER guest PASSWORD 'p@ss'")
    url = f"\ufeff POSTGRES://guest:p%40ss@{postgres_url.partition('@')[2]}\r\n"
    with (
        closing(Catalog(url)) as catalog,
        pytest.raises(Unavailable, match="privilege"),
        catalog.schema_change() as connection,
    ):
        tables.create_all(connection)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("127.0.0.1:5432", "malformed"),
        ("postgresql://me:secret@127.0.0.1:port/loft", "malformed"),
        ("postgresql://me:sec@ret@127.0.0.1/loft", "%40"),
        ("mysql://me:secret@127.0.0.1/loft", "not supported"),
        ("sqlite://", "needs a file"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, complaint):
    with pytest.raises(InvalidInput, match=complaint) as caught:
        Catalog(url)
    assert "secret" not in str(caught.value)


def test_an_old_sqlite_is_named_with_its_remedy_before_anything_is_touched(monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(InvalidInput, match=r"SQLite 3\.34\.1.*3\.35.*conda"):
        serve_command(["--data", str(tmp_path / "data")], standalone_mode=False)
    with pytest.raises(InvalidInput, match=r"3\.35"):
        Catalog(f"sqlite:///{tmp_path}/catalog.sqlite")
    assert not list(tmp_path.iterdir())
    check_database("postgresql://loft@localhost/loft")


def test_windows_is_named_as_the_reason_that_the_server_does_not_start(monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(InvalidInput, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        serve_command(["--data", str(tmp_path / "data")], standalone_mode=False)
