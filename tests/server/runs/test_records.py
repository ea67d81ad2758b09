"""`RecordService`, as any client calls it."""

import numpy as np
import pytest

import tensorloft
from tensorloft.proto.v1 import records_pb2 as pb
from tensorloft.proto.v1 import runs_pb2
from tensorloft.proto.v1.records_pb2_grpc import RecordServiceStub


@pytest.fixture
def append(loft):
    """Add to the record of the trial e/a, whose one attempt has finished."""
    runs, stub = loft._session.runs, loft._session.connection.stub(RecordServiceStub)
    trial_id = runs.OpenTrial(runs_pb2.OpenTrialRequest(experiment="e", name="a")).trial.id
    ids = {"trial_id": trial_id, "attempt_key": "k"}
    runs.ReportAttempt(runs_pb2.ReportAttemptRequest(**ids, state=2))
    return lambda **fields: stub.AppendRecord(pb.AppendRecordRequest(**{**ids, **fields}))


def test_repeats_store_nothing_twice_and_change_nothing_else(loft, append):
    before = loft.trials("e"), loft.get_trial("e", "a").attempts()
    parts = [
        {"offset": 0, "text": "é\n", "unfinished": "10%"},
        {"offset": 0, "text": "é\nb\0\n"},
        {"offset": 16, "text": "c\n", "unfinished": "20%"},
    ]
    for sent in parts[:1], parts, parts, parts[:1]:
        append(output=sent, samples=[{"wall_time": 5, "values": {"loss": 1}}])
    trial = loft.get_trial("e", "a")
    assert trial.output() == "é\nb\0\n[10 bytes of output are left out here]\nc\n20%"
    assert trial.system_metrics()["loss"].wall_times.tolist() == [5]
    assert (loft.trials("e"), trial.attempts()) == before


def test_old_samples_are_thinned_evenly(loft, append):
    for start in range(1, 9000, 900):
        times = range(start, start + 900)
        append(samples=[{"wall_time": each, "values": {"x": each}} for each in times])
    curve = loft.get_trial("e", "a").system_metrics()["x"]
    assert 1000 < len(curve) <= 2000
    assert (curve.values[0], curve.values[-500:].tolist()) == (1, list(range(8501, 9001)))
    assert np.diff(curve.wall_times).max() < 30


@pytest.mark.parametrize(
    "fields",
    [
        {"output": [{"offset": -1}]},
        {"output": [{"unfinished": "x" * 70_000}]},
        {"samples": [{"values": {"x": 1}}]},
        {"samples": [{"wall_time": float("nan")}]},
        {"samples": [{"wall_time": 1, "values": {"x": float("inf")}}]},
    ],
)
def test_bad_input_is_refused(append, fields):
    with pytest.raises(tensorloft.InvalidInput):
        append(**fields)


def test_another_trials_attempt_is_not_found(loft, append):
    with loft.trial("e", "b") as other, pytest.raises(tensorloft.NotFound, match="no attempt"):
        other.output(loft.get_trial("e", "a").attempt())


def test_it_is_counted_and_goes_to_the_trash_with_its_trial(loft, workspace, append):
    def usage():
        [own] = [each for each in loft.usage() if each.workspace == workspace]
        return own.catalog_bytes, own.trash_bytes

    append(output=[{"text": "line\n" * 20_000}], samples=[{"wall_time": 1, "values": {"x": 1}}])
    size_bytes = 100_000 + len('{"x":1.0}')
    assert usage() == (size_bytes, 0)
    loft.delete_trial("e", "a")
    assert usage() == (0, size_bytes)
    loft.undelete("e/a")
    assert loft.get_trial("e", "a").output() == "line\n" * 20_000
    loft.delete_trial("e", "a")
    loft.gc(empty_trash=True)
    assert usage() == (0, 0)
