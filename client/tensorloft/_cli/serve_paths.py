"""Telling which PATHs of `serve` are weights and which are logs, and naming them."""

import os
from collections.abc import Sequence
from pathlib import Path

from tensorloft._api.logdir import escape_name, find_runs, is_event_file
from tensorloft._core.settings.paths import ServedPath
from tensorloft._formats.detect import default_name, is_checkpoint


def classify_paths(paths: Sequence[Path]) -> list[ServedPath]:
    served = []
    for path, qualifier in _qualified(paths):
        has_logs = _has_logs(path)
        tree = qualifier + default_name(path) if is_checkpoint(path) or not has_logs else None
        folder = escape_name((path if path.is_dir() else path.parent).name)
        served.append(ServedPath(path, tree, qualifier + folder if has_logs else None))
    return served


def _qualified(paths: Sequence[Path]) -> list[tuple[Path, str]]:
    """Pair each path with as much of its folder as tells it from those of the same name."""
    absolute = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    pairs = []
    for path in absolute:
        alike = [other.parent for other in absolute if default_name(other) == default_name(path)]
        folder = path.parent.relative_to(os.path.commonpath(alike))
        pairs.append(
            (path, "".join(f"{escape_name(part)}/".replace("@", "-") for part in folder.parts))
        )
    return pairs


def _has_logs(path: Path) -> bool:
    if not path.is_dir():
        return is_event_file(path.name)
    # An empty folder is taken for that of a run which has not begun.
    return not is_checkpoint(path) or any(find_runs(path, lambda notice: None))
