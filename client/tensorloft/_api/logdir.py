"""Finding the runs in a log folder, as TensorBoard does."""

import os
import stat
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

_NOT_SERVED: Final = {
    "projector": ("projector_config.pbtxt",),
    "profiler": (".profile-empty", ".xplane.pb", ".pt.trace.json", ".pt.trace.json.gz"),
}


class EventFile(NamedTuple):
    """An event file, as it was when the folder was read."""

    path: Path
    size_bytes: int
    modified_ns: int


def find_runs(logdir: Path, notice: Callable[[str], None]) -> Iterator[tuple[str, list[EventFile]]]:
    """Yield the name and event files of each run, sorted. `logdir` may be one event file."""
    if logdir.is_file():
        yield ".", list(_event_files([logdir], notice))
        return
    above: dict[str, set[str]] = {}
    for folder, folders, names in os.walk(
        logdir, onerror=lambda error: _unreadable(error, notice), followlinks=True
    ):
        parents, real = above.get(os.path.dirname(folder), set()), os.path.realpath(folder)
        if real in parents:  # A link to a folder that it lies in.
            folders.clear()
            continue
        above[folder] = parents | {real}
        folders.sort()
        for plugin, endings in _NOT_SERVED.items():
            if any(name.endswith(endings) for name in names):
                notice(
                    f"{folder} has files of the {plugin}, which are not sent: boards do not show "
                    f"the {plugin} yet, so use `tensorboard --logdir` for it"
                )
        paths = [Path(folder, name) for name in sorted(names) if is_event_file(name)]
        if files := list(_event_files(paths, notice)):
            yield escape_name(Path(folder).relative_to(logdir).as_posix()), files


def is_event_file(name: str) -> bool:
    # A hidden one is a copy in progress (rsync) or a file's attributes (macOS).
    return "tfevents" in name and not name.startswith(".") and not name.endswith(".profile-empty")


def escape_name(name: str) -> str:
    """Spell out what a file's name may hold and ours may not."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)


def _event_files(paths: list[Path], notice: Callable[[str], None]) -> Iterator[EventFile]:
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            _unreadable(error, notice)
            continue
        if stat.S_ISREG(status.st_mode):
            yield EventFile(path, status.st_size, status.st_mtime_ns)


def _unreadable(error: OSError, notice: Callable[[str], None]) -> None:
    notice(f"{error.filename} is not sent: {error.strerror}")
