"""Pushing and pulling weights files and folders. Readers and writers are imported on first use."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorloft._api.loading import open_version
from tensorloft._api.saving import Save
from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput
from tensorloft._core.progress import Progress
from tensorloft._transport.download import Download
from tensorloft._transport.spool.saves import SpooledTree
from tensorloft._values.manifests.decode import Fetch
from tensorloft._values.manifests.sources import EncodedTree, LeafSelection
from tensorloft._values.structure.folders import FILES, file_sizes
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import as_path
from tensorloft._values.versions import Version

if TYPE_CHECKING:
    from tensorloft._formats.table import TensorTable

log = logging.getLogger("tensorloft")


@dataclass(frozen=True)
class Push:
    """A file or a folder to be stored."""

    path: str | os.PathLike[str]
    exclude: str | Iterable[str] = ()
    notice: Callable[[str], object] | None = None
    rank: int = 0

    def now(self, save: Save, progress: Progress | None = None) -> Version:
        with self.read() as encoded:
            return save.now(encoded, progress)

    def later(self, save: Save) -> Future[Version]:
        from tensorloft._formats.holding import held

        with self.read() as encoded:
            return save.later(lambda pool: held(encoded))

    @contextmanager
    def read(self) -> Iterator[EncodedTree]:
        from tensorloft._formats.disk import as_local_path
        from tensorloft._formats.folders import read_folder
        from tensorloft._formats.listing import list_folder
        from tensorloft._formats.readers import read_weights

        local, notice = as_local_path(self.path), self.notice or _warn
        with ExitStack() as stack:
            if os.path.isdir(local):
                listing = list_folder(local, self.exclude, notice)
                yield read_folder(local, listing, stack, notice, is_first_rank=not self.rank)
            else:
                yield stack.enter_context(read_weights(local))


def _warn(text: str) -> None:
    log.warning("%s", text)


def pull(
    session: Session,
    ref: str | Version,
    file: str | os.PathLike[str],
    *,
    path: object = (),
    shard_bytes: int | None = None,
    dequantize: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[Path]:
    from tensorloft._formats.writers import may_name_folder, write_weights
    from tensorloft._values.weights.export import Export

    opened = open_version(session, ref)
    wants_all = not as_path(path) and shard_bytes is None and not dequantize
    if opened.manifest.HasField("folder") and wants_all and may_name_folder(file):
        return write_files(session, opened, file, progress)
    manifest, numbers = opened.outline.subtree(path)
    export = Export(
        opened.version.ref,
        opened.outline if manifest is opened.outline.manifest else Outline(manifest),
        lambda wanted: opened.chunks([numbers[number] for number in wanted]),
        metadata=opened.version.metadata,
        dequantize=dequantize,
        progress=progress,
    )
    return write_weights(export, file, shard_bytes)


def write_files(
    session: Session,
    version: Download | SpooledTree,
    folder: str | os.PathLike[str],
    progress: Progress | None = None,
) -> list[Path]:
    from tensorloft._formats.disk import as_local_path
    from tensorloft._formats.unpacking import write_folder

    manifest = version.outline.manifest
    if not manifest.HasField("folder"):
        raise InvalidInput(
            "the checkpoint is a tree, and was not pushed as a folder; read it with `resume`, or "
            "name another version"
        )
    if isinstance(version, SpooledTree):
        fetch = _after_leaves(version.fetch, len(manifest.leaves))
    else:
        fetch = open_version(session, version.version, (FILES,)).fetch
    return write_folder(manifest.folder, fetch, as_local_path(folder), progress)


def _after_leaves(fetch: Fetch, leaf_count: int) -> Fetch:
    return lambda wanted: fetch([LeafSelection(leaf_count + number, box) for number, box in wanted])


def list_files(session: Session, ref: str | Version) -> dict[str, int]:
    return file_sizes(open_version(session, ref).outline.manifest.folder)


def table(session: Session, ref: str | Version) -> "TensorTable":
    from tensorloft._formats.table import TensorTable
    from tensorloft._values.table import table_of

    stored = table_of(open_version(session, ref).outline)
    return TensorTable(stored.blocks, stored.tensors)


def file_metadata(session: Session, ref: str | Version) -> Mapping[str, Any]:
    from tensorloft._values.weights.export import origin_metadata

    opened = open_version(session, ref)
    return origin_metadata(opened.outline.manifest.origin, opened.version.ref)
