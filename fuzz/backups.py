"""A backup's list, and the two files that it vouches for."""

import tempfile
from contextlib import suppress
from pathlib import Path

from fuzz.folders import NEXT_FILE, folder_of
from tensorloft import Conflict, CorruptData, NotFound
from tensorloft._core.backup_folder import LIST_FILE, BackupFolder

_NAMES = (LIST_FILE, "catalog", "blobs/a")
_CONTENT = b"sound"


def seeds() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        backup = BackupFolder(Path(folder), "store")
        backup.catalog, backup.blobs["a"] = (backup.write(name, [_CONTENT]) for name in _NAMES[1:])
        backup.save_list()
        return [NEXT_FILE.join(Path(folder, name).read_bytes() for name in _NAMES)]


def check(data: bytes) -> None:
    with folder_of(data, _NAMES) as path, suppress(Conflict, CorruptData, NotFound):
        backup = BackupFolder.complete(path)
        sum(each.size_bytes for each in backup.blobs.values())
        for chunks in backup.read_catalog(), *map(backup.read_blob, backup.blobs):
            assert b"".join(chunks) in (_CONTENT, b"")  # A fuzzer guesses the hash of nothing.
