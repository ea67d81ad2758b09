"""The data folder: one server at a time, and the files that tell local clients how to connect."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from tensorloft._core.discovery import CONNECTION_FILE
from tensorloft._core.errors import Conflict, InvalidInput
from tensorloft._core.files import write_private
from tensorloft._core.text import trimmed

_TOKEN_FILE: Final = "admin-token"


@contextmanager
def locked(data: Path) -> Iterator[None]:
    """Hold the folder, or raise `Conflict`. `connection.json` exists only while a server does."""
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(data / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise InvalidInput(
            f"cannot use {data} as the data folder ({error.strerror}); choose another folder with "
            "--data"
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"the data folder {data} is in use by another Tensorloft server; stop that server, "
                "or choose another folder with --data"
            ) from None
        (data / CONNECTION_FILE).unlink(missing_ok=True)
        try:
            yield
        finally:
            (data / CONNECTION_FILE).unlink(missing_ok=True)
    finally:
        os.close(descriptor)


def saved_token(data: Path) -> str | None:
    """Return the admin token of the last start, so that a restart keeps clients working."""
    try:
        return trimmed((data / _TOKEN_FILE).read_text(encoding="utf-8", errors="replace")) or None
    except FileNotFoundError:
        return None


def save_token(data: Path, token: str) -> None:
    if token != saved_token(data):
        write_private(data / _TOKEN_FILE, token + "\n")


def announce(data: Path, connection: Mapping[str, str]) -> None:
    write_private(data / CONNECTION_FILE, json.dumps(connection, indent=2) + "\n")
