"""The list of experiments, an experiment's order and ticks, and a board's way back."""

import html
import re

import pytest

from tensorloft_server.runs.browsing import Names
from tensorloft_server.web.console import columns
from tests.server.web.test_browser import chromium, enter, page  # noqa: F401
from tests.server.web.test_pages import pages, rows  # noqa: F401
from tests.support.people import Visitor


def fill(loft):
    for number, name in enumerate("abc"):
        with loft.trial("sweep", name) as trial:
            trial.log_hparams({"lr": number})
            for step in 1, 2:
                trial.log({"loss": number + 1 / step, "accuracy": step / 9}, step=step)
    return f"experiments/{loft.experiment('sweep').id}"


def test_experiments_are_listed_newest_first_and_found_by_name_or_state(pages, loft):  # noqa: F811
    loft.trial("Écho sweep", "a").close()
    with pytest.raises(RuntimeError), loft.trial("Écho sweep", "b"):
        raise RuntimeError
    with loft.trial("newer", "a") as trial:
        trial.log({"loss": 1}, step=1)
        trial.flush()
        listed = [row[:2] for row in rows(pages("experiments"))]
        assert listed == [["newer", "1 running"], ["Écho sweep", "1 failed 1 finished"]]
        assert [row[0] for row in rows(pages("experiments?show=running"))] == ["newer"]
    for query in "show=failed", "find=SWEEP+%C3%A9cho":
        assert [row[0] for row in rows(pages(f"experiments?{query}"))] == ["Écho sweep"]
    assert "No experiment matches" in pages("experiments?find=other")


@pytest.mark.parametrize(
    ("tags", "sort"),
    [
        (["amp/loss_scale", "test/loss", "train/loss", "val/loss"], "last('val/loss')"),
        (["amp/loss_scale", "loss", "test/loss"], "last('loss')"),
        (["amp/loss_scale", "lr"], "name"),
    ],
)
def test_the_default_order_is_by_a_validation_loss(tags, sort):
    assert columns.default_sort(Names(tags, [], []), None) == sort


def test_the_default_order_is_by_what_retention_ranks_by(pages, loft):  # noqa: F811
    for number, name in enumerate("ab"):
        with loft.trial("sweep", name) as trial:
            trial.log({"val/loss": number, "elo": 100 + number}, step=1)
            trial.save([1], 1, keep_last=1, keep_best=1, metric="elo", mode="max")
    shown = rows(pages(f"experiments/{loft.experiment('sweep').id}"))
    assert [row[1:3] for row in shown] == [["b", "101"], ["a", "100"]]


def test_a_label_is_shown_and_leads_to_the_trials_that_have_it(pages, loft):  # noqa: F811
    path = fill(loft)
    loft.get_trial("sweep", "b").annotate(labels=["ada's <best>"])
    link = re.search(r'class="badge" href="(\?where=.*?)"', pages(path))[1]
    assert [row[1] for row in rows(pages(path + html.unescape(link)))] == ["b ada's <best>"]


def test_after_back_the_controls_say_what_is_drawn(page, loft, workspace):  # noqa: F811
    enter(page, loft, workspace, fill(loft))
    page.reload()
    metric, where = page.get_by_label("Metric to chart"), page.get_by_label("Filter", exact=True)
    with page.expect_navigation():
        metric.select_option("accuracy")
    where.fill("lr > 0")
    with page.expect_navigation():
        where.press("Enter")
    for drawn in "accuracy", "loss":
        page.evaluate("history.back()")
        page.locator(f"svg[aria-label='{drawn} by step'] .curve >> nth=2").wait_for(
            state="attached"
        )
        page.wait_for_function(
            "drawn => document.querySelector('[name=where][placeholder]').value === ''"
            " && document.querySelector('select[name=metric]').value === drawn",
            arg=drawn,
        )


def test_the_chart_follows_the_ticks_and_none_is_hidden(page, loft, workspace):  # noqa: F811
    def wait_for_legend(*names):
        page.locator(".legend li").nth(len(names)).wait_for(state="detached")
        assert page.locator(".legend li").all_inner_texts() == list(names)

    enter(page, loft, workspace, fill(loft))
    page.get_by_label("Choose a", exact=True).check()
    wait_for_legend("a")
    page.goto(f"{page.url}&where=lr>0")
    wait_for_legend("a")
    page.get_by_role("group", name="Also selected").get_by_label("a").uncheck()
    page.get_by_text("of the leading 2 trials").wait_for()
    wait_for_legend("b", "c")
    assert "trial=" not in page.url


def test_a_board_links_to_the_console_but_not_for_a_share_link(server, loft):
    fill(loft)
    board = loft.boards.launch([loft.experiment("sweep").id], description="<b>mine</b>")
    own = Visitor(server, server.token).get(board.service_address).text
    assert f'href="/w/{board.workspace_id}/boards/{board.id}"' in own
    assert "&lt;b&gt;mine" in own
    shared = Visitor(server).get(loft.boards.share(board.id).url).text
    assert "<tb-webapp>" in shared
    assert "way-back" not in shared
