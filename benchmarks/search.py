"""A filtered and sorted page of trials, as the trials and their curves grow."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.copying import copying
from benchmarks.harness import Bench, Bound, Contestant, Row
from benchmarks.servers import Server
from tensorloft import Loft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tensorloft_server.runs.tables import series, tiles, trial_hparams, trials, writers

TAGS = ["val/loss", *(f"metric{number}" for number in range(19))]
STEPS = 20
PAGE = 100
LOGGED_TRIALS = 100
SAME_WITHIN = 1.2
"""How far apart two medians of the same work may be."""


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        fill(server, loft, "few", 1000, STEPS)
        fill(server, loft, "many", 10_000, STEPS)
        fill(server, loft, "long", 1000, 10 * STEPS)
        yield from measure(bench, loft)


def measure(bench: Bench, loft: Loft) -> Iterator[Row]:
    pages = (_page(loft, experiment) for experiment in ("few", "many", "long"))
    few, many, long = (each.median_s for each in bench.race(*pages, warm_gib=0, least_s=2))
    work = f"A filtered and sorted page of {PAGE} trials with {len(TAGS)} tags"
    yield Bound(f"{work}, of 10,000 against 1,000", many / few, 3, "times")
    yield Bound(f"{work}, with curves ten times as long", long / few, SAME_WITHIN, "times")


def fill(server: Server, loft: Loft, experiment: str, trial_count: int, step_count: int) -> None:
    """Log `LOGGED_TRIALS` trials, and copy their rows. The copies' summaries are greater."""
    runs = loft._session.connection.stub(RunServiceStub)

    def add(number: int) -> int:
        random = np.random.default_rng(number)
        trial = runs.OpenTrial(pb.OpenTrialRequest(experiment=experiment, name=str(number))).trial
        request = pb.LogRequest(trial_id=trial.id, writer_id="benchmark", sequence=1)
        request.hparams["lr"].number = 10 ** random.uniform(-4, 0)
        for tag in TAGS:
            values = random.random(step_count).tolist()
            request.scalars.add(tag=tag, steps=range(step_count), values=values)
        runs.Log(request)
        return trial.id

    with ThreadPoolExecutor(2) as threads:
        first_id = min(threads.map(add, range(LOGGED_TRIALS)))
    runs.SummarizeTrials(pb.SummarizeTrialsRequest(experiment=experiment))  # None stays stale.
    with copying(server, trial_count // LOGGED_TRIALS - 1) as copier:
        names = {
            e.name: e + "-" + copier.number.cast(e.type) for e in trials.c["name", "tree_name"]
        }
        values = {e.name: e + copier.number for e in series.c["last", "least", "greatest"]}
        copier.copy(trials, trials.c.id >= first_id, **names)
        copier.copy(series, series.c.trial_id >= first_id, **values)
        for table in trial_hparams, writers, tiles:
            copier.copy(table, table.c.trial_id >= first_id)


def _page(loft: Loft, experiment: str) -> Contestant:
    runs = loft._session.connection.stub(RunServiceStub)
    request = pb.SummarizeTrialsRequest(
        experiment=experiment, where="lr < 0.01", order_by="min('val/loss')", page_size=PAGE
    )

    def check(page: pb.SummarizeTrialsResponse) -> None:
        least = [each.scalars[0].least for each in page.summaries]
        assert len(least) == PAGE
        assert least == sorted(least)
        assert all(each.hparams["lr"].number < 0.01 for each in page.summaries)

    return Contestant(experiment, lambda: runs.SummarizeTrials(request), check)
