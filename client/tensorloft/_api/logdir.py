"""Finding the runs in a log folder, as TensorBoard does."""

import functools
import os
import stat
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

from google.protobuf import text_format

from tensorloft.proto.v1.embeddings_pb2 import ProjectorConfig

_PROJECTOR_CONFIG: Final = "projector_config.pbtxt"
_PROFILER_FILES: Final = (".profile-empty", ".xplane.pb", ".pt.trace.json", ".pt.trace.json.gz")


class LogFile(NamedTuple):
    """A file, as it was when the folder was read."""

    path: Path
    size_bytes: int
    modified_ns: int


class EmbeddingFiles(NamedTuple):
    """One entry of the projector's configuration."""

    name: str
    files: tuple[tuple[str, LogFile], ...]
    """Each with its field in `PutEmbeddingRequest`."""
    shape: tuple[int, ...]
    image_size: tuple[int, ...]


class Run(NamedTuple):
    """A folder with event files or embeddings."""

    name: str
    files: list[LogFile]
    embeddings: list[EmbeddingFiles]


def find_runs(
    logdir: Path,
    notice: Callable[[str], None],
    claim: Callable[[Path, list[str]], bool] = lambda folder, names: False,
) -> Iterator[Run]:
    """Yield each run, sorted. `logdir` may be one event file.

    Args:
        claim: Is shown each folder with the names of its files, and returns True to have it.
    """
    if logdir.is_file():
        yield Run(".", list(_regular_files([logdir], notice)), [])
        return
    above: dict[str, set[str]] = {}
    for folder, folders, names in os.walk(
        logdir, onerror=lambda error: _unreadable(error, notice), followlinks=True
    ):
        parents, real = above.get(os.path.dirname(folder), set()), os.path.realpath(folder)
        # The first is a link to a folder that it lies in.
        if real in parents or claim(Path(folder), names):
            folders.clear()
            continue
        above[folder] = parents | {real}
        folders.sort()
        if any(name.endswith(_PROFILER_FILES) for name in names):
            notice(
                f"{folder} has profiler files, which are not sent: boards do not show the "
                "profiler, so use `tensorboard --logdir` for it"
            )
        paths = [Path(folder, name) for name in sorted(names) if is_event_file(name)]
        files = list(_regular_files(paths, notice))
        embeddings = _embeddings(logdir, Path(folder), notice) if _PROJECTOR_CONFIG in names else []
        if files or embeddings:
            yield Run(escape_name(Path(folder).relative_to(logdir).as_posix()), files, embeddings)


def is_event_file(name: str) -> bool:
    # A hidden one is a copy in progress (rsync) or a file's attributes (macOS).
    return "tfevents" in name and not name.startswith(".") and not name.endswith(".profile-empty")


def escape_name(name: str) -> str:
    """Spell out what a file's name may hold and ours may not."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)


def _embeddings(logdir: Path, run: Path, notice: Callable[[str], None]) -> list[EmbeddingFiles]:
    """Return what a run's configuration names. Of entries with one name, the last counts."""
    config = run / _PROJECTOR_CONFIG
    try:
        entries = _parse(config.read_text("utf-8-sig")).embeddings if config.is_file() else ()
    except (OSError, UnicodeError, text_format.ParseError) as error:
        notice(f"{config} cannot be read, so its embeddings are not sent: {error}")
        return []
    roots = os.path.realpath(logdir), os.path.realpath(run)  # A run may be a link to elsewhere.

    def file_at(named: str) -> LogFile | None:
        path = Path(os.path.realpath(run / escape_name(named)))
        if not any(map(path.is_relative_to, roots)):
            notice(f"{config} names {named!r}, which is outside {logdir} and is not sent")
            return None
        return next(_regular_files([path], notice), None)

    found = {}
    for entry in entries:
        if not entry.tensor_path:
            notice(
                f"{config} has an embedding in a TensorFlow checkpoint, which is not sent; give "
                "it a `tensor_path`, or save the weights to the trial"
            )
            continue
        image_size = tuple(entry.sprite.single_image_dim)
        named = {
            "tensor": entry.tensor_path,
            "metadata": entry.metadata_path,
            "sprite_image": entry.sprite.image_path if len(image_size) == 2 else "",
            "bookmarks": entry.bookmarks_path,
        }
        files = {role: file for role, path in named.items() if path and (file := file_at(path))}
        name = escape_name(entry.tensor_name or entry.tensor_path)
        if "tensor" in files:
            shape, image_size = tuple(entry.tensor_shape), (*image_size, 0, 0)[:2]
            found[name] = EmbeddingFiles(name, tuple(files.items()), shape, image_size)
    return list(found.values())


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> ProjectorConfig:
    """Kept, because a folder that is followed is read every second."""
    return text_format.Parse(text, ProjectorConfig(), allow_unknown_field=True)


def _regular_files(paths: list[Path], notice: Callable[[str], None]) -> Iterator[LogFile]:
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            _unreadable(error, notice)
            continue
        if stat.S_ISREG(status.st_mode):
            yield LogFile(path, status.st_size, status.st_mtime_ns)


def _unreadable(error: OSError, notice: Callable[[str], None]) -> None:
    notice(f"{error.filename} is not sent: {error.strerror}")
