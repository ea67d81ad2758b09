"""What a save costs once its trial has been launched many times."""

import itertools
import time
import uuid
from collections.abc import Iterator

import sqlalchemy as sa

from benchmarks.copying import copying
from benchmarks.harness import Bench, Bound, Contestant, Row
from benchmarks.servers import Server
from tensorloft import Loft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1 import trees_pb2
from tensorloft_server.runs.tables import attempts, writers

LAUNCHES = 500
RANKS = 8
SAVES = 20
RULE = {"keep_last": 2, "keep_best": 1, "metric": "loss"}


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        fill(server, loft, "once", 1)
        fill(server, loft, "often", LAUNCHES)
        racers = [_saving(loft, name) for name in ("once", "often")]
        once, often = (each.median_s for each in bench.race(*racers, warm_gib=0, least_s=4))
    work = f"{SAVES} saves with retention, after {LAUNCHES} launches of {RANKS} ranks against one"
    yield Bound(work, often / once, 1.5, "times")


def fill(server: Server, loft: Loft, name: str, launch_count: int) -> None:
    """Each launch resumes, logs and saves. The first checkpoint stays the best.

    Only rank 0 makes the calls. The other ranks are copies of its attempts and its writers.
    """
    runs, trees = loft._session.runs, loft._session.trees
    trial_id = runs.OpenTrial(pb.OpenTrialRequest(experiment="launches", name=name)).trial.id
    resumed = None
    for step in range(1, launch_count + 1):
        ids = {"trial_id": trial_id, "attempt_key": uuid.uuid4().hex}
        runs.ReportAttempt(pb.ReportAttemptRequest(**ids, state=1, resumed=resumed))
        points = [{"tag": "loss", "steps": [step], "values": [step]}]
        runs.Log(pb.LogRequest(**ids, writer_id="w", sequence=1, scalars=points))
        retention = {"keep_last": 2, "keep_best": 1, "metric": {"tag": "loss"}}
        new = {**ids, "step": step, "retention": retention, "save_time": time.time()}
        request = trees_pb2.SaveTensorRequest(version=new, dtype="uint8", data=b"w")
        saved = trees.SaveTensor(request).version
        resumed = {"ref": f"{saved.name}@{saved.number}"}
        runs.ReportAttempt(pb.ReportAttemptRequest(**ids, state=2))
    with copying(server, RANKS - 1) as copier:
        rank = copier.number.cast(attempts.c.key.type)
        copier.copy(
            attempts,
            attempts.c.trial_id == trial_id,
            key=attempts.c.key + rank,
            begin_time=attempts.c.begin_time + copier.number * 1e-5,
            saver_id=sa.null(),
            last_save_time=sa.null(),
        )
        copier.copy(
            writers,
            writers.c.trial_id == trial_id,
            name=writers.c.name + rank,
            attempt_id=copier.copy_of(writers.c.attempt_id, attempts),
        )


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
