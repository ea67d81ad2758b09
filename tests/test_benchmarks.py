"""The benchmarks' runner and report. What they measure is never a test."""

from benchmarks import report
from benchmarks.harness import Bench, Bound, Contestant, Failed, Ratio, Skipped, Timing, median_rows
from benchmarks.isolation import rows_of
from tests.support import needs


def test_a_missing_program_is_named_and_is_no_failure(tmp_path, monkeypatch):
    needs.module("huggingface_hub")
    monkeypatch.setenv("PATH", str(tmp_path))
    [row] = rows_of("buckets", 1, tmp_path)
    assert isinstance(row, Skipped) and row.met
    assert "Not run: `minio` is not installed" in report.line(row)


def test_a_suites_error_becomes_a_row_that_fails(tmp_path):
    [row] = rows_of("no_such_suite", 1, tmp_path)
    assert isinstance(row, Failed) and not row.met
    assert "no_such_suite" in report.line(row)


def test_a_race_counts_no_warm_up_and_runs_a_slow_peer_only_as_often_as_it_says(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("os.sync", lambda: None)
    calls = []
    ours, peer = Bench(tmp_path, 3).race(
        Contestant("ours", lambda: calls.append("ours"), lambda _: None),
        Contestant("peer", lambda: calls.append("peer"), lambda _: None, most_rounds=2),
        warm_gib=0,
    )
    assert calls == ["ours", "ours", "peer", "peer", "ours", "ours"]
    assert (len(ours.seconds), len(peer.seconds)) == (3, 2)


def test_of_three_runs_each_rows_median_decides_and_no_error_is_hidden():
    runs = [[Bound("a", a, 3, "s"), Bound("b", b, 3, "s")] for a, b in ((9, 1), (1, 4), (2, 5))]
    assert [(row.value, row.met) for row in median_rows(runs)] == [(2, True), (4, False)]
    broken = [runs[1][0], Failed("b", "an error")]
    assert median_rows([runs[0], broken, runs[2]]) == broken


def test_updating_a_page_replaces_only_the_tables_of_the_suites_that_ran(tmp_path):
    page, order = tmp_path / "page.md", ["trees", "search"]
    page.write_text(
        "# Title\n\n## Results\n\nAn introduction.\n\n## Method\n\n### Timing\n\nText.\n"
    )
    slow = Ratio("Load", Timing("ours", [2]), Timing("A peer", [1]), target=1)
    for suite, row in (
        ("search", Bound("Find", 1, 3, "s")),
        ("trees", slow),
        ("search", Skipped("Find", "a|b")),
    ):
        report.update_page(page, report.Result(suite, [row], 3, 7), order)
    text = page.read_text()
    assert [line for line in text.splitlines() if line.startswith("#")] == [
        "# Title",
        "## Results",
        "### trees",
        "### search",
        "## Method",
        "### Timing",
    ]
    assert "An introduction." in text and "at most 3" not in text
    assert "| 0.5 times **missed** | 1 |" in text and r"Not run: a\|b" in text
