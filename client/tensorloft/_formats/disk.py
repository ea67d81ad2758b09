"""Reading local files in bounded memory, with the operating system's errors turned into ours."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Final, NamedTuple, Self, TypeAlias

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.limits import MIB

PathName: TypeAlias = str | os.PathLike[str]

CHUNK_BYTES: Final = MIB

_LFS_POINTER: Final = re.compile(rb"(\xef\xbb\xbf)?\s*version https://(git-lfs|hawser)\.")
_NUMBERED: Final = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.\w+)", re.DOTALL | re.IGNORECASE)


def as_local_path(path: PathName) -> Path:
    """Expand `~`, but follow no link: in a Hugging Face cache only the link has the name."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"a file name must be a string or a Path, not {type(path).__name__}")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise InvalidInput(f"{text!r} cannot be the name of a file")
    return Path(os.path.expanduser(text))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        if path.is_symlink():
            raise NotFound(
                f"{path} is a link to {os.readlink(path)}, which is missing; download it again"
            ) from None
        raise NotFound(f"there is no file or folder {path}; check the path") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror or error}") from None


def sibling(path: Path, name: str) -> Path | None:
    """Return the file `name` beside `path`, in another letter case if only that exists."""
    if os.path.lexists(exact := path.parent / name):
        return exact
    try:
        alike = [p for p in exact.parent.iterdir() if p.name.casefold() == exact.name.casefold()]
    except OSError:
        return None
    return alike[0] if len(alike) == 1 else None


class NumberedName(NamedTuple):
    """A name such as `model-00001-of-00003.gguf`. Numbers start at 1."""

    stem: str
    number: int
    total: int
    suffix: str

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _NUMBERED.fullmatch(name)
        return cls(match[1], int(match[2]), int(match[3]), match[4]) if match else None

    def with_number(self, number: int) -> str:
        return f"{self.stem}-{number:05}-of-{self.total:05}{self.suffix}"

    def find_all(self, beside: Path) -> list[Path]:
        paths = []
        for name in map(self.with_number, range(1, self.total + 1)):
            if not (found := sibling(beside, name)):
                raise InvalidInput(
                    f"{beside} is one of {self.total} parts, but {name} is missing; put all of "
                    "them in one folder"
                )
            paths.append(found)
        return paths


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when first seen. A push reads it several times, and it must not change."""

    path: Path
    size_bytes: int
    head: bytes
    """Enough of its start to tell its format."""
    identity: tuple[int, ...]

    @classmethod
    def of_any_kind(cls, path: Path) -> Self:
        with reading(path):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InvalidInput(f"{path} is not a regular file; name a weights file on disk")
            with path.open("rb") as file:
                head = file.read(64)
        return cls(path, status.st_size, head, _identity(status))

    @classmethod
    def at(cls, path: Path) -> Self:
        """Return a file that is meant to hold weights."""
        file = cls.of_any_kind(path)
        if _LFS_POINTER.match(file.head):
            raise InvalidInput(
                f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in that "
                "repository, or download the file itself"
            )
        if not file.head:
            raise InvalidInput(f"{path} is empty; save or download it again")
        return file

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with reading(self.path), self.path.open("rb") as file:
            try:
                yield file
            except InvalidInput:
                self.check_status(os.fstat(file.fileno()))  # A change would be the truer cause.
                raise
            self.check_status(os.fstat(file.fileno()))

    def check_unchanged(self) -> None:
        with reading(self.path):
            self.check_status(self.path.stat())

    def check_status(self, status: os.stat_result) -> None:
        self._compare(_identity(status))

    def check_same_as(self, other: "SourceFile") -> None:
        self._compare(other.identity)

    def _compare(self, identity: tuple[int, ...]) -> None:
        if identity != self.identity:
            raise InvalidInput(
                f"{self.path} changed while it was being read; try again once it is complete"
            )


def read_chunks(stream: IO[bytes], size_bytes: int, subject: str) -> Iterator[memoryview]:
    """Yield the next `size_bytes` of a buffered stream, `CHUNK_BYTES` at a time."""
    for done in range(0, size_bytes, CHUNK_BYTES):
        wanted = min(CHUNK_BYTES, size_bytes - done)
        if len(chunk := stream.read(wanted)) < wanted:
            raise InvalidInput(f"{subject} is truncated: it ends inside a tensor")
        yield memoryview(chunk)


@dataclass(frozen=True, slots=True)
class FileRange:
    """A `ByteSource` that lies in a file just as it will be stored."""

    file: SourceFile
    offset: int
    size_bytes: int

    def chunks(self) -> Iterator[memoryview]:
        with self.file.open() as stream:
            stream.seek(self.offset)
            yield from read_chunks(stream, self.size_bytes, str(self.file.path))
