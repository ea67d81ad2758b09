"""The HParams page, which is answered from the curves' summaries."""

import json
import math

import numpy as np
import pytest

from tests.server.boards.visits import visit

ENDLESS = {"minValue": "-Infinity", "maxValue": "Infinity"}


def groups(server, board, *columns, **options):
    """Return each group's name with its metrics' steps and values."""
    wanted = {
        "allowedStatuses": ["STATUS_UNKNOWN"],
        "sliceSize": 9,
        "colParams": columns,
        **options,
    }
    page = visit(server, board, "data/plugin/hparams/session_groups", request=json.dumps(wanted))
    return [
        (
            group["name"],
            {m["name"]["tag"]: (m["trainingStep"], m["value"]) for m in group["metricValues"]},
        )
        for group in page.json()["sessionGroups"]
    ]


@pytest.fixture
def sweep(loft):
    for name, loss in ("a", 2.0), ("b", 1.0), ("c", 3.0), ("diverged", math.nan):
        with loft.trial("sweep", name) as trial:
            trial.log_hparams({"lr": 0.1})
            trial.log({"loss": 9.0}, step=0)
            trial.log({"loss": loss}, step=1)
            trial.log({"tokens": 0.5}, step=2**40)
    return loft.boards.launch([loft.experiment("sweep").id])


def test_a_sorted_or_filtered_page_has_every_metric_even_at_steps_past_32_bits(server, sweep):
    loss, tokens = {"metric": {"tag": "loss"}, "filterInterval": ENDLESS}, (2**31 - 1, 0.5)

    page = groups(server, sweep, {**loss, "order": "ORDER_DESC"}, startIndex=1)

    assert page == [
        ("a", {"loss": (1, 2.0), "tokens": tokens}),
        ("b", {"loss": (1, 1.0), "tokens": tokens}),
    ]
    low = {**loss, "filterInterval": {"minValue": 0, "maxValue": 1.5}}
    assert groups(server, sweep, low) == page[1:]
    assert [name for name, _ in groups(server, sweep, loss)] == ["a", "b", "c"]
    assert groups(server, sweep)[-1][1]["loss"] == (1, "NaN")


def test_the_page_follows_a_run_that_went_back(server, loft, sweep):
    assert groups(server, sweep)[0][1]["loss"] == (1, 2.0)

    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 7.0}, step=0)

    assert groups(server, sweep)[0][1]["loss"] == (0, 7.0)


def test_the_series_of_checkpoints_come_after_those_that_were_logged(server, loft, sweep):
    with loft.trial("sweep", "a") as trial:
        trial.save({"w": np.ones(2)}, step=1)
        trial.findings()

    page = visit(server, sweep, "data/plugin/hparams/experiment", request="{}").json()

    tags = [each["name"]["tag"] for each in page["metricInfos"]]
    assert tags[:3] == ["loss", "tokens", "checkpoint_nonfinite"]
