import html
import re

import numpy as np
import pytest

from tests.support.people import Visitor, new_person


@pytest.fixture
def pages(server, loft, workspace):
    """Fetch one of the workspace's pages as a viewer."""
    visitor = Visitor(server, new_person(server, roles={workspace: "viewer"}).token)

    def get(path, status=200):
        reply = visitor.get(f"/w/{workspace}/{path}")
        assert reply.status == status, reply.text
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
        return reply.text

    return get


def rows(page):
    """The text of each cell of the page's table."""

    def text(cell):
        return " ".join(html.unescape(re.sub("<.*?>", " ", cell, flags=re.S)).split())

    found = re.findall("<tr>(.*?)</tr>", page.partition("<tbody>")[2], re.S)
    return [[text(cell) for cell in re.findall("<td.*?>(.*?)</td>", row, re.S)] for row in found]


def next_query(page):
    link = re.search(r'rel="next" href="(.*?)"', page)
    return link and html.unescape(link[1])


@pytest.mark.parametrize("section", ["boards", "experiments", "trees"])
def test_an_empty_workspace_says_so(pages, section):
    assert f"No {section} yet" in pages(section)


def test_a_viewer_is_offered_nothing_that_would_be_refused(pages, loft):
    loft.trial("sweep", "a").flush()
    experiment = loft.experiment("sweep")
    board = loft.boards.launch([experiment.id], wait=False)
    for path in "boards", f"boards/{board.id}", "experiments", f"experiments/{experiment.id}":
        assert re.findall('method="post" action="(.*?)"', pages(path)) == ["/logout"]


def test_boards_are_filtered_and_paged_newest_first(pages, loft):
    loft.trial("sweep", "a").flush()
    chosen = [loft.experiment("sweep").id]
    boards = [loft.boards.launch(chosen, description=f"b{n}", wait=False) for n in range(103)]
    loft.boards.kill(boards[1].id)
    first = pages("boards?show=live")
    second = pages(f"boards{next_query(first)}")
    names = [row[0].split()[0] for row in rows(first) + rows(second)]
    assert names == [f"b{n}" for n in range(102, -1, -1) if n != 1]
    assert next_query(second) is None
    [ended] = rows(pages("boards?show=ended"))
    assert "killed by admin" in ended[0]
    assert "No board matches" in pages("boards?mine=1")
    for board in boards:
        loft.boards.kill(board.id)


def test_trials_show_the_hparams_that_vary_their_last_values_and_their_checkpoint(pages, loft):
    for name, rate, loss in ("slow", 0.001, 0.25), ("fast", 10.0, float("nan")):
        with loft.trial("sweep", name) as trial:
            trial.log_hparams({"lr": rate, "optimiser": "adam"})
            trial.log({"loss": 9.0}, step=1)
            trial.log({"loss": loss}, step=2)
    trial.save({"w": np.zeros(2)}, step=2000)
    shown = rows(pages(f"experiments/{loft.experiment('sweep').id}"))
    assert [row[:4] for row in shown] == [
        ["slow", "0.001", "0.25", ""],
        ["fast", "10", "NaN", "step 2,000"],
    ]


def test_a_tensor_table_is_searched_ordered_and_paged(pages, loft):
    tree = {f"blk.{n}.attn_q.weight": np.zeros((2, 3), np.float32) for n in range(120)}
    loft.save(
        "a/b ?&#",
        {**tree, "token_embd.weight": np.zeros((), np.int8), "lr": 0.5},
        metadata={"note": "kept"},
    )
    path = html.unescape(re.search(r'href="/w/\d+/(tensors.*?)"', pages("trees"))[1])
    first = pages(path)
    assert "kept" in first
    assert rows(first)[0] == ["blk.0.attn_q.weight", "float32", "2 \u00d7 3", "24 B"]
    last = rows(pages(f"tensors{next_query(first)}"))
    assert (len(last), last[-1]) == (22, ["lr", "0.5"])
    assert rows(pages(f"{path}&sort=read"))[0] == ["token_embd.weight", "int8", "scalar", "1 B"]
    assert [row[0] for row in rows(pages(f"{path}&find=+BLK.77"))] == ["blk.77.attn_q.weight"]


def test_keys_whose_flat_names_collide_are_still_shown(pages, loft):
    loft.save("t", {"a.b": np.zeros(1), "a": {"b": np.zeros(2)}})
    assert sorted(row[2] for row in rows(pages("tensors?ref=t"))) == ["1", "2"]


def test_statistics_put_what_is_not_finite_first(pages, loft):
    loft.save("t", {"a": np.array([3.0, 4.0]), "z": np.array([1.0, np.nan, np.nan, np.inf])})
    page = pages("stats?ref=t")
    assert "1 of 2 tensors has NaN" in page
    assert rows(page) == [
        ["z", "1", "1", "1", "0", "1", "", "2", "1"],
        ["a", "3", "4", "3.5", "0.5", "5", "", "0", "0"],
    ]


def test_a_comparison_shows_the_largest_change_first_and_no_equal_leaf(pages, loft):
    ones = np.ones(4)
    loft.save("t", {"gone": ones, "little": ones, "much": ones, "same": ones})
    loft.save("t", {"little": ones + 0.5, "much": ones + 2, "new": ones, "same": ones})
    path = html.unescape(re.search(r'href="/w/\d+/(diff.*?)"', pages("versions?name=t"))[1])
    shown = rows(pages(path))
    assert shown[0][:7] == ["much", "Changed", "float64[4]", "4", "2", "2", "2"]
    assert {row[0]: row[1] for row in shown[1:]} == {
        "little": "Changed",
        "gone": "Removed",
        "new": "Added",
    }
    assert "Nothing differs" in pages("diff?ref=t&against=t@2")
    assert 'value="t@1"' in pages("diff?ref=t")


def test_a_wrong_address_gets_a_page_that_says_why(pages, loft):
    loft.save("t", {})
    for path, status, cause in [
        ("tensors?ref=absent", 404, "absent"),
        ("tensors", 400, "empty"),
        ("tensors?ref=t&from=-1", 400, "whole number"),
        ("stats?ref=t@0x", 400, "0x"),
        ("trees?prefix=%00", 200, "No tree"),
        ("experiments/" + "9" * 18, 404, "9999"),
        ("experiments/first", 400, "first"),
        ("boards/nothing", 404, "nothing"),
        ("boards?after=nonsense", 400, "listing"),
    ]:
        assert cause in pages(path, status)
    assert "no leaves" in pages("tensors?ref=t&from=500")
