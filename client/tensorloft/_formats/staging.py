"""Writing files so that a failure leaves neither a partial file nor a damaged old one."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tensorloft._core.errors import InvalidInput, StorageFull
from tensorloft._core.files import sync_folder


class Staging:
    """Files of one folder that take their names only when all of them are on disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._temporaries: dict[Path, Path] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._temporaries)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        path = self._folder / name
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} exists and is not a regular file; choose another name")
        temporary = self._folder / f".tensorloft-{secrets.token_hex(8)}.partial"
        with temporary.open("xb") as file:
            self._temporaries[path] = temporary
            if path.exists():  # A private file stays private when it is replaced.
                temporary.chmod(path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _publish(self) -> None:
        for path, temporary in self._temporaries.items():
            temporary.replace(path)
        with suppress(OSError):  # Not every system can sync a folder.
            sync_folder(self._folder)

    def _discard(self) -> None:
        for temporary in self._temporaries.values():
            temporary.unlink(missing_ok=True)


@contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """Make `folder` if need be, and publish the files in the order made if the block succeeds."""
    staging = Staging(folder)
    with writing_in(folder):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            yield staging
            staging._publish()
        finally:
            with suppress(OSError):
                staging._discard()


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """If the block fails, remove the empty folders that it made, and name the disk's trouble."""
    made = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        yield
    except BaseException as error:
        for each in made:
            with suppress(OSError):
                each.rmdir()
        if not isinstance(error, OSError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull(
                f"the disk of {folder} is full; free some disk space or write elsewhere"
            ) from None
        raise InvalidInput(f"cannot write in {folder}: {error.strerror or error}") from None
