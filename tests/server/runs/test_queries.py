"""Reading, exporting, ranking, renaming and deleting."""

import csv
import io
import json
import math

import numpy as np
import pytest

import tensorloft
from tensorloft._transport.paging import pages
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tests.support.events import T0, append, curve
from tests.support.people import new_person


def log(loft, name, hparams=None, **curves):
    with loft.trial("sweep", name) as trial:
        trial.log_hparams(hparams or {})
        for tag, values in curves.items():
            for step, value in enumerate(values):
                trial.log({tag: value}, step, wall_time=T0 + step)
    return trial


def test_an_export_has_every_point_and_a_sample_the_spike(loft, cli):
    values = np.linspace(2, 1, 14_000)
    values[7777] = 9
    log(loft, "a", loss=values)

    rows = list(csv.DictReader(io.StringIO(cli("scalars", "sweep").stdout)))
    sample = loft.scalars("sweep", "a", "loss", samples=100)

    assert [float(row["value"]) for row in rows] == values.tolist()
    assert rows[1] | {"value": ""} == {
        "trial": "a", "tag": "loss", "step": "1", "wall_time": "1700000001.0", "value": ""
    }  # fmt: skip
    assert 80 <= len(sample) <= 100
    assert {0, 7777, 13_999} < set(sample.steps.tolist())
    assert sample.values.tolist() == values[sample.steps].tolist()


def test_awkward_tags_are_returned_unchanged_and_formulas_as_text(loft, cli):
    plain = [
        "a,b",
        "timing(s)/gen",
        "mean@1",
        'say "hi"\r\nthere',
        "損失",
        " x ",
        "n\0l",
        "t" * 4096,
    ]
    formulas = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", " =1"]
    log(loft, "=a", **{tag: [1] for tag in plain + formulas})

    listed = json.loads(cli("scalars", "sweep", "--format", "JSON").stdout)
    rows = list(csv.DictReader(io.StringIO(cli("scalars", "sweep").stdout)))

    assert {each["tag"] for each in listed} == {*plain, *formulas}
    assert {row["trial"] for row in rows} == {"'=a"}
    # Reading the pipe as text turned each CRLF into LF.
    expected = {tag.replace("\r", "") for tag in plain} | {"'" + tag for tag in formulas}
    assert {row["tag"] for row in rows} == expected


def test_the_export_filters_and_is_standard_json(loft, cli):
    log(loft, "a", loss=[1, math.nan, -math.inf, 4], lr=[1])
    log(loft, "b", loss=[5, 6])
    options = "--trial", "a", "--tag", "loss", "--min-step", 1, "--max-step", 2, "--raw", "--json"

    assert json.loads(cli("scalars", "sweep", *options).stdout) == [
        {"trial": "a", "tag": "loss", "step": 1, "wall_time": T0 + 1, "value": "NaN"},
        {"trial": "a", "tag": "loss", "step": 2, "wall_time": T0 + 2, "value": "-Infinity"},
    ]
    assert json.loads(cli("scalars", "sweep", "--min-step", 9, "--json").stdout) == []
    refused = cli("scalars", "sweep", "--tag", "Loss", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "'Loss'; they have 'loss', 'lr'" in refused.stderr


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("size", [1, 7, 20, 21])
def test_pages_join_up_to_the_whole(loft, tmp_path, raw, size):
    append(tmp_path, curve((step, 1) for step in range(20)))
    append(tmp_path, curve([(step, 2) for step in range(15, 30)], T0 + 60), number=1)
    loft.sync(tmp_path, "logs")
    request = pb.ReadScalarsRequest(
        experiment="logs", trial=".", tag="loss", raw=raw, min_step=3, page_size=size
    )

    parts = [
        p.points.steps
        for p in pages(loft._session.connection.stub(RunServiceStub).ReadScalars, request)
    ]

    assert max(map(len, parts)) <= size
    expected = [*range(3, 20), *range(15, 30)] if raw else list(range(3, 30))
    assert [step for part in parts for step in part] == expected


def test_a_series_of_many_blocks_reads_as_a_short_one_does(loft):
    stub, trial = loft._session.connection.stub(RunServiceStub), loft.trial("sweep", "a")
    values = np.zeros(1_200_000)
    spikes = np.arange(20) * 59_000 + 11
    values[spikes] = 1
    batches = [*np.split(np.arange(len(values)), 4), np.array([600_000])]
    for sequence, steps in enumerate(batches, 1):
        values[600_000] -= sequence == 5
        points = {"tag": "loss", "steps": steps.tolist(), "values": values[steps].tolist()}
        stub.Log(
            pb.LogRequest(trial_id=trial.id, writer_id="w", sequence=sequence, scalars=[points])
        )

    assert np.array_equal(loft.scalars("sweep", "a", "loss").values, values)
    sample = loft.scalars("sweep", "a", "loss", samples=1000)
    assert len(sample) <= 1000 and {0, 600_000, 1_199_999, *spikes} <= set(sample.steps)
    assert loft.scalars("sweep", "a", "loss", samples=1).steps.tolist() == [1_199_999]
    within = loft.scalars("sweep", "a", "loss", min_step=599_999, max_step=600_001)
    assert within.values.tolist() == [0, -1, 0]
    assert loft.summary("sweep")[0].scalars == {
        "loss": tensorloft.ScalarSummary(1_200_000, 0, 1_199_999, -1, 600_000, 1, 11)
    }


@pytest.mark.parametrize(
    ("names", "options", "error", "complaint"),
    [
        (("swep", "a", "loss"), {}, tensorloft.NotFound, "no experiment 'swep'; it has 'sweep'"),
        (("sweep", "b", "loss"), {}, tensorloft.NotFound, "no trial 'b'; it has 'a'"),
        (("sweep", "a", "los"), {}, tensorloft.NotFound, "no scalar 'los'; it has 'loss'"),
        ((1, "a", "loss"), {}, tensorloft.InvalidInput, "must be a string"),
        (("sweep", "a", "loss"), {"min_step": 2, "max_step": 1}, tensorloft.InvalidInput, "above"),
        (("sweep", "a", "loss"), {"samples": 0}, tensorloft.InvalidInput, "samples is 0"),
        (("sweep", "a", "loss"), {"samples": 5, "raw": True}, tensorloft.InvalidInput, "raw"),
    ],
)
def test_a_wrong_query_names_its_fault(loft, names, options, error, complaint):
    log(loft, "a", loss=[1])
    with pytest.raises(error, match=complaint):
        loft.scalars(*names, **options)


def test_a_sweep_is_ranked_with_failed_runs_last(loft, cli):
    log(loft, "diverged", {"lr": 1}, loss=[math.nan])
    log(loft, "steady", {"lr": 0.01}, loss=[3, 2, 1.5])
    log(loft, "silent")
    log(loft, "overfit", {"lr": 0.1}, loss=[4, 1, math.nan, 2], acc=[0])

    def ranked(*options):
        listing = cli("experiment", "rank", "sweep", "loss", "--json", *options).stdout
        return [each["name"] for each in json.loads(listing)]

    overfit = loft.summary("sweep", "loss")[-1]
    assert overfit.scalars == {"loss": tensorloft.ScalarSummary(4, 2, 3, 1, 1, 4, 0)}
    assert ranked("--last") == ["steady", "overfit", "diverged", "silent"]
    assert ranked("--mode", "max")[0] == "overfit"
    table = cli("experiment", "rank", "sweep", "loss").stdout.splitlines()
    assert table[1].split() == ["overfit", "2", "1", "4", "3", "0.1"]


def test_a_ranking_shows_only_the_hyperparameters_that_differ(loft, cli):
    shared = {f"option{number}": number for number in range(150)} | {"clip": math.nan}
    log(loft, "a", shared | {"lr": 0.1}, loss=[2])
    log(loft, "b", shared | {"lr": 0.2, "warm": True}, loss=[1])
    log(loft, "died at once")
    header = cli("experiment", "rank", "sweep", "loss").stdout.splitlines()[0]
    assert header.split()[-3:] == ["STEP", "lr", "warm"]


def test_renaming_keeps_ids_and_points(loft, cli):
    first, _ = log(loft, "a", loss=[1]), log(loft, "b")
    cli("trial", "rename", "sweep", "a", "best")
    cli("experiment", "rename", "sweep", "kept")
    first.log({"loss": 2}, 1)
    first.flush()

    listed = json.loads(cli("trial", "list", "--json").stdout)
    assert [listed[0][key] for key in ("id", "experiment", "name")] == [first.id, "kept", "best"]
    assert loft.scalars("kept", "best", "loss").values.tolist() == [1, 2]
    with pytest.raises(tensorloft.AlreadyExists, match="another trial is named 'b'"):
        loft.rename_trial("kept", "best", "b")


def test_deleting_takes_only_what_is_named_and_ids_are_not_reused(loft, cli):
    log(loft, "a", loss=[1])
    last = log(loft, "b", loss=[2])

    cli("trial", "delete", "sweep", "b")

    assert [each.trial for each in loft.series("sweep")] == ["a"]
    assert log(loft, "b").id > last.id
    cli("experiment", "delete", "sweep")
    assert json.loads(cli("experiment", "list", "--json").stdout) == []


def test_listings_go_past_one_page(loft):
    tags = {f"tag{number}": [number] for number in range(1100)}
    log(loft, "a", **tags)
    assert [each.tag for each in loft.series("sweep", "a")] == list(tags)


def test_a_viewer_reads_but_does_not_write_and_a_stranger_does_neither(server, workspace, loft):
    trial, experiment = log(loft, "a", loss=[1]), loft.experiment("sweep")
    writes = {
        "Log": pb.LogRequest(trial_id=trial.id, writer_id="w", sequence=1),
        "AppendEvents": [pb.AppendEventsRequest(trial_id=trial.id, name="events")],
        "RenameTrial": pb.RenameTrialRequest(trial_id=trial.id, name="x"),
        "RenameExperiment": pb.RenameExperimentRequest(experiment_id=experiment.id, name="x"),
    }
    viewer = new_person(server, roles={workspace: "viewer"})
    with (
        server.connect(token=viewer.token, workspace=workspace) as viewing,
        server.connect(token=new_person(server).token) as stranger,
    ):
        assert len(viewing.scalars("sweep", "a", "loss")) == 1
        for client, error in (
            (viewing, tensorloft.PermissionDenied),
            (stranger, tensorloft.NotFound),
        ):
            for method, request in writes.items():
                with pytest.raises(error):
                    getattr(client._session.connection.stub(RunServiceStub), method)(request)
        with pytest.raises(tensorloft.PermissionDenied):
            viewing.delete_trial("sweep", "a")
        theirs = stranger._session.connection.stub(RunServiceStub)
        theirs.DeleteTrial(pb.DeleteTrialRequest(trial_id=trial.id))
        theirs.DeleteExperiment(pb.DeleteExperimentRequest(experiment_id=experiment.id))

    assert loft.experiment("sweep") == experiment
