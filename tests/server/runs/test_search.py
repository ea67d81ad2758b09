"""Finding and sorting trials by `where` and `order_by`."""

import re
import uuid
from math import nan

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

import tensorloft
from tensorloft._transport.paging import items
from tensorloft._values.hparams import encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_migrations.versions import r0015_search_numbers as search_numbers
from tensorloft_server.runs.wire import decode_batch
from tests.server.runs.launches import FAILED, FINISHED, Run
from tests.server.runs.local_store import ADMIN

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


@pytest.mark.parametrize(
    ("argument", "text", "advice"),
    [
        ("order_by", "lr, min('val_loss')", "position 5.*the scalar 'val_loss'.*min('val/loss')?"),
        ("where", "val_loss < 0.3", "the hyperparameter 'val_loss'.*mean last('val/loss')?"),
        ("where", "opt.name != adam", "position 13.*the text 'adam', in quotes"),
        ("where", "name == a", "the text 'a', in quotes"),
        ("where", "not params.lr > 0.01", "mean lr?"),
        ("where", "'d' in opt_name", "mean opt.name?"),
        ("where", "lr == none", "or None?"),
        ("where", "dims == None or wram", "mean warm?"),
        ("order_by", "max('lr')", "mean lr?"),
        ("order_by", "-zzz", "such as dims or lr or opt.name"),
    ],
)
def test_a_name_that_no_trial_has_is_an_error_that_suggests_another(search, argument, text, advice):
    pattern = ".*".join(map(re.escape, advice.split(".*")))
    with pytest.raises(tensorloft.InvalidInput, match=pattern):
        search(**{argument: text})


def test_a_name_that_is_compared_with_none_may_be_missing_everywhere(search):
    assert search(where="decay == None") == search(where="decay in [1, None]") == "abcd"
    assert search(where="decay > 1 or None == decay", order_by="decay, -name") == "dcba"
    assert search(where="last('acc') is not None") == ""


def test_only_the_trials_in_scope_make_a_name_known(loft):
    assert loft.trials(where="lr < 1") == []
    for experiment, hparams in ("one", {"lr": 0.1}), ("two", {}):
        with loft.trial(experiment, "a") as trial:
            trial.log_hparams(hparams)
    assert [each.experiment for each in loft.trials(where="lr < 1")] == ["one"]
    with pytest.raises(tensorloft.InvalidInput, match="have not logged any yet"):
        loft.trials("two", where="lr < 1")


NUMBERS = {
    "a": {"lr": "1e-4", "floor": "5e-5", "seed": 2**62 + 7, "entropy": 2**127 + 2**70 + 1},
    "b": {"lr": 0.0005, "floor": "1e-3", "seed": 2**62 - 1, "entropy": 2**127 + 2**70},
    "c": {"lr": " 5E-5", "floor": 0, "seed": str(2**62 + 6), "entropy": -(2**127) - 1},
    "d": {"lr": "12e4567", "floor": "auto", "seed": float(2**62), "entropy": 3},
}


def check_numbers(runs):
    def names(**search):
        found, _ = runs.summarize(ADMIN, "numbers", [], 0, "", **search)
        return "".join(each.trial.name for each in found)

    selected = {
        "lr < 1e-3": "abc",
        "lr == 0.0001": "a",
        "lr == '1e-4'": "a",
        "lr == '0.0005'": "b",
        "lr != 1e-4": "bcd",
        "lr < floor": "bd",
        f"seed == {2**62 + 7}": "a",
        f"seed != {2**62 + 7}": "bcd",
        f"seed in [{2**62 + 6}, {2**62}, {2**62 + 1}]": "cd",
        f"{2**62 - 1} < seed <= {2**62 + 6}": "cd",
        "seed > 4e18": "abcd",
        f"entropy == {2**127 + 2**70}": "b",
        f"entropy < -{2**127}": "c",
    }
    assert {where: names(where=where) for where in selected} == selected
    orders = {"lr": "cabd", "seed": "bdca", "-seed": "acdb", "entropy": "cdba"}
    assert {order_by: names(order_by=order_by) for order_by in orders} == orders


def test_numbers_compare_exactly_as_text_or_at_any_size_and_after_an_upgrade(store):
    for name, values in NUMBERS.items():
        trial = store.runs.open_trial(ADMIN, "numbers", name).trial
        request = pb.LogRequest(
            trial_id=trial.id, writer_id="w", sequence=1, hparams=encode_hparams(values)
        )
        store.runs.log(ADMIN, decode_batch(request))
    check_numbers(store.runs)

    with store.catalog.schema_change() as connection:  # As it was indexed before that revision.
        connection.execute(sa.text("UPDATE trial_hparams SET number = NULL WHERE text > ''"))
        connection.execute(sa.text("ALTER TABLE trial_hparams DROP COLUMN remainder"))
        with Operations.context(MigrationContext.configure(connection)):
            search_numbers.upgrade()
    check_numbers(store.runs)
