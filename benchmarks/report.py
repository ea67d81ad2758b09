"""The suites' results as Markdown tables, in a page of the docs, and as JSON."""

import ast
import dataclasses
import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from benchmarks.harness import Bound, Failed, Ratio, Row, Skipped

RESULTS: Final = "## Results"
_COLUMNS: Final = "Work", "Tensorloft", "Peer", "Its time", "Result", "Target", "Aim"


@dataclass(frozen=True)
class Result:
    """What one run of a suite gave."""

    suite: str
    rows: Sequence[Row]
    rounds: int
    duration_s: float
    run_count: int = 1
    """With several, each row is the one that had the median result."""


def heading(suite: str) -> str:
    """Return the suite's name, the first paragraph of its docstring, and the head of its table."""
    source = Path(__file__).with_name(f"{suite}.py").read_text(encoding="utf-8")
    summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n\n")[0]
    return f"### {suite}\n\n{summary}\n\n{_cells(*_COLUMNS)}\n{'|---' * len(_COLUMNS)}|"


def line(row: Row) -> str:
    if isinstance(row, Skipped | Failed):
        outcome = "Not run" if row.met else "**Error**"
        return _cells(row.work, "", "", "", f"{outcome}: {row.reason[:300]}", "", "")
    value = f"{row.value:{',.0f' if row.value >= 100 else '.3g'}}"
    verdict = "" if row.met else " **missed**"
    aim = "" if row.aim is None else f"{row.aim:.3g}"
    if isinstance(row, Bound):
        result = f"{value} {row.unit}{verdict}"
        return _cells(row.work, "", "", "", result, f"at most {row.most:,.4g}", aim)
    target = "" if row.target is None else f"{row.target:.3g}"
    times = str(row.ours), row.peer.name, str(row.peer)
    return _cells(row.work, *times, f"{value} times{verdict}", target, aim)


def footer(result: Result) -> str:
    took = f"This suite took {result.duration_s:.0f} s, with `--rounds {result.rounds}`."
    again = f" Its first run missed a target, so each row is the median of {result.run_count} runs."
    return f"\n{took}{again if result.run_count > 1 else ''}\n"


def verdict(results: Sequence[Result]) -> str:
    """Return how long the run took, and every row that was missed, failed or did not run."""
    rows = [(result.suite, row) for result in results for row in result.rows]
    judged = [row for _, row in rows if isinstance(row, Bound | Ratio) and row.has_target]
    met, total_s = sum(row.met for row in judged), sum(each.duration_s for each in results)
    lines = [f"{met} of {len(judged)} targets were met, in {total_s:.0f} s."]
    lines += [f"{s}: {line(row)}" for s, row in rows if isinstance(row, Skipped) or not row.met]
    return "\n".join(lines)


def has_results(page: Path) -> bool:
    return page.is_file() and f"\n{RESULTS}\n" in page.read_text(encoding="utf-8")


def update_page(page: Path, result: Result, order: Sequence[str]) -> None:
    """Put the result's table under the page's `RESULTS` heading, beside those of other suites."""
    before, marker, rest = page.read_text(encoding="utf-8").partition(f"\n{RESULTS}\n")
    results, *after = re.split(r"(?m)^(?=## )", rest, maxsplit=1)
    introduction, *sections = re.split(r"(?m)^(?=### )", results)
    tables = {section.split()[1]: section for section in sections}
    lines = heading(result.suite), *map(line, result.rows), footer(result)
    tables[result.suite] = "\n".join(lines) + "\n"
    kept = [tables[suite] for suite in order if suite in tables]
    page.write_text("".join([before, marker, introduction, *kept, *after]), encoding="utf-8")


def as_json(results: Sequence[Result]) -> str:
    machine = {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": os.cpu_count(),
    }
    suites = [{**vars(each), "rows": list(map(_as_dict, each.rows))} for each in results]
    return json.dumps({"machine": machine, "suites": suites}) + "\n"


def _as_dict(row: Row) -> dict[str, object]:
    value = row.value if isinstance(row, Bound | Ratio) else None
    return {**dataclasses.asdict(row), "value": value, "met": row.met}


def _cells(*cells: str) -> str:
    return "| " + " | ".join(" ".join(each.split()).replace("|", r"\|") for each in cells) + " |"
