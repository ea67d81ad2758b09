"""A trial's page: abandoned curves, checkpoints, attempts, hyperparameters, and its forms."""

import html
import re
import time
from urllib.parse import urlencode

import numpy as np
import pytest

from tensorloft.proto.v1 import records_pb2, runs_pb2
from tensorloft.proto.v1.records_pb2_grpc import RecordServiceStub
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.web.console import charts
from tests.server.web.test_pages import next_query, pages, rows  # noqa: F401
from tests.support.people import Visitor
from tests.support.server import wait_for


def section(text, name):
    return re.search(f'<section id="{name}">(.*?)</section>\n<', text, re.S)[1]


def curves(text):
    """The name and the number of points of each line in the first chart."""
    first = text.split('<svg class="chart"')[1]
    found = re.findall('<g class="curve .*?<title>(.*?)</title><path d="(.*?)"', first)
    return {name: path.count(",") for name, path in found}


def link(text, label):
    return html.unescape(re.search(f'href="([^"]*)">{label}<', text)[1])


@pytest.fixture
def post(server, workspace):
    def send(path, **fields):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        editor = Visitor(server, server.token)
        return editor.send("POST", f"/w/{workspace}/{path}", urlencode(fields, True), form)

    return send


def test_a_rollback_leaves_the_abandoned_curve_and_its_first_nan_in_view(pages, loft):  # noqa: F811
    with loft.trial("sweep", "a") as trial:
        trial.resume()
        trial.log_hparams({"lr": 0.3})
        for step in range(1, 31):
            trial.log({"loss": np.nan if step > 26 else 1 / step}, step=step)
            if step == 10:
                good = trial.save([1], step)
        trial.log({"only_then": 1}, step=30)
    with loft.trial("sweep", "a") as trial:
        trial.resume(version=good)
        trial.log_hparams({"lr": 0.1})
        for step in range(11, 16):
            trial.log({"loss": 0.01}, step=step)

    whole = pages(f"trials/{trial.id}")
    assert curves(whole) == {"loss": 15, "Abandoned attempt 1": 17}
    assert "Abandoned attempt 1</a>: First NaN at step 27" in whole
    assert [row[:4] for row in rows(section(whole, "attempts"))] == [
        ["Attempt 2", "Finished", "Went back to @1 step 10 lr: 0.3 → 0.1", "15"],
        ["Attempt 1", "Finished", "Started", "30"],
    ]
    first = pages(f"trials/{trial.id}{link(whole, 'Attempt 1')}")
    assert curves(first) == {"loss": 26, "The trial": 15}
    assert '"alarm">First NaN at step 27' in first
    assert "only_then" in first
    assert "<dd>0.3</dd>" in first
    assert "no such attempt" in pages(f"trials/{trial.id}?attempt=0", 404)


def test_an_earlier_run_of_the_name_is_no_branch_of_this_one(pages, loft):  # noqa: F811
    for last in 9, 3:
        with loft.trial("sweep", "a") as trial:
            trial.mark_started()
            for step in range(1, last + 1):
                trial.log({"loss": 1}, step=step)
    assert curves(pages(f"trials/{trial.id}")) == {"loss": 3}


def test_a_branch_that_diverged_does_not_flatten_the_curve():
    steps = range(50)
    shown = charts.Curve("", Columns.of(steps, steps, np.linspace(2, 1, 50)))
    branch = charts.Curve("", Columns.of(steps, steps, np.linspace(2, 900, 50)), is_faint=True)
    assert charts.lay_out([shown, branch]).y_ticks[-1][1] == "2.5"
    assert charts.lay_out([shown, branch], scale="full").y_ticks[-1][1] == "800"


def test_the_best_and_the_aliased_are_always_listed_with_logged_scores(pages, loft):  # noqa: F811
    with loft.trial("sweep", "a") as trial:
        for step in range(1, 15):
            trial.log({"val/loss": abs(step - 3), "accuracy": step / 100, "lr": 1}, step=step)
            trial.save([step], step)
    loft.alias("sweep/a@1", "production")
    table = section(pages(f"trials/{trial.id}"), "checkpoints")
    assert [row[:4] for row in rows(table)[-3:]] == [
        ["@5", "5", "2", "0.05"],
        ["@3 Best", "3", "0", "0.03"],
        ["@1 production", "1", "2", "0.01"],
    ]
    older = pages(f"trials/{trial.id}{next_query(table).partition('#')[0]}")
    assert [row[1] for row in rows(section(older, "checkpoints"))] == ["4", "3", "2", "1"]


def test_the_best_is_by_the_metric_of_retention(pages, loft):  # noqa: F811
    with loft.trial("sweep", "a") as trial:
        for step in 1, 2:
            trial.log({"loss": 1 / step, "elo": 9 - step}, step=step)
            trial.save([step], step, keep_last=1, keep_best=1, metric="elo", mode="max")
    table = section(pages(f"trials/{trial.id}"), "checkpoints")
    assert [row[:3] for row in rows(table)] == [["@2", "2", "7"], ["@1 Best", "1", "8"]]


def test_an_alias_is_set_at_once_and_moved_only_after_a_question(post, loft):
    with loft.trial("sweep", "a") as trial:
        for step in 1, 2, 3:
            trial.save([step], step)

    def point(number, **more):
        fields = {"version": f"sweep/a@{number}", "alias": " production ", **more}
        reply = post(f"trials/{trial.id}/aliases", **fields)
        return reply.status, loft.version("sweep/a@production").number

    assert point(1) == point(1) == (303, 1)
    assert point(2) == (200, 1)
    assert point(2, was=1) == (303, 2)
    assert point(3, was=1) == (200, 2)  # It has moved since the question.
    assert point(3, alias="3rd") == (400, 2)


def test_an_edit_keeps_what_a_colleague_changed_meanwhile(post, pages, loft):  # noqa: F811
    with loft.trial("sweep", "a") as trial:
        trial.annotate(labels=["old", "a, b", "theirs"], note="Their note")
    path, seen = f"trials/{trial.id}", {"had": ["old", "a, b"], "label": "a, b"}
    assert post(path, **seen, labels="new, <b>,", note="x\r\ny", old_note="x\ny").status == 303
    stored = loft.get_trial("sweep", "a")
    assert (list(stored.labels), stored.note) == (["a, b", "theirs", "new", "<b>"], "Their note")

    refused = post(path, labels="x" * 5000, note="Kept for me")
    assert refused.status == 400
    assert 'id="labels-problem"' in refused.text
    assert ">Kept for me</textarea>" in refused.text
    post(path, note="Mine\r\n<i>now", old_note="Their note")
    for_viewer = pages(path)
    assert "Mine\n&lt;i&gt;now" in for_viewer
    assert re.findall('method="post" action="(.*?)"', for_viewer) == ["/logout"]


def test_of_many_hyperparameters_those_that_matter_come_first(pages, loft):  # noqa: F811
    for name in "ab":
        with loft.trial("sweep", name) as trial:
            fixed = {f"flag_{number}": False for number in range(150)}
            trial.log_hparams({**fixed, "learning_rate": 1, "zloss": name, "output_dir": name})
            trial.log_text("sample", "words", step=1)
    text = pages(f"trials/{trial.id}")
    first, _, rest = section(text, "hyperparameters").partition("<details")
    assert re.findall("<dt>(.*?)<", first) == ["zloss", "learning_rate"]
    assert rest.count("<dt>") == 151
    assert f'/trials/{trial.id}/media">Tables, images and text' in text


def test_of_several_ranks_the_one_that_failed_first_is_shown(pages, loft):  # noqa: F811
    ranks = [loft.trial("sweep", "a") for _ in range(3)]
    for rank in ranks:
        rank.log({"loss": 1}, step=7)
        rank.flush()
    for number, error in (1, MemoryError("<b>first")), (0, OSError("peer")), (2, OSError("peer")):
        with pytest.raises(type(error)), ranks[number]:
            raise error
    text = pages(f"trials/{ranks[0].id}")
    cause = section(text, "cause")
    assert "<h2>Failed at step 7<" in cause
    assert '"why">MemoryError: &lt;b&gt;first<' in cause
    assert "the first of 3 ranks to stop" in cause
    other = pages(f"trials/{ranks[0].id}{link(text, 'Attempt 3')}")
    assert '"why">OSError: peer<' in section(other, "cause")


def test_the_last_lines_lead_to_all_output_and_each_gpu_has_a_line(pages, loft):  # noqa: F811
    runs, records = map(loft._session.connection.stub, (RunServiceStub, RecordServiceStub))
    trial = runs.OpenTrial(runs_pb2.OpenTrialRequest(experiment="sweep", name="a")).trial
    own = {"trial_id": trial.id, "attempt_key": "job"}
    runs.ReportAttempt(runs_pb2.ReportAttemptRequest(**own, state="ATTEMPT_STATE_RUNNING"))
    printed = "".join(f"<i>line {number}\n" for number in range(500))
    values = {"gpu/10/memory_bytes": 79e9, "gpu/9/memory_bytes": 1e9, "cpu/percent": 3}
    samples = [{"wall_time": time.time() + 60 * at, "values": values} for at in range(11)]
    output = [{"text": printed, "unfinished": "42%"}]
    records.AppendRecord(records_pb2.AppendRecordRequest(**own, output=output, samples=samples))

    text = pages(f"trials/{trial.id}")
    assert "&lt;i&gt;line 499\n42%</pre>" in section(text, "output")
    assert "line 399\n" not in text
    assert pages(link(text, "All output").split("/", 3)[3]) == f"{printed}42%"
    system = section(text, "system")
    assert re.findall("<h2>(.*?) <small>.*?peak (.*?)<", system) == [
        ("GPU memory", "79"),
        ("The machine", "3"),
    ]
    assert re.findall("</i>(.*?)<", system) == ["GPU 9", "GPU 10"]
    assert ">8 min<" in system


@pytest.mark.soak
def test_the_page_of_a_quiet_trial_is_made_again_only_when_it_runs(server, loft, workspace):
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1}, step=1)
    visitor, path, known = Visitor(server, server.token), f"/w/{workspace}/trials/{trial.id}", {}

    def is_unchanged():
        reply = visitor.get(path, known)
        if stamp := re.search('data-follows="(.*?)"', reply.text):
            known["If-None-Match"] = html.unescape(stamp[1])
        return reply.status == 304

    assert not is_unchanged()
    wait_for(is_unchanged, 60)
    with loft.trial("sweep", "a") as trial:
        trial.flush()
        assert not is_unchanged()
