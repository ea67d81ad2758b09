"""A backup on disk: an SQLite catalog, blobs, and `backup.json`, which lists and vouches for them.

The list is replaced last and atomically, so the folder always holds one whole backup or says that
it has none yet.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Final, Self

from xxhash import xxh3_128

from tensorloft._core.errors import Conflict, CorruptData, InvalidInput, NotFound
from tensorloft._core.files import sync_folder
from tensorloft._core.limits import MIB

LIST_FILE: Final = "backup.json"
_LAYOUT_VERSION: Final = 1
_SAFE_NAME: Final = re.compile(r"[a-z0-9][a-z0-9.-]*(/[a-z0-9][a-z0-9.-]*)*")


@dataclass(frozen=True)
class BackupFile:
    name: str
    """Its path in the folder."""
    size_bytes: int
    xxh3_128: str
    damaged: bool = False
    """It was so in the store already."""

    def __post_init__(self) -> None:
        _check_name(self.name)


@dataclass
class BackupFolder:
    path: Path
    store_id: str = ""
    catalog: BackupFile | None = None
    blobs: dict[str, BackupFile] = field(default_factory=dict)
    """By key."""
    last_sound: "BackupFolder | None" = None
    """While the store is damaged, the backup from before that, which may have the good copies."""

    @classmethod
    def at(cls, path: Path) -> Self:
        """Read the list, if the folder has one."""
        try:
            listed = json.loads((path / LIST_FILE).read_bytes())
            if listed["layout_version"] > _LAYOUT_VERSION:
                raise Conflict(f"the backup in {path} is from a newer release; upgrade Tensorloft")
            return cls._listed(path, listed)
        except FileNotFoundError:
            return cls(path)
        except NotADirectoryError:
            raise InvalidInput(f"{path} is not a folder; a backup must be a folder") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CorruptData(f"{path / LIST_FILE} is damaged; make a new backup") from None

    @classmethod
    def _listed(cls, path: Path, listed: dict[str, Any]) -> Self:
        catalog = None if listed["catalog"] is None else BackupFile(**listed["catalog"])
        blobs = {_check_name(key): BackupFile(**each) for key, each in listed["blobs"].items()}
        earlier = listed.get("last_sound")
        last_sound = None if earlier is None else cls._listed(path, earlier)
        if last_sound and not last_sound.catalog:
            raise ValueError("a sound backup has a catalog")
        return cls(path, listed["store_id"], catalog, blobs, last_sound)

    @classmethod
    def complete(cls, path: Path) -> Self:
        backup = cls.at(path)
        if backup.catalog is None:
            raise NotFound(f"{path} has no complete backup; make one with `tensorloft backup DIR`")
        return backup

    def read_catalog(self) -> Iterator[bytes]:
        assert self.catalog
        return self._read(self.catalog)

    def read_blob(self, key: str) -> Iterator[bytes]:
        return self._read(self.blobs[key])

    def files(self) -> list[BackupFile]:
        own = filter(None, (self.catalog, *self.blobs.values()))
        return [*own, *(self.last_sound.files() if self.last_sound else ())]

    def has(self, file: BackupFile) -> bool:
        path = self.path / file.name
        return path.is_file() and path.stat().st_size == file.size_bytes

    def write(self, name: str, chunks: Iterable[bytes]) -> BackupFile:
        """Write a file durably, for its owner alone. It appears whole or not at all."""
        path = self.path / _check_name(name)
        scratch = path.with_name(f"{path.name}.part")
        folders = [self.path / parent for parent in reversed(Path(name).parents)]
        for folder in folders:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        hasher = xxh3_128()
        try:
            with open(scratch, "wb", opener=partial(os.open, mode=0o600)) as file:
                for chunk in chunks:
                    hasher.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        for folder in folders:
            sync_folder(folder)
        return BackupFile(name, path.stat().st_size, hasher.hexdigest())

    def save_list(self) -> None:
        listed = {**asdict(self), "layout_version": _LAYOUT_VERSION}
        for each in filter(None, (listed, listed["last_sound"])):
            del each["path"]
        self.write(LIST_FILE, [json.dumps(listed, indent=1).encode()])

    def _read(self, file: BackupFile) -> Iterator[bytes]:
        """Yield the file's bytes, and raise at their end if they were not the right ones."""
        path, hasher = self.path / file.name, xxh3_128()
        if self.has(file):
            with path.open("rb") as opened:
                for chunk in iter(partial(opened.read, MIB), b""):
                    hasher.update(chunk)
                    yield chunk
        if hasher.hexdigest() != file.xxh3_128:
            raise CorruptData(f"{path} is missing or damaged; copy it again, or use another backup")


def _check_name(name: str) -> str:
    if not _SAFE_NAME.fullmatch(name):
        raise CorruptData(f"a backup cannot have a file named {name[:200]!r}")
    return name
