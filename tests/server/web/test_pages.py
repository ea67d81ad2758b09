import html
import itertools
import re
import socket
from datetime import date
from functools import partial
from pathlib import PurePosixPath
from urllib.parse import urlencode

import numpy as np
import pytest

from tensorloft import PerRank
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.web.console import charts
from tests.server.web import scene
from tests.support import needs
from tests.support.people import Visitor, new_person
from tests.support.server import wait_for


@pytest.fixture
def pages(server, loft, workspace):
    """Fetch one of the workspace's pages as a viewer."""
    visitor = Visitor(server, new_person(server, roles={workspace: "viewer"}).token)

    def get(path, status=200):
        reply = visitor.get(f"/w/{workspace}/{path}")
        assert reply.status == status, reply.text
        assert reply.headers["Content-Security-Policy"].count("default-src 'none'")
        return reply.text

    return get


def rows(page):
    """The text of each cell of the page's table."""

    def text(cell):
        return " ".join(html.unescape(re.sub("<.*?>", " ", cell, flags=re.S)).split())

    found = re.findall("<tr.*?>(.*?)</tr>", page.partition("<tbody>")[2], re.S)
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
    assert [row[1:6] for row in shown] == [
        ["slow", "0.25", "Finished", "0.001", ""],
        ["fast", "NaN", "Running", "10", "step 2,000"],
    ]


def test_a_rollback_moves_a_trials_checkpoint_back_and_marks_the_later_versions(pages, loft):
    with loft.trial("sweep", "a") as trial:
        for step in 10, 20:
            trial.log({"loss": 1.0}, step=step)
            trial.save({"w": np.zeros(2)}, step)
    with loft.trial("sweep", "a") as trial:
        trial.resume(version=trial.versions()[0])
        trial.log({"loss": 0.5}, step=11)
    assert "step 10" in rows(pages(f"experiments/{loft.experiment('sweep').id}"))[0]
    assert ["Abandoned" in row[0] for row in rows(pages("versions?name=sweep/a"))] == [True, False]


def test_an_error_keeps_the_case_of_the_name_that_it_begins_with(pages, loft):
    loft.save("model", {"w": np.zeros(2)})
    assert "model@1 has no file" in pages("download?ref=model&file=x", 404)


def test_a_sleeping_board_is_listed_as_ended_only_once_it_is_killed(server, loft, workspace):
    loft.trial("sweep", "a").flush()
    board = loft.boards.launch([loft.experiment("sweep").id], idle_timeout_s=1, wait=False)
    admin, path = Visitor(server, server.token), f"/w/{workspace}/boards"
    wait_for(lambda: rows(admin.get(path).text)[0][1] == "Asleep")

    def listed_under():
        return [
            name
            for name in ("live", "asleep", "ended")
            if rows(admin.get(f"{path}?show={name}").text)
        ]

    assert listed_under() == ["asleep"]
    assert "will never wake again" in admin.get(f"{path}/{board.id}/kill").text
    admin.post(f"{path}/{board.id}/kill")
    assert listed_under() == ["ended"]


def test_trials_are_sorted_filtered_and_charted_by_the_address(pages, loft):
    for number in range(7):
        with loft.trial("sweep", f"t{number}") as trial:
            trial.log_hparams({"seed": 1234567 + number, "lr": number})
            trial.log({"lr": 2_000_000.0 + number, **{f"a{n}": 0 for n in range(40)}}, step=1)
            trial.log({"val/loss": 1 + number}, step=1)
            trial.log({"val/loss": 9 - number}, step=2)

    def show(status=200, **query):
        return pages(f"experiments/{loft.experiment('sweep').id}?{urlencode(query, True)}", status)

    def charted(page):
        return re.findall('<g class="curve .*?<title>(.*?)<', page)[::-1]

    assert [row[1:3] for row in rows(show())[:2]] == [["t6", "3"], ["t5", "4"]]
    assert "37 more" in show()
    assert charted(show()) == ["t6", "t5", "t4", "t3", "t2"]
    assert charted(show(trial=trial.id)) == ["t6"]
    page = show(where="1 < lr < 4", sort="-min('val/loss')", column=["lr", "last('lr')", "seed"])
    assert [row[1:7] for row in rows(page)] == [
        ["t3", "4", "Finished", "3", "2,000,003", "1234570"],
        ["t2", "3", "Finished", "2", "2,000,002", "1234569"],
    ]
    assert re.findall(r"<small>(\w+)</small> <span>lr<", page) == ["hparam", "last"]
    assert "2 of 7 trials" in page
    assert show(pick=1).count('name="column"') == 42 * 3 + 2
    assert "No trial matches" in show(where="lr > 9")
    assert rows(show(**{"from": 500}))
    for field in "where", "sort":
        assert re.search(f'id="{field}-problem".*position 4', show(400, **{field: "lr = 1"}))
        assert re.search(f'id="{field}-problem".*mean seed', show(400, **{field: "sead"}))
    assert "cannot be read" in show(400, column=r"last('\ud800')")


def test_a_trial_shows_its_marks_its_origin_and_its_relatives(pages, loft, tmp_path):
    page = pages(scene.fill(loft, tmp_path / "model")["trial"].split("/", 2)[2])
    first_chart = page.split('<svg class="chart"')[1]
    assert re.findall('class="mark.*?<title>(.*?)<', first_chart) == [
        "val/loss: First NaN at step 111",
        "Abandoned attempt 1: First NaN at step 111",
        "Attempt 2 resumed at step 60",
        "Checkpoint @1, step 30",
        "Checkpoint @2, step 60",
        "Checkpoint @5, step 90",
        "Checkpoint @6, step 120, not finite",
        "Checkpoint @7, step 150, not finite",
    ]
    assert {"@3 Abandoned", "@2 production"} <= {r[0].replace(" Best", "") for r in rows(page) if r}
    assert "1234867" in page
    assert socket.gethostname() in page
    fork = pages(re.search(r'Fork: <a href="/w/\d+/(.*?)">lr-0.3-cooled</a> at step 30', page)[1])
    assert re.search("Forked from <a.*?>lr-0.3</a> at step 30", fork)
    assert "Fork:" not in fork


@pytest.mark.parametrize("scale", ["", "full", "log"])
def test_any_numbers_make_a_chart(scale):
    edges = [0, 1, 1 + 2e-16, -3, 5e-324, 1e-300, 1.7e308, -1.7e308, np.nan, np.inf]
    for steps in (0, 1, 2), (-(2**63), 0, 2**63 - 1), (2**62, 2**62 + 1, 2**62 + 2):
        for values in itertools.product(edges, repeat=3):
            points = Columns.of(steps, [0, 0, 0], values)
            chart = charts.lay_out([charts.Curve("", points)], scale=scale)
            assert not re.search("nan|inf", chart.lines[0].path + chart.lines[0].dots)
            assert 0 < len(chart.y_ticks) <= 9, values


def test_an_outlier_does_not_flatten_a_chart_unless_all_is_asked_for():
    curve = charts.Curve("", Columns.of(range(51), [0] * 51, [*np.linspace(2, 1, 50), 1e20]))
    fitted, full = charts.lay_out([curve]), charts.lay_out([curve], scale="full")
    assert (fitted.is_cut, fitted.y_ticks[-1][1]) == (True, "2")
    assert (full.is_cut, full.y_ticks[-1][1]) == (False, "1e+20")


def test_a_curve_that_overflows_names_its_first_nan_too():
    curve = charts.Curve("", Columns.of([1, 2, 3], [0] * 3, [1, np.inf, np.nan]))
    _, mark = charts.lay_out([curve]).lines[0].first_nonfinite
    assert mark.label == "First infinity at step 2, first NaN at step 3"


def test_trees_are_found_by_any_part_of_the_name_in_any_case(pages, loft):
    for name in "gpt/\u00c9tude", "gpt/\u00c9tude", "bert/small", "100%":
        loft.save(name, {})
    assert [row[:2] for row in rows(pages("trees?find=%C3%A9TU"))] == [["gpt/\u00c9tude", "@2"]]
    assert [row[0] for row in rows(pages("trees?find=%25"))] == ["100%"]
    assert [row[0] for row in rows(pages("trees?prefix=b"))] == ["bert/small"]


def test_versions_come_newest_first_with_a_jump_and_a_mark_on_nan(pages, loft):
    for number in range(1, 106):
        loft.save("t", {"w": np.array(np.nan if number == 105 else 0)}, step=number * 10)
    loft.delete("t@104")
    first = pages("versions?name=t")
    assert [row[0] for row in rows(first)[:2]] == ["@105 NaN or inf", "@103"]
    assert "1 to 100 of 104" in first
    assert first.count(">Changes<") == 100
    second = pages(f"versions{next_query(first)}")
    assert [row[1] for row in rows(second)] == ["40", "30", "20", "10"]
    assert 'rel="prev"' in second
    assert rows(pages("versions?name=t&at=50"))[0][1] == "500"
    assert rows(pages("versions?name=t&by=step&at=52"))[0][1] == "50"
    assert 'id="at-problem"' in pages("versions?name=t&at=x", 400)
    assert 'value="t@103"' in pages("diff?ref=t")
    assert 'value="t@2"' in pages("diff?ref=t@1")
    assert 'id="against-problem"' in pages("diff?ref=t&against=t@104", 404)


def test_a_pushed_files_metadata_is_shown_in_full(pages, loft, tmp_path):
    writer = needs.module("gguf").GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_description("long " * 99 + "end")
    writer.add_token_list([f"token{number}" for number in range(2000)])
    writer.add_tensor("w", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loft.push(tmp_path / "m.gguf", "m")
    assert "long end" in pages("tensors?ref=m")
    assert "a list of 2,000" in pages("tensors?ref=m")
    assert "token1999" in pages("metadata?ref=m")


def test_no_kind_of_leaf_breaks_a_page(pages, loft):
    for number in 1, 2:
        odd = {"path": PurePosixPath(f"/{number}"), "date": date(2020, 1, number), "big": 9**999}
        odd |= {"rng": PerRank(np.full(2, number)), "none": None, "set": {number}, "bytes": b"x"}
        keyed = {date(2020, 1, 1): np.full((2, 2), number), date(2020, 1, 2): np.zeros((0, 2))}
        loft.save("t", {**odd, "keyed": keyed}, rank=0, world_size=1, save_id=str(number))
    for path in "tensors?ref=t", "stats?ref=t", "diff?ref=t&against=@1":
        assert "rng[0]" in pages(path)
    assert "tensorloft pull" in pages("download?ref=t", 400)
    assert "no file" in pages("download?ref=t&file=x", 404)


def test_a_share_link_shows_weights_only_if_that_was_ticked(server, loft, workspace):
    loft.trial("sweep", "a").flush()
    board = loft.boards.launch([loft.experiment("sweep").id], wait=False)
    for fields in {}, {"weights": 1}, {"weights": 1}:
        path = f"/w/{workspace}/boards/{board.id}/shares"
        Visitor(server, server.token).post(path, request_id="one page", **fields)
    assert [each.weights for each in loft.boards.shares(board.id)] == [False, True]


def test_a_refused_launch_keeps_its_ticks_and_an_ended_board_is_launched_anew(
    server, loft, workspace
):
    trial = loft.trial("sweep", "a")
    trial.flush()
    launch = partial(Visitor(server, server.token).post, f"/w/{workspace}/boards", request_id="x")
    refused = launch(trial=trial.id, description="\0").text
    assert 'id="description-problem"' in refused
    assert f'name="trial" value="{trial.id}"' in refused
    assert "Nothing is selected" in launch().text
    for _ in range(3):
        [address] = {launch(trial=trial.id).headers["Location"] for _ in range(2)}
        [board] = loft.boards.list(states="live")
        assert board.service_address == address
        loft.boards.kill(board.id)


def test_a_browser_gets_a_page_for_a_wrong_address_or_method(server):
    for path, status in ("/nothing", 404), ("/logout", 405):
        reply = Visitor(server, browser=True).get(path)
        assert (reply.status, "Back to the console" in reply.text) == (status, True)
    assert reply.headers["Allow"] == "POST"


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
        ["z", "NaN 1", "", "1", "1", "1", "0", "2", "1"],
        ["a", "5", "", "3", "4", "3.5", "0.5", "0", "0"],
    ]


def test_a_comparison_shows_structure_then_the_largest_change_and_no_equal_leaf(pages, loft):
    ones = np.ones(4)
    names = "gone", "little", "much", "nan", "same", "wider"
    loft.save("t", dict.fromkeys(names, ones))
    changed = {"little": ones + 0.5, "much": ones + 2, "nan": ones * np.nan, "wider": np.ones(5)}
    loft.save("t", {**changed, "new": ones, "same": ones})
    path = html.unescape(re.search(r'href="/w/\d+/(diff.*?)"', pages("versions?name=t"))[1])
    shown = rows(pages(path))
    assert [row[:2] for row in shown] == [
        ["new", "Added"],
        ["gone", "Removed"],
        ["wider", "Reshaped"],
        ["nan", "Not finite now"],
        ["much", "2"],
        ["little", "0.5"],
    ]
    assert shown[3][5:] == ["\u2013"] * 2
    assert shown[4][3:] == ["float64[4]", "4", "2", "2"]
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
