"""Event files, sound and damaged, from the folder to the curve."""

import math
import os
import shutil
import struct

import numpy as np
import pytest
from tensorboard.compat.proto import types_pb2 as types

import tensorloft
from tests.support import events, needs
from tests.support.events import T0, append, curve, opening, scalar, summary

SCALAR_METADATA = {"plugin_data": {"plugin_name": "scalars"}}


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def sync(loft, logs):
    """Sync the folder, and return the notices."""

    def sync():
        notices = []
        loft.sync(logs, notice=notices.append)
        return notices

    return sync


def steps(loft, tag="loss", raw=True):
    return loft.scalars("logs", ".", tag, raw=raw).steps.tolist()


def ramp(numbers):
    return b"".join(scalar(step, step) for step in numbers)


def test_trials_are_named_as_tensorboard_names_runs(loft, logs):
    for folder in logs, logs / "b" / "train", logs / "a":
        append(folder, curve([(0, 1)]))
    (logs / "empty").mkdir()

    experiment = loft.sync(logs)

    assert experiment.name == "logs"
    assert [trial.name for trial in experiment.trials] == [".", "a", "b/train"]
    assert loft.sync(f"{logs}/") == experiment == loft.experiments()[0]


@pytest.mark.parametrize("cut", [1, 5, 11, 12, 20, 39])
def test_a_file_that_ends_inside_a_record_goes_on_from_there(loft, logs, sync, cut):
    data, last = opening() + ramp(range(100)), ramp([100])
    append(logs, data + last[:cut])
    assert sync() == []
    assert steps(loft) == list(range(100))

    append(logs, last[cut:] + ramp([101]))

    assert sync() == sync() == []
    assert steps(loft) == list(range(102))


@pytest.mark.parametrize("after", [0, 3, 200])
def test_a_record_with_a_wrong_checksum_is_skipped_and_reported(loft, logs, sync, after):
    before, bad = opening() + ramp(range(200)), bytearray(ramp([200]))
    bad[-6] ^= 1
    path = append(logs, before + bad + ramp(range(201, 201 + after)))

    said = [f"{path} is damaged at offset {len(before)}: the record fails its checksum"]
    assert sync() == said
    append(logs, ramp([999]))
    assert sync() == said
    assert steps(loft) == [*range(200), *range(201, 201 + after), 999]


@pytest.mark.parametrize(
    "junk",
    [
        bytes(64),
        np.random.default_rng(0).bytes(5000),
        b"\1" + ramp([7])[1:],
        ramp([7])[:25],
        events.framed(b"\xff not an event"),
        events.header(2**40),
        events.header(256 * 2**20 + 1),
        summary(7, tag="loss", metadata=SCALAR_METADATA, tensor={"dtype": types.DT_STRING}),
        summary(7, tag="x" * 5000, simple_value=1),
    ],
    ids=["zeros", "noise", "length", "torn", "no event", "huge", "limit", "no number", "long tag"],
)
def test_reading_goes_on_past_any_damage(loft, logs, sync, junk):
    before = opening() + ramp([0, 1])
    path = append(logs, before + junk + ramp([2, 3]))

    (notice,) = sync()

    assert notice.startswith(f"{path} is damaged at offset {len(before)}: ")
    assert steps(loft) == [0, 1, 2, 3]


def test_a_hole_at_the_end_is_read_once_it_is_filled(loft, logs, sync):
    start, rest = opening() + ramp([0]), ramp([1, 2])
    path = append(logs, start + bytes(len(rest)))
    assert sync() == [f"{path} is damaged at offset {len(start)}: no record starts here"]

    path.write_bytes(start + rest)

    assert sync() == []
    assert steps(loft) == [0, 1, 2]


def test_megabytes_of_damage_are_passed_over(loft, logs, sync):
    append(logs, opening() + ramp([0]) + bytes(20 << 20) + ramp([1]))
    assert sync()
    assert steps(loft) == [0, 1]


def test_endless_damage_is_counted_but_not_all_listed(loft, logs, sync):
    append(logs, opening() + (ramp([1])[:-1] + b"?") * 250 + ramp([2]))
    notices = sync()
    assert len(notices) == 101
    assert notices[-1].endswith("is damaged in 150 more places")
    assert steps(loft) == [2]


def test_a_record_larger_than_a_request_is_stored(loft, logs, sync):
    append(logs, opening() + ramp([0]) + events.record(graph_def=b"g" * (20 << 20)) + ramp([1]))
    assert sync() == []
    assert {each.plugin for each in loft.series("logs")} == {"scalars", "graphs"}
    assert steps(loft) == [0, 1]


def test_tf2_scalars_read_as_old_ones_do(loft, logs, sync):
    def tensor_form(tag, step, described, **tensor):
        metadata = SCALAR_METADATA if described else None
        return summary(step, T0 + step, tag=tag, metadata=metadata, tensor=tensor)

    for part in range(100), range(100, 200):
        for step in part:
            value, flat = step / 4, {"dtype": types.DT_FLOAT, "tensor_shape": {}}
            append(
                logs,
                scalar(step, value, "old", T0 + step)
                + tensor_form(
                    "content", step, True, **flat, tensor_content=struct.pack("<f", value)
                )
                + tensor_form("listed", step, step == 0, **flat, float_val=[value])
                + tensor_form("double", step, True, dtype=types.DT_DOUBLE, double_val=[value]),
            )
        assert sync() == []

    for tag in "old", "content", "listed", "double":
        series = loft.scalars("logs", ".", tag)
        assert series.steps.tolist() == list(range(200))
        assert series.values.tolist() == [step / 4 for step in range(200)]
        assert series.wall_times.tolist() == [T0 + step for step in range(200)]


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        ({"dtype": types.DT_HALF, "half_val": [0x3E00]}, 1.5),
        ({"dtype": types.DT_BFLOAT16, "tensor_content": b"\xc0\x3f"}, 1.5),
        ({"dtype": types.DT_INT64, "int64_val": [-(2**40)]}, -(2**40)),
        ({"dtype": types.DT_INT32, "tensor_content": struct.pack("<i", -3)}, -3),
        ({"dtype": types.DT_BOOL, "bool_val": [True]}, 1),
        ({"dtype": types.DT_FLOAT}, 0),
    ],
)
def test_a_scalar_may_have_any_real_dtype(loft, logs, sync, tensor, value):
    append(logs, summary(1, tag="loss", metadata=SCALAR_METADATA, tensor=tensor))
    assert sync() == []
    assert loft.scalars("logs", ".", "loss").values.tolist() == [value]


def test_a_double_and_a_large_step_are_exact(loft, logs, sync):
    tensor = {"dtype": types.DT_DOUBLE, "double_val": [0.123456789012]}
    wanted = [-5, *range(2**31, 2**31 + 50), *range(2**63 - 50, 2**63)]
    for step in wanted:
        append(logs, summary(step, tag="loss", metadata=SCALAR_METADATA, tensor=tensor))
    sync()

    series = loft.scalars("logs", ".", "loss")

    assert series.steps.tolist() == wanted
    assert set(series.values.tolist()) == {0.123456789012}


def test_nan_and_infinities_come_back_and_show_in_a_sample(loft, logs, sync):
    values = np.linspace(1, 2, 5000, dtype=np.float32)
    values[[1000, 1001, 1002, 1003]] = math.nan, math.inf, -math.inf, -0.0
    append(logs, curve(enumerate(values.tolist())) + scalar(1000, math.nan))
    sync()

    assert loft.scalars("logs", ".", "loss").values.tobytes() == values.astype(float).tobytes()
    assert steps(loft).count(1000) == 2
    assert {1000, 1001, 1002, 1003} < set(loft.scalars("logs", ".", "loss", samples=20).steps)


def test_two_files_of_a_run_that_grow_in_turn_are_both_followed(loft, logs, sync):
    for step in range(6):
        append(logs, scalar(step, step, wall_time=T0 + step), number=step % 2)
        sync()
        assert steps(loft, raw=False) == list(range(step + 1))
    assert steps(loft) == [0, 2, 4, 1, 3, 5]


def test_a_moved_folder_or_an_older_copy_adds_nothing(loft, logs, sync, tmp_path):
    path = append(logs, opening() + ramp(range(50)))
    sync()
    shutil.copytree(logs, tmp_path / "moved")
    loft.sync(tmp_path / "moved", "logs")
    os.truncate(path, 500)
    sync()
    assert steps(loft) == list(range(50))


@pytest.mark.parametrize("length", [3, 50, 80])
def test_another_file_under_the_same_name_is_a_new_writer(loft, logs, sync, length):
    path = append(logs, curve((step, 1) for step in range(50)))
    sync()

    path.write_bytes(curve(((step, 2) for step in range(length)), began=T0 + 60))

    [notice] = sync()
    assert notice.startswith("50 points of the trial '.' are hidden")
    assert sync() == [notice]
    assert loft.scalars("logs", ".", "loss").values.tolist() == [2] * length
    assert len(steps(loft)) == 50 + length


def test_only_event_files_are_read(loft, logs, sync):
    path = append(logs, curve([(0, 1)]))
    shutil.copy(path, logs / f".{path.name}.Xy12ab")
    (logs / "notes.txt").write_text("hello")
    os.mkfifo(logs / "pipe.tfevents")
    (logs / "loop").symlink_to(logs)

    assert sync() == []
    assert [trial.name for trial in loft.experiment("logs").trials] == ["."]
    assert steps(loft) == [0]


def test_odd_folder_names_are_spelled_out_and_links_followed(loft, logs, sync, tmp_path):
    append(logs / os.fsdecode(b"caf\xe9\n"), curve([(0, 1)]))
    append(tmp_path / "elsewhere", curve([(0, 1)]))
    (logs / "linked").symlink_to(tmp_path / "elsewhere")
    append(logs.joinpath(*["d" * 200] * 3), curve([(0, 1)]))

    (notice,) = sync()

    assert "is not sent" in notice and "limit" in notice
    assert [trial.name for trial in loft.experiment("logs").trials] == ["caf\\xe9\\n", "linked"]


def test_profiler_files_get_a_notice(logs, sync):
    append(logs, curve([(0, 1)]))
    (logs / "plugins/profile/today").mkdir(parents=True)
    (logs / "plugins/profile/today/host.xplane.pb").touch()

    (notice,) = sync()

    assert "profiler" in notice


def test_a_wrong_folder_is_refused_and_an_empty_one_too(loft, logs, sync):
    with pytest.raises(tensorloft.NotFound, match="there is no folder"):
        sync()
    with pytest.raises(tensorloft.InvalidInput, match="neither a folder nor an event file"):
        loft.sync(__file__)
    logs.mkdir()
    with pytest.raises(tensorloft.NotFound, match=r"looked for .*tfevents.*wandb.*mlflow\.db"):
        sync()
    assert loft.experiments() == []


def test_real_files_give_the_scalars_that_protobuf_reads_in_them(loft):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    corpus, notices = needs.shared("corpus/events"), []
    loft.sync(corpus, "real", notice=notices.append)

    assert [text for text in notices if " are hidden" not in text] == []
    stored = [each for each in loft.series("real") if each.plugin == "scalars"]
    assert len(stored) > 20
    for each in stored:
        (path,) = (corpus / each.trial).glob("*tfevents*")
        expected = [
            (event.step, event.wall_time, make_ndarray(value.tensor).item())
            for event in EventFileLoader(str(path)).Load()
            for value in event.summary.value
            if value.tag == each.tag
        ]
        got = loft.scalars("real", each.trial, each.tag, raw=True)
        assert list(zip(got.steps, got.wall_times, got.values, strict=True)) == expected


def test_another_folder_that_is_sent_to_the_same_trial_gets_a_notice(loft, tmp_path):
    notices = []
    for number, project in enumerate("ab"):
        events.append(tmp_path / project / "logs", events.curve([(number, 1)]), number)
        for _ in range(2):
            loft.sync(tmp_path / project / "logs", "both", notice=notices.append)
        assert ["--experiment" in text for text in notices] == [True] * number


def test_sync_says_how_many_points_are_hidden_and_how_to_see_them(loft, tmp_path):
    events.append(tmp_path / "run", events.curve((step, 1) for step in range(100)))
    events.append(tmp_path / "run", events.curve([(0, 2), (1, 2)], events.T0 + 999), number=1)
    notices = []
    loft.sync(tmp_path, "restarted", notice=notices.append)
    [notice] = notices
    assert notice.startswith("100 points of the trial 'run' are hidden")
    assert "`tensorloft scalars restarted --trial run --tag loss --raw`" in notice


def test_add_hparams_gives_its_hyperparameters_to_the_run_with_the_curves(loft, tmp_path):
    from tensorboardX import SummaryWriter  # It lays out its folders as PyTorch's writer does.

    with SummaryWriter(tmp_path / "run") as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step)
        writer.add_hparams({"lr": 0.1, "depth": 2}, {"loss": 9})
    loft.sync(tmp_path, "sweep")
    run, _ = loft.summary("sweep")
    assert (run.name, run.hparams, run.scalars["loss"].count) == ("run", {"depth": 2, "lr": 0.1}, 3)
    assert "hparams" in {each.plugin for each in loft.series("sweep") if each.trial == "run"}
