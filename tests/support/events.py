"""Event files made to order, and stock TensorBoard to read them."""

import json
import re
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from tests.support.server import wait_for
from tests.support.services import fetch

T0 = 1_700_000_000.0


def _checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(size_bytes):
    length = struct.pack("<Q", size_bytes)
    return length + _checksum(length)


def framed(payload):
    return header(len(payload)) + payload + _checksum(payload)


def record(wall_time=T0, **fields):
    return framed(Event(wall_time=wall_time, **fields).SerializeToString())


def opening(wall_time=T0):
    """The record that every writer begins with."""
    return record(wall_time, file_version="brain.Event:2")


def start_marker(step, wall_time=T0):
    return record(wall_time, step=step, session_log={"status": SessionLog.START})


def summary(step, wall_time=T0, **value):
    return record(wall_time, step=step, summary={"value": [value]})


def scalar(step, value, tag="loss", wall_time=T0):
    return summary(step, wall_time, tag=tag, simple_value=value)


def curve(points, began=T0, tag="loss"):
    """A whole file of (step, value) points, a millisecond apart."""
    return opening(began) + b"".join(
        scalar(step, value, tag, began + number / 1000)
        for number, (step, value) in enumerate(points, 1)
    )


def append(folder, data, number=0):
    """Add to one of the folder's event files, and return its path."""
    path = Path(folder) / f"events.out.tfevents.{number}.host"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
    return path


class Board:
    """The HTTP routes of a TensorBoard, ours or stock."""

    def __init__(self, url, token=None):
        self.url = url.rstrip("/")
        self.token = token

    def get(self, route, **query):
        return fetch(f"{self.url}/data/{route}?{urlencode(query)}", self.token)

    def bytes(self, route, **query):
        status, body = self.get(route, **query)
        assert status == 200, (route, query, status, body)
        return body

    def json(self, route, **query):
        return json.loads(self.bytes(route, **query))


def launch_board(server, loft, experiment):
    board = loft.boards.launch(experiment_ids=[experiment.id])
    return Board(server.http + board.service_address, server.token)


@contextmanager
def stock_tensorboard(logdir, rust=True):
    """Run `tensorboard --logdir` with its default loader, or else with the one in Python."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", "0", f"--load_fast={str(rust).lower()}"],
            stdout=log,
            stderr=log,
        )

        def announced():
            said = Path(log.name).read_text()
            assert process.poll() is None, said
            return re.search(r" at (http://\S+) \(", said)

        try:
            yield Board(wait_for(announced, 120, "TensorBoard")[1])
        finally:
            process.terminate()
            process.wait(60)
