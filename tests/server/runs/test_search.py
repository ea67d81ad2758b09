"""Finding and sorting trials by `where` and `order_by`."""

import uuid
from math import nan

import pytest

import tensorloft
from tensorloft._transport.paging import items
from tensorloft._values.hparams import encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb
from tests.server.runs.launches import FAILED, FINISHED, Run

TRIALS = {
    "a": ({"lr": 0.1, "opt/name": "adam", "warm": True, "dims": [1, 2]}, [3, 1, 2], FINISHED),
    "b": ({"lr": 0.001, "opt/name": "sgd'; --", "warm": False}, [5, 0.5, nan], FAILED),
    "c": ({"lr": None}, [nan], FINISHED),
    "d": ({}, [4], None),
}


@pytest.fixture(scope="module")
def search(either_server):
    workspace = f"w-{uuid.uuid4().hex}"
    with either_server.connect() as admin:
        admin.access.add_workspace(workspace)
    with either_server.connect(workspace=workspace) as loft:
        for name, (hparams, losses, state) in TRIALS.items():
            run = Run(loft, "other" if name == "d" else "sweep", name)
            launch = run.launch(reports=bool(state))
            launch.log(dict(enumerate(losses)), "val/loss", hparams=encode_hparams(hparams))
            if state:
                launch.end(state)

        def names(**fields):
            request = pb.SummarizeTrialsRequest(all_experiments=True, page_size=3, **fields)
            found = items(run.runs.SummarizeTrials, request, "summaries")
            return "".join(each.trial.name for each in found)

        yield names


def test_a_condition_selects_the_trials_for_which_it_holds(search):
    expected = {
        "lr < 0.01": "b",
        "not lr < 0.01": "acd",
        "0.01 < lr <= 0.1 and state == 'finished'": "a",
        "lr != 0.1": "b",
        "lr == None": "cd",
        "lr in (0.1, None) and user == 'admin'": "acd",
        "state not in ['finished', 'failed']": "d",
        "opt.name == 'adam' or experiment == 'other'": "ad",
        """hparam('opt/name') == "sgd'; --" """: "b",
        "'da' in opt.name": "a",
        "warm": "a",
        "warm == False": "b",
        "dims == [1, 2]": "a",
        "last('val/loss') > -1": "ad",
        "min('val/loss') < last('val/loss')": "a",
        "max('val/loss') >= 4 and name != 'd'": "b",
    }
    assert {where: search(where=where) for where in expected} == expected


def test_what_is_missing_or_nan_sorts_last_either_way(search):
    expected = {
        "min('val/loss')": "badc",
        "-min('val/loss')": "dabc",
        "last('val/loss') desc": "dabc",
        "lr": "bacd",
        "state, name DESC": "bcad",
    }
    assert {order_by: search(order_by=order_by) for order_by in expected} == expected


def test_a_mistake_is_named_with_its_position(search):
    for argument, text, position in [
        ("where", "lr = 3", 4),
        ("where", " lr < 3 and __import__('os')", 13),
        ("where", "name == 'é' and state == 'done'", 26),
        ("where", "opt/lr < 1", 1),
        ("where", "name < 3", 8),
        ("where", "min('a' < 3", 4),
        ("order_by", "lr, mean('loss')", 5),
    ]:
        with pytest.raises(tensorloft.InvalidInput, match=rf"{argument} .* position {position}\b"):
            search(**{argument: text})
    for text in "not " * 900 + "a", "(" * 900, "-" * 3000 + "1 < a", "a\0", "a < 1" + "0" * 3000:
        with pytest.raises(tensorloft.InvalidInput):
            search(where=text)
