"""Writing a pushed folder again. All of it is verified and on disk before any file has its name."""

import os
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Final

from blake3 import blake3

from tensorloft._core.batches import size_batches
from tensorloft._core.errors import InvalidInput, TensorloftError
from tensorloft._core.files import sync_folder
from tensorloft._core.limits import MIB
from tensorloft._core.progress import Progress
from tensorloft._formats.disk import FileRange, SourceFile
from tensorloft._formats.staging import writing_in
from tensorloft._values.manifests.decode import Fetch
from tensorloft._values.manifests.pieces import box_of
from tensorloft._values.manifests.sources import Box, LeafSelection
from tensorloft._values.structure.folders import check_folder, file_sizes
from tensorloft.proto.v1.manifest_pb2 import Folder, FolderFile

_BATCH_BYTES: Final = 32 * MIB
_RUN_BYTES: Final = 8 * MIB
_INDEX: Final = ".index.json"


def write_folder(
    folder: Folder,
    fetch: Fetch,
    target: Path,
    progress: Progress | None = None,
    made: Mapping[str, Callable[[IO[bytes]], None]] | None = None,
) -> list[Path]:
    """Make `target` hold the folder's files, and return them. Other files there are left alone.

    `fetch` knows the files by their positions. Those that are there already are not fetched.
    `made` has further files at the top, each with the function that writes it.
    """
    check_folder(folder)
    made = made or {}
    with writing_in(target):
        _check_target(folder, made, target)
        wanted = [
            number
            for number, file in enumerate(folder.files)
            if (target / file.path).is_symlink() or not has_bytes_of(target / file.path, file)
        ]
        is_new = not os.path.lexists(target)
        staging = (target.parent if is_new else target) / f".tensorloft-{secrets.token_hex(8)}"
        try:
            staging.mkdir(parents=True)
            _write_files(folder, wanted, fetch, staging, progress)
            for name, write in made.items():
                with (staging / name).open("xb") as stream:
                    write(stream)
                    stream.flush()
                    os.fsync(stream.fileno())
            _sync_folders(staging)
            if not (is_new and _renamed(staging, target)):
                _check_target(folder, made, target)
                _merge(folder, [*(folder.files[n].path for n in wanted), *made], staging, target)
            with suppress(OSError):
                sync_folder(target.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return [target / name for name in sorted([*file_sizes(folder), *made])]


def has_bytes_of(path: Path, stored: FolderFile) -> bool:
    size_bytes = stored.data.tensor.shape[0]
    with suppress(TensorloftError):
        file = SourceFile.of_any_kind(path)
        return file.size_bytes == size_bytes and all(
            _digest(FileRange(file, box.start[0], box.shape[0])) == piece.digest
            for piece in stored.data.tensor.pieces
            for box in [box_of(piece, (size_bytes,))]
        )
    return False


def _digest(source: FileRange) -> bytes:
    hasher = blake3()
    for chunk in source.chunks():
        hasher.update(chunk)
    return hasher.digest()


def _check_target(folder: Folder, made: Iterable[str], target: Path) -> None:
    if os.path.lexists(target) and not target.is_dir():
        raise InvalidInput(f"{target} exists and is not a folder; choose another name")
    names = {*file_sizes(folder), *made}
    for name in *names, *folder.empty_folders:
        if os.name == "nt" and ("\\" in name or ":" in name):
            raise InvalidInput(f"{name!r} cannot be the name of a file on Windows")
        parts = name.split("/")
        for depth in range(1, len(parts) + (name not in names)):
            path = target.joinpath(*parts[:depth])
            if path.is_symlink() or (path.exists() and not path.is_dir()):
                raise InvalidInput(
                    f"{path} is a link or a file where the version has a folder; remove it, or "
                    "pull to another folder"
                )
    for name in names:
        if (path := target / name).exists() and not (path.is_file() or path.is_symlink()):
            raise InvalidInput(f"{path} exists and is not a regular file; remove it")
        other = name.removesuffix(_INDEX) if name.endswith(_INDEX) else name + _INDEX
        if other not in names and os.path.exists(target / other):
            rival = "the shards" if name.endswith(_INDEX) else name
            raise InvalidInput(
                f"model loaders would read the existing {target / other} instead of {rival}; "
                "remove it"
            )


def _write_files(
    folder: Folder, wanted: Sequence[int], fetch: Fetch, staging: Path, progress: Progress | None
) -> None:
    sizes = list(file_sizes(folder).values())
    done_bytes, total_bytes = 0, sum(sizes[number] for number in wanted)
    arriving = _arriving(fetch, _batches(folder, wanted))
    for number in wanted:
        file = folder.files[number]
        try:
            (path := staging / file.path).parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            descriptor = os.open(path, flags, 0o777 if file.executable else 0o666)
        except FileExistsError:
            raise InvalidInput(
                f"{file.path!r} collides with another file of the version, because this file "
                "system ignores letter case or accents; pull to a file system that tells them "
                "apart"
            ) from None
        with open(descriptor, "wb") as stream:
            while stream.tell() < sizes[number]:
                done_bytes += stream.write(next(arriving))
                if progress:
                    progress(done_bytes, total_bytes)
            stream.flush()
            os.fsync(descriptor)
    for name in folder.empty_folders:
        (staging / name).mkdir(parents=True, exist_ok=True)


def _batches(folder: Folder, wanted: Sequence[int]) -> Iterator[list[LeafSelection]]:
    spans = [(number, *span) for number in wanted for span in _spans(folder.files[number])]
    boxes = [LeafSelection(number, Box((start,), (end - start,))) for number, start, end in spans]
    return size_batches(boxes, [end - start for _, start, end in spans], _BATCH_BYTES)


def _spans(file: FolderFile) -> Iterator[tuple[int, int]]:
    """Return each large piece, which any lane brings with no copy, and runs of the small ones."""
    size_bytes = file.data.tensor.shape[0]
    starts = sorted(box_of(piece, (size_bytes,)).start[0] for piece in file.data.tensor.pieces)
    cuts = [0]
    for start, end in pairwise([*starts, size_bytes]):
        if end - cuts[-1] > _RUN_BYTES and start > cuts[-1]:
            cuts.append(start)
        cuts += range(start + _BATCH_BYTES, end, _BATCH_BYTES)
    return pairwise([*cuts, size_bytes] if size_bytes else [])


def _arriving(fetch: Fetch, batches: Iterable[list[LeafSelection]]) -> Iterator[memoryview]:
    for batch in batches:
        arrived = deque(fetch(batch))
        while arrived:  # Each is let go of before the next batch comes.
            yield arrived.popleft().data


def _renamed(staging: Path, target: Path) -> bool:
    """Give the whole folder its name at once, unless another process has made it meanwhile."""
    try:
        staging.rename(target)
    except OSError:
        if not target.is_dir():
            raise
        return False
    return True


def _merge(folder: Folder, names: Sequence[str], staging: Path, target: Path) -> None:
    parents = {(target / name).parent for name in names}
    for parent in *parents, *(target / name for name in folder.empty_folders):
        parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (path := target / name).exists() and not path.is_symlink():
            (staging / name).chmod(path.stat().st_mode & 0o777)  # A private file stays private.
        (staging / name).replace(path)
    for parent in parents:
        with suppress(OSError):
            sync_folder(parent)


def _sync_folders(top: Path) -> None:
    for path, _, _ in os.walk(top):
        with suppress(OSError):  # Not every system can sync a folder.
            sync_folder(Path(path))
