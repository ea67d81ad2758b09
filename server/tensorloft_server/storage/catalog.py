"""The SQL database: connections, transactions, and its failures as typed errors."""

import logging
import shutil
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Final, TypeAlias, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tensorloft._core.errors import (
    CorruptData,
    InvalidInput,
    StorageFull,
    TensorloftError,
    Unavailable,
)
from tensorloft._core.limits import MIB
from tensorloft._core.text import trimmed
from tensorloft_server.storage import shrinking
from tensorloft_server.storage.fair_lock import FairLock
from tensorloft_server.storage.reserved_space import ReservedSpace

log = logging.getLogger(__name__)

T = TypeVar("T")
AnyRow: TypeAlias = "sa.Row[*tuple[Any, ...]]"
AnySelect: TypeAlias = "sa.Select[*tuple[Any, ...]]"

_WAIT_S: Final = 30
_OLDEST_SQLITE: Final = 3, 35  # For RETURNING.
_NEARLY_FULL: Final = range(8 * MIB, 256 * MIB)
_IN_CLAUSE_VALUES: Final = 10_000
_WRITER_CACHE_KIB: Final = 16_384
# Without them, a call waits for hours on a database whose machine has vanished.
_LIBPQ_DEFAULTS: Final = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "15000",
    "application_name": "tensorloft",
    "client_encoding": "UTF8",
}
_OWN_TABLES: Final = (
    "FROM pg_class WHERE relkind = 'r' AND pg_has_role(relowner, 'USAGE') "
    "AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
)


class Catalog:
    """SQLite or PostgreSQL. Safe to share between threads; transactions must not nest.

    On SQLite, writers take turns on one connection, which also keeps clear of a race between
    writing connections in versions before 3.51.3. On PostgreSQL they run together at READ
    COMMITTED, so a read that decides a write needs `with_for_update()` or `lock`.
    """

    def __init__(self, url: str) -> None:
        self.url = _parse_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        check_database(url)
        self._write_lock = FairLock()
        self._path = Path(self.url.database or "")
        self._reserved_space = ReservedSpace(self._path.parent) if self.is_sqlite else None
        if self.is_sqlite:
            self._writer = _sqlite_engine(self.url, "BEGIN IMMEDIATE", pool_size=1, max_overflow=0)
            self._reader = _sqlite_engine(self.url, "BEGIN", pool_size=8, max_overflow=24)
        else:
            self._writer = _postgresql_engine(self.url)
            self._reader = self._writer.execution_options(isolation_level="REPEATABLE READ")

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Yield a connection that sees one snapshot."""
        with _typed_errors(), self._reader.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Yield a transaction, durable when the block ends and undone if it raises."""
        with _typed_errors(), self._exclusive_writer(), self._writer.begin() as connection:
            yield connection

    @contextmanager
    def schema_change(self) -> Iterator[sa.Connection]:
        """Yield a transaction in which no other process changes the schema."""
        with _typed_errors(), self._exclusive_writer(), self._writer.connect() as connection:
            driver: Any = connection.connection.driver_connection
            if self.is_sqlite:  # Rebuilding a table would otherwise cascade into its children.
                driver.execute("PRAGMA foreign_keys=OFF")
            try:
                with connection.begin():
                    if not self.is_sqlite:  # Another replica's migration may be long.
                        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                    self.lock(connection, "schema")
                    yield connection
            finally:
                if self.is_sqlite:
                    driver.execute("PRAGMA foreign_keys=ON")

    def lock(self, connection: sa.Connection, name: str, shared: bool = False) -> None:
        """Hold the lock `name`, across replicas, until the write transaction ends."""
        if not self.is_sqlite:
            take = sa.func.pg_advisory_xact_lock_shared if shared else sa.func.pg_advisory_xact_lock
            connection.execute(sa.select(take(zlib.crc32(name.encode()))))

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """Return an INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def make_room(self) -> None:
        """Call before deleting, so that it works on a full disk, and whenever space may be back."""
        if self._reserved_space:
            self._reserved_space.adjust()

    def size_bytes(self) -> int:
        """Return the disk space that it takes, with what is free inside it and SQLite's log."""
        if self.is_sqlite:
            return shrinking.size_bytes(self._path)
        with self.read() as connection:
            total = f"SELECT sum(pg_total_relation_size(oid)) {_OWN_TABLES}"
            return int(connection.exec_driver_sql(total).scalar() or 0)

    def free_bytes(self) -> int | None:
        """Return the room for more rows, which only SQLite can tell.

        Near the disk's end that includes the file's own free pages, while its log still has room.
        """
        if not self.is_sqlite:
            return None
        free_bytes = shutil.disk_usage(self._path.parent).free
        if free_bytes in _NEARLY_FULL:
            with self.read() as connection:
                free_bytes += shrinking.unused_bytes(connection)
        return free_bytes

    def shrink(self, stopping: threading.Event | None = None) -> int:
        """Give the space of deleted rows back to the disk, and return how many bytes that was.

        It works beside other writers, and does what it can on a full disk or until `stopping` is
        set. PostgreSQL gives back only the ends of its tables, and reuses the rest.
        """
        before_bytes = self.size_bytes()
        self.make_room()
        with suppress(StorageFull):
            if self.is_sqlite:
                shrinking.shrink(self._path, self._outside_transaction, stopping)
            else:
                with self._outside_transaction() as connection:
                    query = f"SELECT string_agg(oid::regclass::text, ', ') {_OWN_TABLES}"
                    if tables := connection.exec_driver_sql(query).scalar():
                        connection.exec_driver_sql(f"VACUUM (SKIP_LOCKED) {tables}")
        self.make_room()
        return max(0, before_bytes - self.size_bytes())

    def close(self) -> None:
        if self._reserved_space:
            self._reserved_space.release()
        self._reader.dispose()
        self._writer.dispose()

    @contextmanager
    def _outside_transaction(self) -> Iterator[sa.Connection]:
        options = {"no_begin": True} if self.is_sqlite else {"isolation_level": "AUTOCOMMIT"}
        with _typed_errors(), self._exclusive_writer(), self._writer.connect() as connection:
            yield connection.execution_options(**options)

    def _exclusive_writer(self) -> AbstractContextManager[object]:
        return _acquired(self._write_lock) if self.is_sqlite else nullcontext()


def check_database(url: str | None) -> None:
    """Raise `InvalidInput`, touching nothing, if this Python cannot use `url`. None is SQLite."""
    is_sqlite = not url or _parse_url(url).get_backend_name() == "sqlite"
    if is_sqlite and sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise InvalidInput(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the server needs 3.35 or newer. "
            "Install Tensorloft under a Python that brings its own, as `uv venv --managed-python` "
            "or `conda create -c conda-forge -n loft python` gives, or use PostgreSQL with "
            "--database postgresql://..."
        )


def batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Cut `values` so that each part fits in an IN clause on both databases."""
    for start in range(0, len(values), _IN_CLAUSE_VALUES):
        yield values[start : start + _IN_CLAUSE_VALUES]


@contextmanager
def _acquired(lock: FairLock) -> Iterator[None]:
    if not lock.acquire(_WAIT_S):
        raise Unavailable("the database is busy with other writes; try again")
    try:
        yield
    finally:
        lock.release()


def _parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(trimmed(text))
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidInput(
            "the database URL is malformed; write postgresql://USER:PASSWORD@HOST/NAME or "
            "sqlite:///FILE"
        ) from None
    backend = url.drivername.lower().partition("+")[0]
    if backend in ("postgresql", "postgres"):
        if "@" in (url.host or ""):
            raise InvalidInput("the database URL has an @ in its password; write that as %40")
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise InvalidInput(f"{backend} databases are not supported; use postgresql or sqlite")
    if url.database in (None, "", ":memory:"):
        raise InvalidInput("an SQLite database needs a file; write sqlite:///FILE")
    return url.set(drivername="sqlite", database=str(Path(url.database or "").expanduser()))


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url.set(query={**_LIBPQ_DEFAULTS, **url.query}),
        pool_size=8,
        max_overflow=16,
        pool_timeout=_WAIT_S,
        pool_pre_ping=True,
        pool_use_lifo=True,
        hide_parameters=True,
        isolation_level="READ COMMITTED",
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        # The keepalives free the locks of a replica whose machine has vanished.
        connection.execute(
            f"SET lock_timeout = '{_WAIT_S}s'; SET tcp_keepalives_idle = 10;"
            "SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
        )
        connection.commit()

    return engine


def _sqlite_engine(url: sa.URL, begin: str, **pool: int) -> sa.Engine:
    path = Path(url.database or "")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # SQLite gives its journal the same mode.
    engine = sa.create_engine(
        url,
        pool_timeout=_WAIT_S,
        pool_use_lifo=True,
        hide_parameters=True,
        connect_args={"isolation_level": None, "timeout": _WAIT_S, "check_same_thread": False},
        **pool,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        shrinking.make_shrinkable(connection)
        # Some builds zero each freed page through the log, so that deleting takes as much room.
        for pragma in (
            "journal_mode=WAL",
            "synchronous=FULL",
            "fullfsync=ON",  # On macOS, only this flushes the drive's cache.
            "foreign_keys=ON",
            "secure_delete=FAST",
        ):
            connection.execute(f"PRAGMA {pragma}")
        if begin == "BEGIN":
            connection.execute("PRAGMA query_only=ON")
        else:
            connection.execute(f"PRAGMA journal_size_limit={64 << 20}")
            # Digests fall anywhere in their index, so a large save changes most of its pages.
            connection.execute(f"PRAGMA cache_size=-{_WRITER_CACHE_KIB}")

    statement = sa.text(begin)

    @sa.event.listens_for(engine, "begin")
    def start(connection: sa.Connection) -> None:
        if not connection.get_execution_options().get("no_begin"):
            connection.execute(statement)

    return engine


@contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except sa.exc.TimeoutError:
        raise Unavailable("every database connection is busy; try again") from None
    except sa.exc.DBAPIError as error:
        typed = _translate_error(error)
        if typed is None:
            raise
        log.warning("database error: %s", " ".join(str(error.orig).split()))
        raise typed from error


def _translate_error(error: sa.exc.DBAPIError) -> TensorloftError | None:
    """Return the error that a caller should see, or None for a fault in our own SQL."""
    sqlite_name = getattr(error.orig, "sqlite_errorname", "")
    sqlstate = getattr(error.orig, "sqlstate", None) or ""
    # The second is what opening a file says, if there is no room for its log's index.
    if sqlite_name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE") or sqlstate == "53100":
        return StorageFull("the database's disk is full; free some space on it")
    if sqlite_name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return CorruptData("the database file is damaged; restore it from a backup")
    if sqlite_name == "SQLITE_ERROR" or sqlstate.startswith("54"):  # 54: past a built-in limit.
        return None
    if sqlstate == "42501":
        return Unavailable("the server's database user lacks a privilege; make it the owner")
    read_only = sqlstate == "25006"  # The primary has become a standby.
    if read_only or error.connection_invalidated or isinstance(error, sa.exc.OperationalError):
        return Unavailable("the server cannot use its database now; try again, and read its log")
    return None
