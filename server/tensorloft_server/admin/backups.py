"""Taking a backup of a live store: its catalog at one instant, and then the blobs of that."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Final

from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft_server.admin.copying import copy_catalog
from tensorloft_server.contents.leases import Leases
from tensorloft_server.contents.scanning import BlobListing
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.blobs import BlobStore
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.store import open_catalog

_SCRATCH: Final = "scratch"


class Snapshot:
    """The SQLite copy of a catalog, and the blobs of that which the caller does not hold."""

    def __init__(self, catalog: Catalog, store: BlobStore, held: Collection[str]) -> None:
        self.blobs = BlobListing(catalog, store, held)
        catalog.close()  # Folds its journal in, so that the one file is all of it.
        self._file = Path(catalog.url.database or "")
        self.total_bytes = self._file.stat().st_size + self.blobs.size_bytes

    def catalog_file(self) -> Iterator[bytes]:
        with self._file.open("rb") as file:
            yield from iter(partial(file.read, MESSAGE_BYTES), b"")


@contextmanager
def snapshot(runtime: Runtime, leases: Leases, held: Collection[str]) -> Iterator[Snapshot]:
    """Yield the store as it is now. No blob is collected until the block ends."""
    with (
        leases.held(None) as lease,
        scratch_folder(runtime.settings.data) as folder,
        closing(open_catalog(folder, None)) as copy,
    ):
        with runtime.catalog.read() as source, copy.schema_change() as target:
            copy_catalog(source, target)
        yield Snapshot(copy, runtime.blobs, held)
        with leases.transaction() as connection:
            leases.renew(connection, lease)  # Raises if it was lost, and blobs perhaps with it.


@contextmanager
def scratch_folder(data: Path) -> Iterator[Path]:
    """Yield a folder on the data folder's disk, since the system's may be memory."""
    (data / _SCRATCH).mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data / _SCRATCH) as folder:
        yield Path(folder)


def clear_scratch(data: Path) -> None:
    shutil.rmtree(data / _SCRATCH, ignore_errors=True)
