"""A run of another tracker, as each reader hands it on."""

import json
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensorloft._api.logged_images import as_images
from tensorloft._api.logged_rows import as_point
from tensorloft._api.logged_tables import as_table
from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import LOGGED_VALUE_BYTES
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.records_pb2 import AppendRecordRequest

Scalar: TypeAlias = tuple[str, int, float, float]
"""A tag, a step, a wall time and a value."""


@dataclass
class Facts:
    """What a tracker says of a run, apart from its series. Times are seconds since the epoch."""

    identity: str = ""
    """Names the run wherever its files are, and in every launch of it."""
    launch: str = ""
    project: str = ""
    name: str = ""
    begin_time: float = 0.0
    last_time: float = 0.0
    """When it ended, or else when it last wrote."""
    state: pb.AttemptState.ValueType = pb.ATTEMPT_STATE_RUNNING
    exit_code: int = 0
    origin: pb.AttemptOrigin = field(default_factory=pb.AttemptOrigin)
    config: dict[str, Any] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    note: str = ""


class Part(NamedTuple):
    """Something to store once. Within a stream, numbers rise and stay the same at every reading."""

    stream: str
    number: int
    value: list[Scalar] | pb.MediaPoint


@dataclass
class Remarks:
    """Where readers report damage, and count what they cannot carry over."""

    notice: Callable[[str], object]
    left_out: Counter[str] = field(default_factory=Counter)
    """By a plural noun."""


class TrackedRun(ABC):
    """One launch of a run. It keeps its place, so that a run which grows is not read again."""

    silence_s: float
    """A run that has not ended, and writes nothing for this long, has crashed."""

    def __init__(self, path: Path, remarks: Remarks) -> None:
        self.path = path
        self.facts = Facts()
        self._remarks = remarks

    @property
    def is_running(self) -> bool:
        is_silent = self.facts.last_time + self.silence_s < time.time()
        return self.facts.state == pb.ATTEMPT_STATE_RUNNING and not is_silent

    @abstractmethod
    def read_facts(self) -> None:
        """Bring `facts` up to date. They have no identity while nothing has been written.

        Raises:
            InvalidInput, OSError: The run cannot be read.
        """

    @abstractmethod
    def new_parts(self, sent: Mapping[str, int]) -> Iterator[Part]:
        """Yield what has been added since the last call, past each stream's number in `sent`."""

    def new_output(self) -> Iterator[AppendRecordRequest]:
        """Yield the output and system metrics since the last call. The server drops repeats."""
        return iter(())


def image_point(tag: str, folder: Path, name: str, caption: Any = None) -> pb.MediaPoint:
    """Return the image in a file of `folder`, or raise `InvalidInput` or `OSError`."""
    [image] = as_images(_read(folder, name), None if caption is None else str(caption))
    return as_point(tag, image=image)


def table_point(tag: str, folder: Path, name: str) -> pb.MediaPoint:
    """Likewise for a table, which both trackers write as JSON with `columns` and `data`."""
    try:
        table = json.loads(_read(folder, name))
        return as_point(tag, table=as_table(table["data"], table["columns"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InvalidInput(f"{name} is not a table") from None


def _read(folder: Path, name: str) -> bytes:
    """A run names its own files, and must not make us send any others."""
    if "\0" in name or not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise InvalidInput(f"{name} is outside {folder}")
    if not path.is_file():
        raise InvalidInput(f"{name} is missing")
    LOGGED_VALUE_BYTES.check(path.stat().st_size, name)
    return path.read_bytes()
