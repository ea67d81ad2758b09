"""A run of MLflow, whichever store it is in.

MLflow's own stores are not used to read it. Opening one migrates an older database in place or
adds to the folder, and its reader of folders loses the step of a point that names a dataset.
"""

import json
import os
import re
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from tensorloft._api.logdir import escape_name
from tensorloft._api.logged_values import as_tag
from tensorloft._api.trackers.tracked_runs import (
    Part,
    Remarks,
    TrackedRun,
    image_point,
    table_point,
)
from tensorloft._core.errors import InvalidInput
from tensorloft.proto.v1 import runs_pb2 as pb

_CONSTANTS: Final = {"True": True, "False": False, "None": None}
"""MLflow keeps every param as text. A search reads numbers out of text, but not these."""
_STATES: Final = {
    "FINISHED": pb.ATTEMPT_STATE_FINISHED,
    "FAILED": pb.ATTEMPT_STATE_FAILED,
    "KILLED": pb.ATTEMPT_STATE_FAILED,
}
# As `log_image(key=...)` names its files. Older versions wrote "%" for "+", and "#" for "~".
_KEYED_IMAGE: Final = re.compile(
    r"images/(.+)[+%]step[+%](-?[0-9]{1,18})[+%]timestamp[+%]([0-9]{1,18})[+%].*?"
    r"(\.png|[+%]compressed\.webp)"
)
_IMAGE_SUFFIXES: Final = ".png", ".jpg", ".jpeg", ".gif"
_MOST_IMAGE_FILES: Final = 1000
"""Each is a series of its own, and a run's artifacts may be a whole dataset."""
_SETTLED_S: Final = 2


class Entry(NamedTuple):
    """A run as its store describes it. Times are milliseconds since the epoch."""

    run_id: str
    experiment: str
    name: str
    status: str
    start_ms: int
    end_ms: int
    last_point_ms: int
    params: dict[str, str]
    tags: dict[str, str]
    artifacts: Path | None
    """None if they are not on this machine."""


class Point(NamedTuple):
    key: str
    time_ms: int
    value: float | None
    """None for one that is damaged."""
    step: int


class MlflowRun(TrackedRun):
    """Each metric is a stream, whose points are numbered in the order written."""

    silence_s = 86_400.0  # MLflow has no heartbeat.

    def __init__(self, path: Path, remarks: Remarks) -> None:
        super().__init__(path, remarks)
        self._counts: Counter[str] = Counter()
        self._artifacts: Path | None = None
        self._tables: set[str] = set()

    @abstractmethod
    def _entry(self) -> Entry: ...

    @abstractmethod
    def _new_points(self) -> Iterator[Point]:
        """Yield the points that have been added since the last call."""

    def read_facts(self) -> None:
        entry, facts = self._entry(), self.facts
        tags = entry.tags
        facts.identity, facts.launch = f"mlflow/{entry.run_id}", "mlflow"
        facts.project = entry.experiment
        facts.name = entry.name or tags.get("mlflow.runName") or entry.run_id
        facts.begin_time = entry.start_ms / 1000
        facts.state = _STATES.get(entry.status, pb.ATTEMPT_STATE_RUNNING)
        has_ended = entry.end_ms and entry.status in _STATES
        last_ms = entry.end_ms if has_ended else max(entry.start_ms, entry.last_point_ms)
        facts.last_time = last_ms / 1000
        facts.origin.command = tags.get("mlflow.source.name", "")
        facts.origin.git_commit = tags.get("mlflow.source.git.commit", "")
        facts.config = {key: _CONSTANTS.get(text, text) for key, text in dict(entry.params).items()}
        facts.note = tags.get("mlflow.note.content", "")
        facts.labels = [
            f"{key}={value}" if value else key
            for key, value in sorted(tags.items())
            if not key.startswith("mlflow.") or key == "mlflow.parentRunId"
        ]
        self._artifacts = entry.artifacts
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            listed = json.loads(tags.get("mlflow.loggedArtifacts", "[]"))
            self._tables = {each["path"] for each in listed if each["type"] == "table"}

    def new_parts(self, sent: Mapping[str, int]) -> Iterator[Part]:
        for key, time_ms, value, step in self._new_points():
            self._counts[key] = number = self._counts[key] + 1
            if number <= sent.get(stream := f"metric/{key}", 0):
                continue
            try:
                tag = as_tag(key)
            except InvalidInput:
                self._remarks.left_out["values whose name cannot be a tag"] += 1
                value = None
            yield Part(stream, number, [] if value is None else [(tag, step, time_ms / 1e3, value)])
        yield from self._new_artifacts(sent)

    def _new_artifacts(self, sent: Mapping[str, int]) -> Iterator[Part]:
        if (folder := self._artifacts) is None:
            if "artifacts" not in sent:
                self._remarks.left_out["runs' artifacts that are not on this machine"] += 1
                yield Part("artifacts", 1, [])
            return
        keyed, image_count, other_count = defaultdict(list), 0, 0
        for name, modified in self._files(folder):
            tag = escape_name(name)
            if match := _KEYED_IMAGE.fullmatch(tag):
                if match[4] == ".png":
                    keyed[re.sub("[~#]", "/", match[1])].append((int(match[3]), match[2], name))
            elif name in self._tables:  # `log_table` appends to its file, so it may change.
                read = partial(table_point, tag, folder, name)
                size_bytes = (folder / name).stat().st_size
                yield from self._media(sent, f"file/{tag}", size_bytes, read, 0, modified)
            elif name.lower().endswith(_IMAGE_SUFFIXES) and image_count < _MOST_IMAGE_FILES:
                image_count += 1
                read = partial(image_point, tag, folder, name)
                yield from self._media(sent, f"file/{tag}", 1, read, 0, modified)
            else:
                other_count += 1
        for key, images in keyed.items():
            for number, (time_ms, step, name) in enumerate(sorted(images), 1):
                read = partial(image_point, key, folder, name)
                yield from self._media(sent, f"image/{key}", number, read, int(step), time_ms / 1e3)
        if (new_count := other_count - sent.get("other files", 0)) > 0:
            self._remarks.left_out["artifact files"] += new_count
            yield Part("other files", other_count, [])

    def _files(self, folder: Path) -> Iterator[tuple[str, float]]:
        """Yield each file's path in `folder` and its time, unless it may still be being written."""
        for above, folders, names in os.walk(folder):
            folders.sort()
            for path in (Path(above, name) for name in sorted(names)):
                with suppress(OSError):
                    modified = path.stat().st_mtime
                    if not (self.is_running and abs(time.time() - modified) < _SETTLED_S):
                        yield path.relative_to(folder).as_posix(), modified

    def _media(
        self,
        sent: Mapping[str, int],
        stream: str,
        number: int,
        read: Callable[[], pb.MediaPoint],
        step: int,
        wall_time: float,
    ) -> Iterator[Part]:
        if number <= sent.get(stream, 0):
            return
        try:
            point = read()
        except (InvalidInput, OSError):
            self._remarks.left_out["media values that are missing, unreadable or too large"] += 1
            yield Part(stream, number, [])
        else:
            point.step, point.wall_time = step, wall_time
            yield Part(stream, number, point)
