"""Receiving a backup from the server."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final

from tensorloft._core.backup_folder import LIST_FILE, BackupFile, BackupFolder
from tensorloft._core.errors import Conflict, CorruptData, InvalidInput, Unavailable
from tensorloft._core.progress import Progress
from tensorloft._transport.connection import Connection
from tensorloft.proto.v1 import admin_pb2 as pb
from tensorloft.proto.v1.admin_pb2_grpc import AdminServiceStub

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_KEYS_PER_MESSAGE: Final = 20_000


def back_up(connection: Connection, path: Path, progress: Progress | None) -> int:
    is_a_store = (path / "blobs/store.json").exists()
    if is_a_store or (not BackupFolder.at(path).store_id and _has_other_files(path)):
        raise InvalidInput(
            f"{path} contains files that are not part of a backup; choose a new or empty folder"
        )
    with _locked(path):
        return _update(connection, BackupFolder.at(path), progress)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Two backups at once would each remove the other's files."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path / ".lock", "wb", opener=partial(os.open, mode=0o600)) as lock:
        try:
            if sys.platform == "win32":
                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Conflict(
                f"another backup into {path} is running; wait for it to finish"
            ) from None
        yield


def _update(connection: Connection, old: BackupFolder, progress: Progress | None) -> int:
    path = old.path
    held = [key for key, file in old.blobs.items() if old.has(file) and not file.damaged]
    requests = [
        pb.BackupRequest(store_id=old.store_id, held_blob_keys=held[at : at + _KEYS_PER_MESSAGE])
        for at in range(0, len(held) or 1, _KEYS_PER_MESSAGE)
    ]

    def begin() -> tuple[pb.BackupHeader, Iterator[pb.BackupResponse]]:
        stream = connection.stub(AdminServiceStub).Backup(iter(requests))
        return next(stream).header, stream

    header, responses = connection.retrying(begin)
    old.store_id = header.store_id
    old.save_list()
    new = BackupFolder(path, header.store_id)
    done_bytes = 0

    def receive(name: str) -> BackupFile:
        end = pb.BackupResponse()

        def chunks() -> Iterator[bytes]:
            nonlocal done_bytes, end
            for end in responses:
                if not (data := end.data):
                    return
                yield data
                done_bytes += len(data)
                if progress:
                    progress(done_bytes, header.total_bytes)

        file = new.write(name, chunks())
        if file.xxh3_128 != end.end.checksum.hex():
            raise CorruptData(f"{name} was damaged in transit; run the backup again")
        return replace(file, damaged=end.end.damaged)

    try:
        for response in responses:
            if response.HasField("summary"):
                break
            if not (key := response.start.blob_key):
                new.catalog = receive(f"catalog-{secrets.token_hex(4)}.sqlite")
            elif response.start.held:
                new.blobs[key] = old.blobs[key]
            else:
                new.blobs[key] = receive(f"blobs/{key}")
        else:
            raise Unavailable(
                "the backup was interrupted; run it again to continue where it stopped"
            )
    except BaseException:
        with suppress(OSError):  # The old backup stands, and the next try need not repeat these.
            old.blobs |= new.blobs
            old.save_list()
            _remove_unlisted(old)
        raise
    if (damaged := response.summary.damaged_piece_count) and old.catalog:
        new.last_sound = old.last_sound or old
    new.save_list()
    _remove_unlisted(new)
    if damaged:
        raise CorruptData(
            f"the backup is complete, but {damaged:,} pieces were already damaged in the store; "
            "the last backup from before the damage is kept in the same folder, for `tensorloft "
            "fsck --repair`"
        )
    return done_bytes


def _has_other_files(path: Path) -> bool:
    harmless = {"lost+found", f"{LIST_FILE}.part"}
    names = (each.name for each in path.iterdir()) if path.exists() else ()
    return any(name not in harmless and not name.startswith(".") for name in names)


def _remove_unlisted(backup: BackupFolder) -> None:
    listed = {backup.path / file.name for file in backup.files()}
    for path in *backup.path.glob("catalog-*.sqlite*"), *backup.path.glob("blobs/packs/*/*"):
        if path not in listed:
            path.unlink()
