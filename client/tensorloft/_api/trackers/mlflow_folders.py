"""MLflow's folder store: `mlruns/EXPERIMENT_ID/RUN_ID/`, with a file for each metric and param."""

import os
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Final

from tensorloft._api.logdir import escape_name
from tensorloft._api.trackers.mlflow_runs import Entry, MlflowRun, Point
from tensorloft._api.trackers.tracked_runs import Remarks
from tensorloft._core.errors import InvalidInput

META: Final = "meta.yaml"

_RUN_ID: Final = re.compile(r"[0-9a-f]{32}")
_STATUSES: Final = {"1": "RUNNING", "2": "SCHEDULED", "3": "FINISHED", "4": "FAILED", "5": "KILLED"}
_STEPS: Final = range(-(2**63), 2**63)


def is_run_folder(folder: Path, names: Collection[str]) -> bool:
    return META in names and bool(_RUN_ID.fullmatch(folder.name))


def is_deleted(folder: Path) -> bool:
    """Say whether the run, or its experiment, has been deleted in MLflow."""
    try:
        return (
            folder.parent.parent.name == ".trash"
            or _meta(folder).get("lifecycle_stage") == "deleted"
        )
    except (InvalidInput, OSError):  # Reading the run reports it.
        return False


@cache
def start_ms(folder: Path) -> int:
    try:
        return int(_meta(folder).get("start_time", ""))
    except (InvalidInput, OSError, ValueError):  # Reading the run reports it.
        return 0


def yaml_module() -> Any:
    """Return PyYAML, or raise `InvalidInput` if it is missing."""
    try:
        import yaml
    except ImportError:
        raise InvalidInput(
            "reading an mlruns folder needs PyYAML; install `tensorloft[mlflow]`"
        ) from None
    return yaml


class FolderRun(MlflowRun):
    """One run's folder."""

    def __init__(self, path: Path, remarks: Remarks) -> None:
        super().__init__(path, remarks)
        self._offsets: dict[str, int] = {}

    def _entry(self) -> Entry:
        meta = _meta(self.path)
        experiment = _meta(self.path.parent) if (self.path.parent / META).is_file() else {}
        params, tags = (
            {key: path.read_bytes().decode(errors="replace") for key, path in self._keys(kind)}
            for kind in ("params", "tags")
        )
        start_ms, end_ms = (
            int(text) if re.fullmatch("[0-9]{1,18}", text) else 0
            for text in (meta.get("start_time", ""), meta.get("end_time", ""))
        )
        times = (int(path.stat().st_mtime * 1000) for _, path in self._keys("metrics"))
        return Entry(
            self.path.name,
            experiment.get("name") or "Default",
            meta.get("run_name", ""),
            _STATUSES.get(status := meta.get("status", ""), status),
            start_ms,
            end_ms,
            max(times, default=0),
            params,
            tags,
            self.path / "artifacts",
        )

    def _new_points(self) -> Iterator[Point]:
        for key, path in self._keys("metrics"):
            with path.open("rb") as file:
                offset = file.seek(self._offsets.get(key, 0))
                for line in file:
                    if not line.endswith(b"\n"):  # Its step may lack digits.
                        if not self.is_running:
                            self._remarks.notice(
                                f"{path} is cut off at offset {offset}. Everything before that is "
                                "sent"
                            )
                        break
                    if line.strip():
                        point = parse_line(key, line)
                        if point.value is None:
                            text = (
                                f"{path} is damaged at offset {offset}; the damaged part is skipped"
                            )
                            self._remarks.notice(text)
                        yield point
                    self._offsets[key] = offset = offset + len(line)

    def _keys(self, kind: str) -> Iterator[tuple[str, Path]]:
        """Yield the files of a kind, by key. A key's slashes are folders."""
        root = self.path / kind
        for above, folders, names in os.walk(root):
            folders.sort()
            for path in (Path(above, name) for name in sorted(names)):
                is_from_macos = path.name == ".DS_Store" or path.name.startswith("._")
                if path.is_file() and not (is_from_macos or path.is_symlink()):
                    yield escape_name(path.relative_to(root).as_posix()), path


def parse_line(key: str, line: bytes) -> Point:
    """Read milliseconds, a value, and any step. A dataset's name and digest may follow."""
    try:
        time_ms, value, step, *_ = *line.split(), b"0"
        if len(line.split()) > 1 and int(step) in _STEPS and int(time_ms) in _STEPS:
            return Point(key, int(time_ms), float(value), int(step))
    except ValueError:
        pass
    return Point(key, 0, None, 0)


def _meta(folder: Path) -> dict[str, str]:
    yaml = yaml_module()
    try:
        found = yaml.load((folder / META).read_bytes(), yaml.BaseLoader)  # Every value is text.
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise InvalidInput(f"{folder / META} is damaged: it is not a YAML mapping")
    return {key: value for key, value in found.items() if isinstance(value, str)}
