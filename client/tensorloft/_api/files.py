"""Pushing and pulling weights files and folders. Readers and writers are imported on first use."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tensorloft._api.loading import open_version, read_version
from tensorloft._api.saving import Save
from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput
from tensorloft._core.progress import Progress
from tensorloft._transport.download import Download
from tensorloft._transport.spool.saves import SpooledTree
from tensorloft._values.manifests.decode import Fetch
from tensorloft._values.manifests.sources import EncodedTree, LeafSelection
from tensorloft._values.structure.folders import FILES
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import as_path
from tensorloft._values.versions import Version
from tensorloft.proto.v1.manifest_pb2 import Folder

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
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> list[Path]:
    from tensorloft._formats.listing import as_patterns, is_matched
    from tensorloft._formats.writers import may_name_folder, write_weights
    from tensorloft._values.weights.export import Export

    included, excluded = as_patterns(include, "include"), as_patterns(exclude, "exclude")

    def is_wanted(name: str) -> bool:
        return (not included or is_matched(name, included)) and not is_matched(name, excluded)

    def write(opened: Download | SpooledTree) -> list[Path]:
        wants_all = not as_path(path) and shard_bytes is None and not dequantize
        if opened.manifest.HasField("folder") and wants_all and may_name_folder(file):
            return write_files(session, opened, file, progress, is_wanted)
        if included or excluded:
            raise InvalidInput(
                "`include` and `exclude` apply only when a pushed folder is pulled unchanged to a "
                f"folder; to write only some tensors of {opened.version.ref}, pass their path"
            )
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

    return read_version(session, ref, (), write)


def write_files(
    session: Session,
    version: Download | SpooledTree,
    folder: str | os.PathLike[str],
    progress: Progress | None = None,
    is_wanted: Callable[[str], bool] = lambda name: True,
) -> list[Path]:
    from tensorloft._formats.disk import as_local_path
    from tensorloft._formats.unpacking import write_folder

    manifest = version.outline.manifest
    if not manifest.HasField("folder"):
        raise InvalidInput(
            "the checkpoint was saved as a tree, not pushed as a folder; read it with `resume`, or "
            "choose another version"
        )
    stored = manifest.folder
    numbers = [number for number, file in enumerate(stored.files) if is_wanted(file.path)]
    chosen = Folder(
        files=[stored.files[number] for number in numbers],
        empty_folders=[each for each in stored.empty_folders if is_wanted(f"{each}/")],
    )
    weights: dict[str, Callable[[IO[bytes]], None]] = {}
    if isinstance(version, SpooledTree):
        fetch = _renumbered(version.fetch, [len(manifest.leaves) + each for each in numbers])
    else:
        fetch = _renumbered(open_version(session, version.version, (FILES,)).fetch, numbers)
        if stored.adds_weights:
            weights, progress = _published_weights(version, is_wanted, progress), None
    if not (numbers or weights) and (stored.files or stored.adds_weights):
        raise InvalidInput(
            "the include and exclude patterns leave no file to pull; `tensorloft show` lists the "
            "files"
        )
    return write_folder(chosen, fetch, as_local_path(folder), progress, weights)


def _published_weights(
    opened: Download, is_wanted: Callable[[str], bool], progress: Progress | None
) -> dict[str, Callable[[IO[bytes]], None]]:
    from tensorloft._formats.writers import write_layout
    from tensorloft._values.weights.export import Export
    from tensorloft._values.weights.models import published_weights

    export = Export(opened.version.ref, opened.outline, opened.chunks, progress=progress)
    files = published_weights(opened.outline, export.ref).items()
    return {name: partial(write_layout, export, file) for name, file in files if is_wanted(name)}


def _renumbered(fetch: Fetch, numbers: Sequence[int]) -> Fetch:
    return lambda wanted: fetch([LeafSelection(numbers[place], box) for place, box in wanted])


def list_files(session: Session, ref: str | Version) -> dict[str, int]:
    from tensorloft._values.weights.models import version_files

    opened = open_version(session, ref)
    files = version_files(opened.outline, opened.version.ref)
    return {path: file.size_bytes for path, file in files.items()}


def table(session: Session, ref: str | Version) -> "TensorTable":
    from tensorloft._formats.table import TensorTable
    from tensorloft._values.table import table_of

    stored = table_of(open_version(session, ref).outline)
    return TensorTable(stored.blocks, stored.tensors)


def file_metadata(session: Session, ref: str | Version) -> Mapping[str, Any]:
    from tensorloft._values.weights.export import origin_metadata

    opened = open_version(session, ref)
    return origin_metadata(opened.outline.manifest.origin, opened.version.ref)
