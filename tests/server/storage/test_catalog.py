"""What domains may count on, whichever database is underneath."""

import os
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from tensorloft import CorruptData, InvalidInput, Unavailable
from tensorloft._cli.serve import serve_command
from tensorloft_server.storage.catalog import Catalog, batches, check_database
from tensorloft_server.storage.fair_lock import FairLock
from tensorloft_server.storage.schema import BigId, Text
from tests.support.server import wait_for
from tests.support.trees import MIB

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
files = sa.Table(
    "files", tables, sa.Column("id", BigId, primary_key=True), sa.Column("data", sa.LargeBinary)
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


def add_files(catalog, count):
    data = [os.urandom(MIB) for _ in range(count)]
    for each in data:
        with catalog.write() as connection:
            connection.execute(files.insert().values(data=each))
    return data


def delete_files(catalog, which):
    with catalog.write() as connection:
        connection.execute(files.delete().where(which))


def shrinks_in_place(catalog):
    with closing(sqlite3.connect(catalog.url.database)) as connection:
        return connection.execute("PRAGMA auto_vacuum").fetchone() != (0,)


def test_deleting_takes_no_room_and_shrinking_gives_it_back(catalog):
    kept = add_files(catalog, 12)[:2]
    catalog.shrink()
    full_bytes = catalog.size_bytes()
    assert full_bytes > 12 * MIB
    delete_files(catalog, files.c.id > 2)
    assert catalog.size_bytes() < full_bytes + MIB
    assert catalog.shrink() > 9 * MIB
    assert catalog.size_bytes() < 3 * MIB
    assert sorted(kept) == column(catalog, files.c.data)
    with pytest.raises(ZeroDivisionError), catalog.write() as connection:  # Still a transaction.
        connection.execute(files.delete())
        raise ZeroDivisionError
    assert len(column(catalog, files.c.id)) == 2


@pytest.mark.parametrize("made_by_release", [False, True])
def test_sqlite_shrinks_around_what_stays_once_its_readers_have_left(tmp_path, made_by_release):
    path = tmp_path / "catalog.sqlite"
    if made_by_release:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
    with closing(Catalog(f"sqlite:///{path}")) as catalog:
        with catalog.schema_change() as connection:
            tables.create_all(connection)
        kept = add_files(catalog, 12)[-2:]
        assert shrinks_in_place(catalog) != made_by_release
        with catalog.read() as reader:
            assert reader.scalar(sa.select(sa.func.count()).select_from(files)) == 12
            delete_files(catalog, files.c.id <= 10)
            assert catalog.shrink() == 0
            assert len(reader.scalars(sa.select(files.c.data)).all()) == 12
        catalog.shrink()
        assert path.stat().st_size == catalog.size_bytes() < 3 * MIB
        assert shrinks_in_place(catalog) and column(catalog, files.c.data) == sorted(kept)


def test_with_no_room_for_a_rebuild_free_pages_are_reused(tmp_path, monkeypatch, caplog):
    path = tmp_path / "catalog.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    with closing(Catalog(f"sqlite:///{path}")) as catalog:
        with catalog.schema_change() as connection:
            tables.create_all(connection)
        monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=8 * MIB))
        data = add_files(catalog, 12)
        delete_files(catalog, files.c.id % 2 == 0)
        catalog.shrink()
        assert "must be rebuilt once" in caplog.text and not shrinks_in_place(catalog)

        more = add_files(catalog, 5)
        catalog.shrink()
        assert 12 * MIB < catalog.size_bytes() < 13 * MIB
        assert column(catalog, files.c.data) == sorted(data[::2] + more)
        delete_files(catalog, files.c.id > 1)
        catalog.shrink()
        assert shrinks_in_place(catalog) and column(catalog, files.c.data) == data[:1]
        assert path.stat().st_size < 2 * MIB


def test_free_pages_are_room_for_rows_while_the_disk_has_room_for_the_log(tmp_path, monkeypatch):
    with closing(Catalog(f"sqlite:///{tmp_path / 'catalog.sqlite'}")) as catalog:
        with catalog.schema_change() as connection:
            tables.create_all(connection)
        add_files(catalog, 12)
        delete_files(catalog, files.c.id <= 10)
        disk = SimpleNamespace(free=10 * MIB)
        monkeypatch.setattr("shutil.disk_usage", lambda path: disk)
        assert catalog.free_bytes() // MIB in (19, 20)
        disk.free = MIB
        assert catalog.free_bytes() == MIB


def test_a_loop_of_writes_lets_in_whoever_waits():
    lock, order = FairLock(), []

    def write(name):
        assert lock.acquire(30)
        order.append(name)
        lock.release()

    assert lock.acquire(0)
    assert not lock.acquire(0.01)
    others = [threading.Thread(target=write, args=(name,)) for name in "abc"]
    for count, other in enumerate(others, 2):
        other.start()
        wait_for(lambda count=count: len(lock._turns) == count)
    lock.release()
    write("loop")
    assert order == ["a", "b", "c", "loop"]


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
