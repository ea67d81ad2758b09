"""The bulk decoder against protobuf, and the sampler against its promises."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event

from tensorloft_server.runs.event_files import events as event_reading
from tensorloft_server.runs.event_files import layouts
from tensorloft_server.runs.event_files.events import read_events
from tensorloft_server.runs.event_files.records import Records, read_records
from tensorloft_server.runs.series import sampling
from tests.support import events
from tests.support.sweeps import sweep

FORMS = (
    lambda tag, x: {"tag": tag, "simple_value": x},
    lambda tag, x: {"tag": tag, "tensor": {"dtype": 1, "tensor_content": struct.pack("<f", x)}},
    lambda tag, x: {"tag": tag, "tensor": {"dtype": 2, "double_val": [x], "tensor_shape": {}}},
    lambda tag, x: {
        "tag": tag,
        "tensor": {"dtype": 1, "float_val": [x]},
        "metadata": {"plugin_data": {"plugin_name": "hparams"}},
    },
    lambda tag, x: {"tag": tag, "image": {"encoded_image_string": struct.pack("<f", x)}},
)
TAGS = st.sampled_from(["a", "b", "é", "loss", "lose", "", "t" * 150])
KINDS = st.lists(
    st.lists(st.tuples(st.sampled_from(FORMS), TAGS), min_size=1, max_size=3),
    min_size=1,
    max_size=4,
)


def payloads_of(kinds, seed):
    random = np.random.default_rng(seed)
    return [
        Event(
            wall_time=1 + random.random(),
            step=int(random.choice([0, 5, 100, 300, 400, 2**40, -1])),
            summary={"value": [form(tag, random.normal()) for form, tag in kinds[which]]},
        ).SerializeToString()
        for which in random.integers(len(kinds), size=600)
    ]


def contents(records):
    batch, damage = read_events(records, lambda tag: None)
    series = {
        each.key: (*(column.tobytes() for column in vars(each.points).values()), each.items)
        for each in batch.stretches()
    }
    return series, batch.begin_time, damage


def one_at_a_time(payloads):
    offsets = np.cumsum([0] + [len(payload) + 16 for payload in payloads]).tolist()
    return Records([], list(zip(offsets, payloads, strict=False)), [], offsets[-1], 0, None)


@given(KINDS, st.integers(0, 99))
def test_bulk_decoding_gives_what_protobuf_gives(kinds, seed):
    payloads = payloads_of(kinds, seed)
    records = read_records(b"".join(map(events.framed, payloads)))
    assert contents(records) == contents(one_at_a_time(payloads))


@sweep(300, st.sampled_from(FORMS), st.integers(0, 60), st.integers(0, 255))
def test_bulk_decoding_agrees_on_mangled_events_too(form, place, byte):
    event = Event(wall_time=1.5, step=300, summary={"value": [form("loss", 0.5)]})
    sound = event.SerializeToString()
    mangled = bytearray(sound)
    mangled[place % len(sound)] = byte
    payloads = [bytes(mangled)] * 40 + [sound] * 20

    records = read_records(b"".join(map(events.framed, payloads)))

    assert contents(records) == contents(one_at_a_time(payloads))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spoiled", [b"", b"\xff"], ids=["sound", "not UTF-8"])
def test_bulk_decoding_agrees_on_a_wide_run(form, spoiled):
    tags = [f"é{number:03}\0" for number in range(200)]
    payloads = [
        Event(wall_time=step + at / 9, step=step, summary={"value": [form(tag, step * at)]})
        .SerializeToString()
        .replace(b"150", b"150"[len(spoiled) :] + spoiled)
        for step in (126, 127, 128, 129)
        for at, tag in enumerate(tags)
    ]
    # It means something else before and after its tag has been a scalar.
    vector = {"tag": tags[9], "tensor": {"dtype": 1, "tensor_shape": {"dim": [{"size": 1}]}}}
    for at in 3, 30:
        payloads.insert(at, Event(wall_time=1, summary={"value": [vector]}).SerializeToString())
    records = read_records(b"".join(map(events.framed, payloads)))
    assert contents(records) == contents(one_at_a_time(payloads))


@pytest.mark.parametrize("form", FORMS[:3])
def test_events_of_many_scalars_are_read_alike_with_and_without_protobuf(form, monkeypatch):
    payloads = []
    for step in 0, 1, 2, 127, 128, -1, 2**40, 7, 8:
        tags = [f"{'b' if step == 7 else 'a'}{number}" for number in range(100)]
        values = [form(tag, step / 3 + at) for at, tag in enumerate(tags)]
        values = [
            each | {"metadata": {"plugin_data": {"plugin_name": "scalars"}}} for each in values
        ]
        payloads.append(Event(wall_time=9 + step, step=step, summary={"value": values}))
    records = one_at_a_time([each.SerializeToString() for each in payloads])
    parsed, parse = [], event_reading._Reader.read
    monkeypatch.setattr(event_reading._Reader, "read", lambda *e: parsed.append(e) or parse(*e))
    quickly = contents(records)
    assert len(parsed) == 4
    monkeypatch.setattr(layouts, "LEAST_TAGS_OF_CROWD", 1000)
    assert quickly == contents(records)


def test_protobuf_parses_only_a_few_events_of_an_ordinary_file():
    tags = [f"layer{number}/norm" for number in range(20)]
    data = b"".join(events.scalar(step, 1, tag) for step in range(1, 500) for tag in tags)
    records = read_records(data)
    parsed = [each for table in records.tables for each in layouts.split(table)]
    assert len(parsed) + len(records.singles) <= 3 * len(tags)


def test_any_flipped_bit_costs_exactly_its_record():
    records = [events.scalar(step, step) for step in range(200, 260)]
    size = len(records[0])
    for place in range(30 * size, 31 * size):
        data = bytearray(b"".join(records))
        data[place] ^= 1 << place % 8

        batch, damage = read_events(read_records(bytes(data)), lambda tag: None)

        assert [each.offset for each in damage] == [30 * size]
        assert next(batch.stretches()).points.steps.tolist() == [*range(200, 230), *range(231, 260)]


def test_records_quoted_inside_a_record_are_not_read():
    inner = b"".join(events.scalar(step, 1, "inner") for step in range(50))
    data = events.scalar(0, 1) + events.record(graph_def=inner) + events.scalar(1, 1)
    batch, damage = read_events(read_records(data), lambda tag: None)
    assert ({each.key.tag for each in batch.stretches()}, damage) == ({"loss", "__run_graph__"}, [])


@sweep(200, st.lists(st.floats(), min_size=1, max_size=300), st.integers(0, 120))
def test_a_sample_is_bounded_and_keeps_ends_extremes_and_oddities(values, most):
    values = np.array(values)

    kept = sampling.keeping_extremes(values, most)

    assert len(kept) <= most and (np.diff(kept) > 0).all()
    assert len(values) > most or len(kept) == len(values)
    assert most < 1 or kept[-1] == len(values) - 1
    assert most < 2 or kept[0] == 0
    if most >= 7:
        for odd in np.isnan, np.isposinf, np.isneginf:
            assert odd(values[kept]).any() == odd(values).any()
        finite, sampled = values[np.isfinite(values)], set(values[kept].tolist())
        assert not len(finite) or {finite.min(), finite.max()} <= sampled


def test_spikes_that_share_a_bucket_all_show():
    values = np.random.default_rng(0).normal(size=20_000)
    spikes = np.arange(10_000, 10_060, 3)
    values[spikes] += 50
    assert set(spikes) < set(sampling.keeping_extremes(values, 1000))
