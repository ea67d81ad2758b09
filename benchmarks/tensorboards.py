"""Writing event files, and reading curves from a TensorBoard, ours or stock."""

import http.client
import json
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.servers import Server, running

_BEGAN = 1_700_000_000.0


def write_scalars(run: Path, points: Iterable[tuple[int, str, float]]) -> Path:
    """Write (step, tag, value) points as PyTorch does, an event each, and return the file."""
    run.mkdir(parents=True)
    path = run / "events.out.tfevents.0.host"
    with path.open("wb") as file:
        file.write(_record(wall_time=_BEGAN, file_version="brain.Event:2"))
        for step, tag, value in points:
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            file.write(_record(wall_time=_BEGAN + step / 7, step=step, summary=summary))
    return path


def _record(**fields: Any) -> bytes:
    """A TFRecord is a length and then an event, each followed by its masked CRC."""
    event, record = Event(**fields).SerializeToString(), b""
    for part in struct.pack("<Q", len(event)), event:
        crc = google_crc32c.value(part)
        record += part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
    return record


@dataclass(frozen=True)
class Board:
    """The HTTP routes of one TensorBoard."""

    url: str
    token: str = ""

    @classmethod
    def on(cls, server: Server, record: Any) -> Self:
        """Return the routes of a board that `loft.boards.launch` gave."""
        return cls(server.http + record.service_address, server.token)

    def hparams(self, route: str, request: object) -> Any:
        """Return the answer of one of the HParams page's routes."""
        body = self.get(f"data/plugin/hparams/{route}", request=json.dumps(request))
        return json.loads(body or "null")

    def get(self, route: str, **query: str) -> bytes | None:
        """Ask on a new connection, and return the body if the status is 200."""
        return self._ask("GET", f"{route}?{urlencode(query)}", None)

    def post(self, route: str, **form: list[str]) -> bytes | None:
        """Do the same with a form."""
        return self._ask("POST", route, urlencode(form, doseq=True))

    def _ask(self, method: str, route: str, form: str | None) -> bytes | None:
        url = urlsplit(self.url)
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if form:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        with closing(http.client.HTTPConnection(url.netloc, timeout=90)) as connection:
            connection.request(method, url.path + route, form, headers)
            response = connection.getresponse()
            return response.read() if response.status == 200 else None

    def scalars(self, run: str, tag: str) -> list[list[float]]:
        """Return a curve's [time, step, value] points, or none if it is not there yet."""
        return json.loads(self.get("data/plugin/scalars/scalars", run=run, tag=tag) or "[]")


@contextmanager
def stock_tensorboard(logs: Path) -> Iterator[Board]:
    """Run `tensorboard --logdir` with its Rust loader."""
    output = logs.with_suffix(".log")

    def announced() -> Any:
        return re.search(r" at (http://\S+/) \(", output.read_text(errors="replace"))

    options = "--logdir", logs, "--host", "127.0.0.1", "--port", "0", "--load_fast=true"
    with running([sys.executable, "-m", "tensorboard.main", *options], output, announced):
        yield Board(announced()[1])
