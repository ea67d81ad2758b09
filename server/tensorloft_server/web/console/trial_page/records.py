"""What one attempt recorded: why it died, its last lines of output, and its system metrics."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.sampling import keeping_extremes
from tensorloft_server.runs.trials.attempts import Attempt, Cause
from tensorloft_server.web.console import charts
from tensorloft_server.web.console.page_requests import PageRequest

_LAST_LINES: Final = 100
_MOST_POINTS: Final = 200
_TIME_UNITS: Final = (
    charts.Unit(3_600_000, " h"),
    charts.Unit(60_000, " min"),
    charts.Unit(1000, " s"),
)


class _Panel(NamedTuple):
    """A chart of system metrics. `names` is a pattern, and has a line for each name that fits."""

    title: str
    unit: str
    names: str


_PANELS: Final = (
    _Panel("GPU use", "%", r"gpu/\d+/percent"),
    _Panel("GPU memory", "GB", r"gpu/\d+/memory_bytes"),
    _Panel("GPU power", "W", r"gpu/\d+/power_watts"),
    _Panel("CPU of the job", "cores", "cpu/process_cores"),
    _Panel("Memory of the job", "GB", "memory/process_bytes"),
    _Panel("The machine", "%", "(cpu|memory|disk)/(container_)?percent"),
)
_LINE_NAMES: Final = {
    "cpu/percent": "CPU",
    "memory/percent": "Memory",
    "memory/container_percent": "Container's memory",
    "disk/percent": "Disk",
}


class SystemChart(NamedTuple):
    """A panel as it is drawn."""

    title: str
    unit: str
    chart: charts.Chart
    peak: float


@dataclass(frozen=True)
class Record:
    """What `trial/cause.html`, `trial/output.html` and `trial/system.html` show."""

    attempt: Attempt
    rank_count: int
    """How many processes its launch has, or 1 if the reader chose this attempt."""
    last_step: int | None
    cause: Cause | None
    lines: Sequence[str]
    system: Sequence[SystemChart]


def read(
    page: PageRequest, trial_id: int, chosen: Attempt | None, causes: Mapping[int, Cause]
) -> Record | None:
    """Read the chosen attempt's record, or else that of the rank that tells most of the launch."""
    records, caller = page.domains.records, page.caller
    if chosen:
        attempt, rank_count, last_step, cause = chosen, 1, chosen.last_step, causes.get(chosen.id)
    elif launch := records.launch(caller, trial_id):
        attempt, rank_count = launch.attempt, len(launch.ranks)
        last_step, cause = launch.last_step, launch.cause
    else:
        return None
    output = records.output(caller, trial_id, attempt.id, last_lines=_LAST_LINES)
    text = (output.text + output.unfinished).removesuffix("\n")
    system = list(_system_charts(records.system_metrics(caller, trial_id, attempt.id)))
    return Record(attempt, rank_count, last_step, cause, text.split("\n") if text else [], system)


def _system_charts(
    metrics: Mapping[str, tuple[Sequence[float], Sequence[float]]],
) -> Iterator[SystemChart]:
    ends = [times[at] for times, _ in metrics.values() if times for at in (0, -1)]
    began, span_ms = min(ends, default=0.0), (max(ends, default=0) - min(ends, default=0)) * 1000
    unit = next((each for each in _TIME_UNITS if span_ms >= 3 * each.steps), _TIME_UNITS[-1])
    for panel in _PANELS:
        curves = []
        # Shorter names first, so that GPU 10 follows GPU 9.
        for name in sorted(metrics, key=lambda each: (len(each), each)):
            times, values = metrics[name]
            if re.fullmatch(panel.names, name) and times:
                scaled = np.divide(values, 1e9 if panel.unit == "GB" else 1)
                points = Columns.of(np.subtract(times, began) * 1000, times, scaled)
                points = points[keeping_extremes(points.values, _MOST_POINTS)]
                curves.append(charts.Curve(_line_name(name, panel), points))
        if curves:
            reach = (0, 100) if panel.unit == "%" else (0,)
            chart = charts.lay_out(curves, scale="full", unit=unit, reach=reach)
            peak = max(float(each.points.values.max()) for each in curves)
            yield SystemChart(panel.title, panel.unit, chart, peak)


def _line_name(name: str, panel: _Panel) -> str:
    if name.startswith("gpu/"):
        return f"GPU {name.split('/')[1]}"
    return _LINE_NAMES.get(name, panel.title)
