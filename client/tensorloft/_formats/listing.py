"""Which files of a folder are pushed or pulled."""

import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import TREE_NODES
from tensorloft._formats.detect import has_weights_suffix
from tensorloft._formats.disk import SourceFile, reading

Notice = Callable[[str], object]

# Hidden, but a Zarr or a torch.distributed checkpoint cannot be read without them.
_ZARR_NAMES: Final = (".zarray", ".zattrs", ".zgroup", ".zmetadata")
_DCP_INDEX: Final = ".metadata"
_DCP_SUFFIX: Final = ".distcp"
# A pickle of all of a Trainer's arguments, which cannot be masked and which resuming does not need.
_TRAINER_ARGUMENTS: Final = "training_args.bin"


@dataclass
class Listing:
    """A folder's files and empty folders, by their relative paths."""

    files: dict[str, SourceFile] = field(default_factory=dict)
    executables: set[str] = field(default_factory=set)
    empty_folders: list[str] = field(default_factory=list)


def as_patterns(given: str | Iterable[str], argument: str) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidInput(f'{argument} takes patterns such as "*.pt", not {patterns!r:.200}')
    return patterns


def is_matched(relative: str, patterns: list[str]) -> bool:
    """Whether the patterns match a path or a folder around it. A folder's path ends in "/"."""
    parts = relative.split("/")
    places = [("/".join(parts[:n]), n < len(parts)) for n in range(1, len(parts) + bool(parts[-1]))]
    matching = [p for p in patterns if any(_matches(*at, p.removeprefix("!")) for at in places)]
    return bool(matching) and not matching[-1].startswith("!")


def list_folder(folder: Path, exclude: str | Iterable[str], notice: Notice) -> Listing:
    """Follow links, as a Hugging Face cache has nothing else, and tell `notice` what is skipped."""
    patterns = as_patterns(exclude, "exclude")
    listing = Listing()
    pending = [(folder, "", {os.path.realpath(folder)})]
    while pending:
        parent, prefix, ancestors = pending.pop()
        with reading(parent):
            names = sorted(os.listdir(parent))
        if prefix and not names:
            listing.empty_folders.append(prefix[:-1])
        for name in names:
            path, relative = parent / name, prefix + name
            if reason := _reason_to_skip(path, relative, names, patterns, ancestors):
                notice(f"skipped {relative}{'/' * os.path.isdir(path)}: {reason}")
                continue
            try:
                relative.encode()
            except UnicodeError:
                raise InvalidInput(
                    f"the name of {os.fsencode(path)!r} is not UTF-8; rename or exclude it"
                ) from None
            if os.path.isdir(path):
                pending.append((path, f"{relative}/", ancestors | {os.path.realpath(path)}))
                continue
            listing.files[relative] = SourceFile.of_any_kind(path)
            TREE_NODES.check(len(listing.files), str(folder))
            with reading(path):
                if path.stat().st_mode & stat.S_IXUSR:
                    listing.executables.add(relative)
    listing.files = dict(sorted(listing.files.items()))
    listing.empty_folders.sort()
    return listing


def _reason_to_skip(
    path: Path, relative: str, siblings: list[str], patterns: list[str], ancestors: set[str]
) -> str | None:
    is_folder = os.path.isdir(path)
    matching = [each for each in patterns if _matches(relative, is_folder, each.removeprefix("!"))]
    if matching:  # As in `.gitignore`, the last one decides, and "!" keeps the file.
        if not matching[-1].startswith("!"):
            return f"it matches {matching[-1]!r}"
    elif path.name == _TRAINER_ARGUMENTS:
        return (
            "it may hold secrets; to store it anyway, add the exclude pattern "
            f"'!{_TRAINER_ARGUMENTS}'"
        )
    elif path.name.startswith(".") and not _belongs_to_checkpoint(path.name, siblings):
        return "it is hidden"
    if is_folder:
        return (
            "it is a link to a folder that contains it"
            if os.path.realpath(path) in ancestors
            else None
        )
    if os.path.isfile(path) or has_weights_suffix(path):  # Missing weights are an error.
        return None
    return "it is not a regular file" if os.path.exists(path) else "it is a broken link"


def _matches(relative: str, is_folder: bool, pattern: str) -> bool:
    """As in `.gitignore`: with no slash it is for any depth, and with a last one for folders."""
    if pattern.endswith("/") and not is_folder:
        return False
    pattern = pattern.rstrip("/")
    if "/" not in pattern:
        return fnmatchcase(relative.rpartition("/")[2], pattern)
    pattern = pattern.removeprefix("./").removeprefix("/")
    return fnmatchcase(relative, pattern) or fnmatchcase(relative, pattern.removeprefix("**/"))


def _belongs_to_checkpoint(name: str, siblings: list[str]) -> bool:
    if name == _DCP_INDEX:
        return any(each.endswith(_DCP_SUFFIX) for each in siblings)
    return name in _ZARR_NAMES
