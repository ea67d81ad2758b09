"""Giving an SQLite file's free pages back to its disk."""

import logging
import shutil
import sqlite3
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Final, TypeAlias

import sqlalchemy as sa

from tensorloft._core.limits import MIB
from tensorloft._core.units import human_bytes

log = logging.getLogger(__name__)

Turn: TypeAlias = Callable[[], AbstractContextManager[sa.Connection]]
"""Yields the one writing connection, outside any transaction."""

_STEP_PAGES: Final = 512
_READERS_WAIT_MS: Final = 100
_MOST_WAITS: Final = 10
# Rebuilding stops every writer, so it waits until this share of the file is free.
_WORTH_REBUILDING: Final = 0.1
_COPIED_IN_MEMORY_BYTES: Final = 256 * MIB
_REBUILD_SLACK_BYTES: Final = 4 * MIB


def make_shrinkable(connection: sqlite3.Connection) -> None:
    """Call before anything is written to a file. One that has pages already is left as it is."""
    if not connection.execute("PRAGMA page_count").fetchone()[0]:
        connection.execute("PRAGMA auto_vacuum=INCREMENTAL")


def size_bytes(path: Path) -> int:
    """Return the disk space that the file and its log take."""
    total = 0
    for suffix in "", "-wal":
        with suppress(FileNotFoundError):
            total += path.with_name(path.name + suffix).stat().st_size
    return total


def unused_bytes(connection: sa.Connection) -> int:
    """Return the disk space that the file's free pages take."""
    return _pragma(connection, "freelist_count") * _pragma(connection, "page_size")


def _is_shrinkable(connection: sa.Connection) -> bool:
    """Say whether the file can shrink in place. Otherwise it has to be rebuilt, once."""
    _pragma(connection, "page_count")  # Rereads the header, which a rebuild may have changed.
    return bool(_pragma(connection, "auto_vacuum"))


def shrink(path: Path, turn: Turn, stopping: threading.Event | None) -> None:
    """Cut the free pages off the file, a few in each turn, and then empty its log."""
    with turn() as connection:
        if not _is_shrinkable(connection):
            _rebuild(connection, path)
    waits = 0
    while waits < _MOST_WAITS and not (stopping and stopping.is_set()):
        with turn() as connection:
            has_more = _is_shrinkable(connection) and _pragma(connection, "freelist_count")
            # Each step reuses the log's space, which a reader of an older snapshot prevents.
            if not _checkpoint(connection, "RESTART" if has_more else "TRUNCATE"):
                waits += 1
            elif has_more:
                waits = 0
                _run_to_end(connection, f"PRAGMA incremental_vacuum({_STEP_PAGES})")
            else:
                return


def _rebuild(connection: sa.Connection, path: Path) -> None:
    """Write the file anew as one that can shrink, which takes a temporary copy and a log."""
    file_bytes = _pragma(connection, "page_count") * _pragma(connection, "page_size")
    free_bytes = unused_bytes(connection)
    if free_bytes < _WORTH_REBUILDING * file_bytes:
        return
    _checkpoint(connection, "TRUNCATE")
    copy_bytes = file_bytes - free_bytes
    place, copy_count = ("MEMORY", 1) if copy_bytes <= _COPIED_IN_MEMORY_BYTES else ("FILE", 2)
    needed_bytes = copy_count * copy_bytes + _REBUILD_SLACK_BYTES
    if (lacking_bytes := needed_bytes - shutil.disk_usage(path.parent).free) > 0:
        log.warning(
            "the database must be rebuilt once before it can shrink, and the rebuild needs %s more "
            "free disk space; delete more data or add disk space, and then run `tensorloft gc`",
            human_bytes(lacking_bytes),
        )
        return
    try:
        _run_to_end(
            connection, f"PRAGMA temp_store={place}; PRAGMA auto_vacuum=INCREMENTAL; VACUUM"
        )
    except sa.exc.OperationalError as error:  # The log must still be emptied.
        log.warning("the database could not be rebuilt to shrink it: %s", error.orig)
    finally:
        _run_to_end(connection, "PRAGMA temp_store=DEFAULT")


def _checkpoint(connection: sa.Connection, mode: str) -> bool:
    """Fold the log into the file, and say whether readers let it finish."""
    usual_ms = _pragma(connection, "busy_timeout")
    _pragma(connection, f"busy_timeout={_READERS_WAIT_MS}")
    try:
        return not _pragma(connection, f"wal_checkpoint({mode})")
    finally:
        _pragma(connection, f"busy_timeout={usual_ms}")


def _pragma(connection: sa.Connection, text: str) -> int:
    return int(connection.exec_driver_sql(f"PRAGMA {text}").scalar_one())


def _run_to_end(connection: sa.Connection, script: str) -> None:
    """Run it by `executescript`, as `execute` stops a vacuum after its first page."""
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    try:
        driver.executescript(script)
    except sqlite3.Error as error:
        raise sa.exc.DBAPIError.instance(script, None, error, sqlite3.Error) from error
