"""A trial's labels and note, and searching by them and by its times."""

import uuid
from datetime import timedelta, timezone

import pytest

import tensorloft
from tensorloft.proto.v1 import runs_pb2 as pb


def annotated(loft):
    [trial] = loft.trials("sweep")
    return trial.labels, trial.note


@pytest.fixture(scope="module")
def searched(either_server):
    workspace = f"w-{uuid.uuid4().hex}"
    with either_server.connect() as admin:
        admin.access.add_workspace(workspace)
    with either_server.connect(workspace=workspace) as loft:
        for name, day in ("a", 0), ("b", 1):
            began = 1_772_366_400 + day * 86_400  # 2026-03-01 12:00.
            request = pb.OpenTrialRequest(experiment="sweep", name=name, begin_time=began)
            loft._session.runs.OpenTrial(request)
        loft.trial("sweep", "a", labels=["base", "50%'_é"], note="It diverged\0").close()
        loft.trial("sweep", "b", labels="baseline", hparams={"note": 1}).close()
        loft.trial("sweep", "c").close()
        yield loft


def test_a_search_finds_trials_by_label_note_and_time(searched):
    newest = searched.trials()[-1].created.astimezone(timezone(timedelta(hours=2)))
    for where, expected in {
        "'base' in labels": "a",
        '"50%\'_é" in labels': "a",
        "'Base' in labels or 'base\\n50' in labels or '' in labels": "",
        "'base' not in labels": "bc",
        "labels == []": "c",
        "labels != None": "ab",
        "'diverged' in note": "a",
        "'diverged' not in note": "bc",
        "note == None": "bc",
        "hparam('note') == 1": "b",
        "created > '2026-03-02'": "bc",
        "'2026-03-01' <= created < '2026-03-01 12:01'": "a",
        "created == '2026-03-02'": "b",
        "created in ['2026-03-01', '2026-03-02']": "ab",
        "created != '2026-03-02'": "ac",
        "created < '2026-03-01T13:00+02:00'": "",
        f"created >= '{newest}'": "c",
        "created < 1772366401": "a",
        "updated > '2026-03-03' and updated >= created": "abc",
    }.items():
        assert "".join(each.name for each in searched.trials(where=where)) == expected, where
    assert [each.name for each in searched.trials(order_by="-created")] == ["c", "b", "a"]


def test_a_mistake_with_them_says_what_to_write(searched):
    for where, advice in {
        "labels == 'base'": "'baseline' in labels",
        "base in labels": "'baseline' in labels",
        "labels in ['base']": "'baseline' in labels",
        "'base' in label": "did you mean labels",
        "created > 'yesterday'": "write a time as",
        "created > '20260399'": "write a time as",
        "'2026' in created": "write `lr in",
    }.items():
        with pytest.raises(tensorloft.InvalidInput, match=advice):
            searched.trials(where=where)


def test_annotating_replaces_what_is_given_and_makes_no_attempt(loft):
    with loft.trial("sweep", "a", labels=["b", "a", " b "], note="first") as trial:
        trial.log({"loss": 1})
    assert annotated(loft) == (["b", "a"], "first")
    other = loft.get_trial("sweep", "a")
    other.annotate(labels=["best"])
    assert annotated(loft) == (other.labels, other.note) == (["best"], "first")
    trial.annotate(note="second")
    assert annotated(loft) == (["best"], "second")
    other.annotate([], "")
    assert annotated(loft) == ([], "")
    assert (len(other.attempts()), other.state) == (1, "finished")


def test_a_restart_keeps_an_edit_and_a_changed_script_replaces_it(loft):
    loft.trial("sweep", "a", labels=["baseline"], note="from the script").close()
    loft.get_trial("sweep", "a").annotate(["best"], "edited")
    loft.trial("sweep", "a", labels=["baseline"], note="from the script").close()
    loft.trial("sweep", "a").close()
    assert annotated(loft) == (["best"], "edited")
    loft.trial("sweep", "a", labels=["longer"], note="from the script").close()
    assert annotated(loft) == (["longer"], "edited")


@pytest.mark.parametrize(
    "bad",
    [
        {"labels": [""]},
        {"labels": ["a\nb"]},
        {"labels": [1]},
        {"labels": 1},
        {"labels": list(map(str, range(101)))},
        {"note": 1},
        {"note": "x" * 16_385},
        {"hparams": 1},
    ],
)
def test_bad_input_is_refused_before_a_trial_is_made(loft, bad):
    with pytest.raises(tensorloft.InvalidInput):
        loft.trial("sweep", "a", **bad)
    assert loft.experiments() == []


def test_they_wait_in_the_spool_and_replace_nothing_newer(server, workspace, loft, tmp_path):
    with server.connect(workspace=workspace, offline=True, spool=tmp_path) as offline:
        with offline.trial("sweep", "a", labels=["first"], note="offline") as trial:
            trial.annotate(["second"])
        offline.trial("sweep", "b", labels=["older"], note="offline").close()
    loft.trial("sweep", "b").annotate(["newer"])
    loft.upload(tmp_path)
    found = {each.name: (each.labels, each.note) for each in loft.trials("sweep")}
    assert found == {"a": (["second"], "offline"), "b": (["newer"], "offline")}


def test_they_outlast_an_outage(start_server, tmp_path):
    server = start_server()
    with server.connect(spool=tmp_path / "spool") as loft, loft.trial("sweep", "a") as trial:
        server.stop()
        trial.annotate(["late"], "during the outage")
        server.restart()
        assert (trial.labels, trial.note) == (["late"], "during the outage")


def test_the_command_adds_and_removes_labels(loft, cli):
    loft.trial("sweep", "a", labels=["a", "b"]).close()
    cli("trial", "annotate", "sweep", "a", "--label", "c", "--remove-label", "a", "--note", "Hi")
    assert annotated(loft) == (["b", "c"], "Hi")
    assert "b, c" in cli("trial", "list", "--where", "'c' in labels").stdout
    refused = cli("trial", "annotate", "sweep", "a", "--remove-label", "z", check=False)
    assert "has no label 'z'" in refused.stderr
