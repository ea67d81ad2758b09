"""An experiment's page in the console, sorted and with its chart, as the trials grow."""

from collections.abc import Iterator
from urllib.parse import urlencode

from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row
from benchmarks.search import PAGE, STEPS, TAGS, fill
from benchmarks.servers import Server


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        pages = []
        for count in 200, 2000:
            fill(server, loft, str(count), count, STEPS)
            pages.append(_page(server, loft.experiment(str(count)).id, count))
        few, many = bench.race(*pages, warm_gib=0, least_s=1)
    work = f"A sorted page of trials with {len(TAGS)} tags, with its chart"
    yield Ratio(f"{work}, of 2,000", many, few)
    yield Bound(f"{work}, of 2,000 against 200", many.median_s / few.median_s, 2, "times")


def _page(server: Server, experiment_id: int, trial_count: int) -> Contestant:
    query = urlencode({"sort": "min('val/loss')"})

    def fetch() -> str:
        return server.page(f"/w/1/experiments/{experiment_id}?{query}")

    def check(page: str) -> None:
        assert f"1 to {PAGE} of {trial_count:,}" in page
        assert page.count('<path d="M') == 5

    return Contestant(f"{trial_count:,} trials", fetch, check)
