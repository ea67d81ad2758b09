"""What a save costs once its trial has been launched many times."""

import itertools
import time
import uuid
from collections.abc import Iterator

from benchmarks.harness import Bench, Bound, Contestant, Row
from tensorloft import Loft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1 import trees_pb2

LAUNCHES = 500
RANKS = 8
SAVES = 20
RULE = {"keep_last": 2, "keep_best": 1, "metric": "loss"}


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        fill(loft, "once", 1)
        fill(loft, "often", LAUNCHES)
        racers = [_saving(loft, name) for name in ("once", "often")]
        once, often = (each.median_s for each in bench.race(*racers, warm_gib=0))
    work = f"{SAVES} saves with retention, after {LAUNCHES} launches of {RANKS} ranks against one"
    yield Bound(work, often / once, 1.5, "times")


def fill(loft: Loft, name: str, launch_count: int) -> None:
    """Each launch resumes, logs on every rank and saves. The first checkpoint stays the best."""
    runs, trees = loft._session.runs, loft._session.trees
    trial_id = runs.OpenTrial(pb.OpenTrialRequest(experiment="launches", name=name)).trial.id
    resumed = None
    for step in range(1, launch_count + 1):
        ranks = [{"trial_id": trial_id, "attempt_key": uuid.uuid4().hex} for _ in range(RANKS)]
        for ids in ranks:
            runs.ReportAttempt(pb.ReportAttemptRequest(**ids, state=1, resumed=resumed))
        for ids in ranks:
            points = [{"tag": "loss", "steps": [step], "values": [step]}]
            runs.Log(pb.LogRequest(**ids, writer_id="w", sequence=1, scalars=points))
        retention = {"keep_last": 2, "keep_best": 1, "metric": {"tag": "loss"}}
        new = {**ranks[0], "step": step, "retention": retention, "save_time": time.time()}
        request = trees_pb2.SaveTensorRequest(version=new, dtype="uint8", data=b"w")
        saved = trees.SaveTensor(request).version
        resumed = {"ref": f"{saved.name}@{saved.number}"}
        for ids in ranks:
            runs.ReportAttempt(pb.ReportAttemptRequest(**ids, state=2))


def _saving(loft: Loft, name: str) -> Contestant:
    """Every round is a new launch, so that its first save is timed too."""
    trial, steps = loft.trial("launches", name), itertools.count(LAUNCHES + 1)

    def work() -> None:
        for step in itertools.islice(steps, SAVES):
            trial.log({"loss": step}, step)
            trial.save(step, step, **RULE)

    def check(_: None) -> None:
        assert len(trial.versions()) == 3

    return Contestant(name, work, check, prepare=trial.resume)
