"""Making a store from another with no server running: `restore` and `move`.

The blobs go first and the catalog last, in one transaction. So a copy that is cut off leaves no
store behind, and can simply be run again.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

import tensorloft_server.domains  # noqa: F401  (Declares every table.)
from tensorloft._core.backup_folder import BackupFolder
from tensorloft._core.errors import Conflict, CorruptData, InvalidInput, NotFound
from tensorloft._core.progress import Progress
from tensorloft._core.settings import Settings
from tensorloft._values.blocks import View
from tensorloft_server.admin.backups import scratch_folder
from tensorloft_server.admin.copying import copy_catalog
from tensorloft_server.contents.scanning import USED_BLOBS, BlobListing
from tensorloft_server.serve import datafolder
from tensorloft_server.storage import schema
from tensorloft_server.storage.blobs import BlobStore
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.folder import FolderBlobs
from tensorloft_server.storage.store import has_no_store, open_blobs, open_catalog, open_store


def restore(folder: Path, target: Settings, progress: Progress) -> None:
    """Make a new store from a backup, which is verified as it is read and left as it is."""
    backup = BackupFolder.complete(folder)
    for place in target.data, open_blobs(target.data, target.blobs).local_path(""):
        if place and place.resolve().is_relative_to(folder.resolve()):
            raise InvalidInput(
                f"{place} is inside the backup folder; restore to a folder outside the backup"
            )
    with (
        datafolder.locked(target.data),
        _empty_target(target) as (catalog, blobs),
        scratch_folder(target.data) as scratch,
    ):
        with (scratch / "catalog.sqlite").open("wb") as file:
            file.writelines(backup.read_catalog())
        with closing(open_catalog(scratch, None)) as source:
            with source.schema_change() as connection:
                connection.execute(sa.text("UPDATE store SET paired = 0"))
            open_store(source, FolderBlobs(scratch / "blobs"))  # Migrates it, or refuses it.
            write = _blob_writer(
                blobs, sum(each.size_bytes for each in backup.blobs.values()), progress
            )
            for key, each in backup.blobs.items():
                write(key, each.size_bytes, backup.read_blob(key))
            _copy_catalog_and_pair(source, catalog, blobs, backup.blobs)
    if damaged := sum(each.damaged for each in backup.blobs.values()):
        raise CorruptData(
            f"the store is restored, but {damaged:,} of its blobs were damaged before they were "
            "backed up; start the server and run `tensorloft fsck --deep` to list the affected "
            "tensors"
        )


def move(source: Settings, target: Settings, progress: Progress) -> None:
    """Copy a stopped server's store to another database and blob store, and leave it as it is."""
    with (
        datafolder.locked(source.data),
        closing(open_catalog(source.data, source.database)) as old,
    ):
        old_blobs = open_blobs(source.data, source.blobs)
        if has_no_store(old, old_blobs):
            raise NotFound(
                f"there is no store in {source.data}; set --data to the server's data folder"
            )
        open_store(old, old_blobs)
        with _empty_target(target) as (catalog, blobs):
            listing = BlobListing(old, old_blobs)
            write = _blob_writer(blobs, listing.size_bytes, progress)
            copied = set()
            for key, size_bytes, chunks in listing:
                write(key, size_bytes, chunks)
                copied.add(key)
                if listing.problems:
                    raise CorruptData(
                        f"the blob {key} is damaged, so nothing was moved; start the server, "
                        "repair or delete what `tensorloft fsck --deep` reports, and then run "
                        "`tensorloft gc`"
                    )
            _copy_catalog_and_pair(old, catalog, blobs, copied)


@contextmanager
def _empty_target(target: Settings) -> Iterator[tuple[Catalog, BlobStore]]:
    blobs = open_blobs(target.data, target.blobs)
    with closing(open_catalog(target.data, target.database)) as catalog:
        if not has_no_store(catalog, blobs):
            raise Conflict(
                "the target database or blob store already holds a store, so nothing was changed; "
                "use an empty database and an empty blob store"
            )
        yield catalog, blobs


def _blob_writer(
    blobs: BlobStore, total_bytes: int, progress: Progress
) -> Callable[[str, int, Iterable[View]], None]:
    done_bytes = 0

    def write(key: str, size_bytes: int, chunks: Iterable[View]) -> None:
        nonlocal done_bytes
        with blobs.create(key, size_bytes) as blob:
            for chunk in chunks:
                blob.write(chunk)
                done_bytes += len(chunk)
                progress(done_bytes, total_bytes)

    return write


def _copy_catalog_and_pair(
    source: Catalog, catalog: Catalog, blobs: BlobStore, copied: Container[str]
) -> None:
    with source.read() as reading, catalog.schema_change() as writing:
        if not all(blob.key in copied for blob in reading.execute(USED_BLOBS).all()):
            raise Conflict(
                "the store changed while it was being copied; stop every server that uses the "
                "store, and try again"
            )
        copy_catalog(reading, writing)
        writing.execute(schema.store.update().values(paired=False))
    open_store(catalog, blobs)
