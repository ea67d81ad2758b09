"""Making holes of an SQLite file's free pages, which gives them back with no room on the disk.

The layout is that of SQLite's file format, in which the leaves of the free list are never read.
"""

import logging
import mmap
import sqlite3
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

log = logging.getLogger(__name__)

_FIRST_TRUNK_AT: Final = 32
_WAIT_S: Final = 1


def size_bytes(path: Path) -> int:
    """Return how much of the file's length takes no disk space."""
    status = path.stat()
    return max(0, status.st_size - 512 * status.st_blocks)


def are_possible(path: Path) -> bool:
    """Say whether the filesystem has holes and the free list is sound. It reads all that is used.

    A damaged list could name a page that is in use.
    """
    try:
        with tempfile.TemporaryFile(dir=path.parent) as file:
            file.truncate(mmap.PAGESIZE)
            with mmap.mmap(file.fileno(), 0) as page:
                page.madvise(mmap.MADV_REMOVE)
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except (AttributeError, OSError, sqlite3.Error):
        return False


def make(path: Path) -> None:
    """Work in another process, since closing a file drops every lock that its process has on it."""
    command = sys.executable, "-I", __file__, path.resolve()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        log.warning("the database's free pages could not be given back: %s", cause)


def _make(path: Path) -> None:
    """Do nothing while a reader needs the log. The lock is its own, as the server may be killed."""
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as pages,
        closing(sqlite3.connect(path, _WAIT_S, isolation_level=None)) as connection,
    ):
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.execute("BEGIN IMMEDIATE")
        # With an empty log, the file is all that anyone sees or that a crash could bring back.
        if path.with_name(f"{path.name}-wal").stat().st_size:
            return
        [page_bytes] = connection.execute("PRAGMA page_size").fetchone()
        for leaves in _free_leaves(pages, page_bytes):
            for first, last in _runs(leaves):
                start = -(-(first - 1) * page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
                end = last * page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
                if start < end:
                    pages.madvise(mmap.MADV_REMOVE, start, end - start)


def _free_leaves(pages: mmap.mmap, page_bytes: int) -> Iterator[Sequence[int]]:
    """Yield the numbers, from 1, of the pages that each trunk of the free list names."""
    [trunk] = struct.unpack_from(">I", pages, _FIRST_TRUNK_AT)
    while trunk:
        at = (trunk - 1) * page_bytes
        trunk, count = struct.unpack_from(">II", pages, at)
        yield struct.unpack_from(f">{count}I", pages, at + 8)


def _runs(numbers: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Return the first and the last of each run of consecutive numbers."""
    every = set(numbers)
    firsts = sorted(each for each in every if each - 1 not in every)
    return zip(firsts, sorted(each for each in every if each + 1 not in every), strict=True)


if __name__ == "__main__":
    _make(Path(sys.argv[1]))
