"""Event files. Reading records in bulk must give what reading them one at a time gives."""

import dataclasses
import struct

import numpy as np
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_tensor_proto

from tensorloft_server.runs.event_files.events import read_events
from tensorloft_server.runs.event_files.records import Records, read_records
from tensorloft_server.runs.series.source import SeriesKind

_SEPARATOR = b"<|>"
_REPEATS = 36  # Enough to be read in bulk.


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _record(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def seeds() -> list[bytes]:
    def tensor(value: object, plugin: str) -> dict[str, object]:
        metadata = {"plugin_data": {"plugin_name": plugin}}
        return {"tensor": make_tensor_proto(value), "metadata": metadata}

    values = [
        {"simple_value": 0.5},
        tensor(np.float64(2), "scalars"),
        tensor(np.ones((2, 3)), "histograms"),
        tensor([b"1", b"1", b"png"], "images"),
        tensor("note", "text"),
        {"histo": {"min": 0, "max": 1, "num": 2, "bucket_limit": [0.5, 1], "bucket": [1, 1]}},
        {"image": {"height": 1, "width": 1, "encoded_image_string": b"png"}},
        {"audio": {"sample_rate": 8, "encoded_audio_string": b"wav"}},
        {"image": {"height": 1, "width": 1, "encoded_image_string": b"long" * 70}},
        tensor([b"1", b"1", b"long" * 70], "images"),
        tensor(np.ones((12, 3)), "histograms"),
    ]
    pairs = [
        [
            Event(wall_time=step, step=step, summary={"value": [{"tag": "t", **value}]})
            for step in (1, 2)
        ]
        for value in values
    ]
    pairs.append([Event(graph_def=b"g"), Event(session_log={"status": SessionLog.START})])
    payloads = [[event.SerializeToString() for event in pair] for pair in pairs]
    whole_file = b"".join(_record(payload) for pair in payloads for payload in pair)
    return [whole_file, *(_SEPARATOR.join(pair) for pair in payloads)]


def _contents(records: Records) -> object:
    batch, damage = read_events(records, lambda tag: None)
    series = {
        each.key: (each.summary_metadata, list(each.items), _bytes_of(each.points))
        for each in batch.stretches()
    }
    return series, batch.begin_time, batch.start_step, damage


def _bytes_of(points: object) -> list[str]:
    return [repr(column.tolist()) for column in dataclasses.astuple(points)]


def check(data: bytes) -> None:
    # No mutation keeps a checksum right, so payloads between separators are framed here.
    if _SEPARATOR in data:
        data = b"".join(map(_record, data.split(_SEPARATOR)[:4])) * _REPEATS
    assert 0 <= read_records(data, more_follows=True).used_bytes <= len(data)
    records = read_records(data)
    rows = [
        (int(at), row.tobytes()) for table in records.tables for at, row in zip(*table, strict=True)
    ]
    singles = sorted(records.singles + rows)
    assert all(data.startswith(_record(payload), at) for at, payload in singles)
    one_by_one = dataclasses.replace(records, tables=[], singles=singles)
    assert _contents(records) == _contents(one_by_one)
    # A view is read as a long record is. A board parses the tensors that this does not.
    as_long = dataclasses.replace(
        one_by_one, singles=[(at, memoryview(e)) for at, e in singles[:8]]
    )
    for each in read_events(as_long, lambda tag: None)[0].stretches():
        for (tensor,) in each.items if each.key.kind == SeriesKind.TENSOR else ():
            TensorProto.FromString(bytes(tensor))
