"""A long event record gives what protobuf alone gives, in little more memory than its size."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_tensor_proto

from tensorloft_server.runs.event_files.events import read_events
from tensorloft_server.runs.event_files.records import Records
from tensorloft_server.runs.series.source import SeriesKind
from tests.support import events
from tests.support.trees import MIB


def summary(**value):
    return {"summary": {"value": [{"tag": "t", **value}, {"tag": "s", "simple_value": 2}]}}


def tensor(plugin, **proto):
    return summary(tensor=proto, metadata={"plugin_data": {"plugin_name": plugin}})


FORMS = {
    "image": lambda data: summary(image={"width": 1, "height": 1, "encoded_image_string": data}),
    "text": lambda data: tensor("text", dtype="DT_STRING", string_val=[data]),
    "graph": lambda data: {"graph_def": data},
    "audio": lambda data: summary(audio={"encoded_audio_string": data}),
    "images": lambda data: tensor("images", string_val=[b"1", b"1", data, data[::-1]]),
    "mesh": lambda data: tensor("mesh", dtype="DT_FLOAT", float_val=range(len(data))),
    "content": lambda data: tensor("histograms", dtype="DT_UINT8", tensor_content=data),
    "no scalar": lambda data: tensor("scalars", dtype="DT_FLOAT", tensor_content=data),
    "unnamed": lambda data: summary(tensor=make_tensor_proto(np.frombuffer(data, np.uint8))),
    "profile": lambda data: {"tagged_run_metadata": {"tag": "p", "run_metadata": data}},
    "log": lambda data: {"log_message": {"message": "é" * (len(data) // 2)}},
    "session": lambda data: {"session_log": {"status": "START", "msg": data.hex()}},
    "ignored": lambda data: {"meta_graph_def": data},
}


def decoded(payload):
    batch, damage = read_events(Records([], [(0, payload)], [], 0, 0, None), lambda tag: None)
    found = []
    for each in batch.stretches():
        parse = TensorProto.FromString if each.key.kind == SeriesKind.TENSOR else bytes
        items = [[parse(bytes(item)) for item in parts] for parts in each.items]
        found.append((each.key, each.summary_metadata, repr(each.points), items))
    return found, damage


@pytest.mark.parametrize("form", FORMS)
def test_leaving_the_bulk_in_place_changes_nothing(form):
    payload = Event(wall_time=1, step=3, **FORMS[form](os.urandom(1000))).SerializeToString()
    for size in len(payload), len(payload) - 1, 600:
        assert decoded(memoryview(payload[:size])) == decoded(payload[:size])


def test_a_long_text_that_nothing_reads_must_still_be_a_text():
    payload = Event(**FORMS["log"](bytes(1000))).SerializeToString()[:-1] + b"x"
    assert decoded(memoryview(payload)) == decoded(payload) != ([], [])


def memory_bytes(pid, name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize("size_mib", [48, pytest.param(255, marks=pytest.mark.soak)])
def test_records_take_the_server_under_three_times_the_size_of_one(
    start_server, tmp_path, size_mib
):
    server = start_server()
    with server.connect() as loft:
        events.append(tmp_path / "small", events.record(**FORMS["image"](os.urandom(2 * MIB))))
        loft.sync(tmp_path / "small", "small")
        for form in "log", "graph", "text", "image":
            data = os.urandom(size_mib * MIB)
            events.append(tmp_path / "long", events.record(**FORMS[form](data)))
        before_bytes = memory_bytes(server.process.pid, "VmRSS")
        loft.sync(tmp_path / "long", "long")
        growth = (memory_bytes(server.process.pid, "VmHWM") - before_bytes) / (size_mib * MIB)
        print(f"the peak grew by {growth:.2f} records")
        assert growth < 3
        plugins = {each.plugin for each in loft.series("long")}
        assert plugins == {"graphs", "text", "images", "scalars"}
        assert loft.images("long", ".", "t")[0].encoded == data
