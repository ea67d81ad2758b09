"""Launches of a trial, played through the stubs on a clock that the test moves."""

import itertools
import uuid

from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1 import runs_pb2_grpc, trees_pb2, trees_pb2_grpc

RUNNING, FINISHED, FAILED, CRASHED = range(1, 5)
STARTS, MEASURES = pb.ATTEMPT_KIND_STARTS, pb.ATTEMPT_KIND_MEASURES


class Run:
    """One trial."""

    def __init__(self, loft, experiment="sweep", name="a", clock=None):
        self.loft = loft
        self.runs = loft._session.connection.stub(runs_pb2_grpc.RunServiceStub)
        self.trees = loft._session.connection.stub(trees_pb2_grpc.TreeServiceStub)
        self.clock = clock or itertools.count(1_700_000_000)
        self.id = self.runs.OpenTrial(
            pb.OpenTrialRequest(experiment=experiment, name=name)
        ).trial.id

    @property
    def trial(self):
        return self.runs.GetTrial(pb.GetTrialRequest(trial_id=self.id)).trial

    def launch(self, resumed=None, **report):
        return Launch(self, resumed, **report)

    def rename(self, name):
        self.runs.RenameTrial(pb.RenameTrialRequest(trial_id=self.id, name=name))

    def curve(self, tag="loss", **fields):
        trial = self.trial
        place = {"experiment": trial.experiment_name, "trial": trial.name, "tag": tag}
        points = self.runs.ReadScalars(pb.ReadScalarsRequest(**place, **fields)).points
        return dict(zip(points.steps, points.values, strict=True))

    def summary(self):
        request = pb.SummarizeTrialsRequest(experiment=self.trial.experiment_name)
        [own] = [e for e in self.runs.SummarizeTrials(request).summaries if e.trial.id == self.id]
        return {e.tag: (e.count, e.last_step, e.last, e.least, e.greatest) for e in own.scalars}

    def attempts(self):
        return list(self.runs.ListAttempts(pb.ListAttemptsRequest(trial_id=self.id)).attempts)

    def versions(self):
        request = trees_pb2.ListVersionsRequest(trial_id=self.id)
        return list(self.trees.ListVersions(request).versions)

    def steps(self):
        return [each.step for each in self.versions()]

    def latest(self, launch=None):
        request = trees_pb2.GetLatestVersionRequest(
            trial_id=self.id, attempt_key=launch and launch.key
        )
        return self.trees.GetLatestVersion(request).version

    def best(self, tag="loss"):
        request = trees_pb2.GetBestVersionRequest(trial_id=self.id, metric={"tag": tag})
        return self.trees.GetBestVersion(request)

    def alias(self, ref, alias, **fields):
        return self.trees.SetAlias(
            trees_pb2.SetAliasRequest(ref=ref, alias=alias, **fields)
        ).version


def ref_of(version):
    return f"{version.name}@{version.number}"


class Launch:
    """An attempt, or with `reports=False` a bare stub, which has none."""

    def __init__(self, run, resumed, reports=True, begin_time=None, **report):
        self.run = run
        self.key = uuid.uuid4().hex if reports else ""
        self.writer_id = uuid.uuid4().hex
        self.sequence = itertools.count(1)
        self.begin_time = begin_time or next(run.clock)
        self.warnings = []
        if reports:
            if resumed and not isinstance(resumed, dict):
                resumed = {"ref": ref_of(resumed), "chosen": True}
            self.report(RUNNING, resumed=resumed, **report)

    def report(self, state, **fields):
        ids = {"trial_id": self.run.id, "attempt_key": self.key}
        self.run.runs.ReportAttempt(
            pb.ReportAttemptRequest(**ids, state=state, begin_time=self.begin_time, **fields)
        )

    def end(self, state=FINISHED):
        self.report(state, end_time=next(self.run.clock))

    def log(self, points, tag="loss", at=None, **fields):
        times = [at or next(self.run.clock) for _ in points]
        request = pb.LogRequest(
            trial_id=self.run.id,
            attempt_key=self.key,
            writer_id=self.writer_id,
            sequence=next(self.sequence),
            begin_time=self.begin_time,
            scalars=[{"tag": tag, "steps": points, "values": points.values(), "wall_times": times}],
            **fields,
        )
        self.warnings += self.run.runs.Log(request).warnings

    def save(self, step, at=None, **fields):
        version = {"trial_id": self.run.id, "attempt_key": self.key, "step": step, **fields}
        version["save_time"] = at or next(self.run.clock)
        request = trees_pb2.SaveTensorRequest(version=version, dtype="uint8", data=b"w")
        response = self.run.trees.SaveTensor(request)
        self.warnings += response.warnings
        return response.version

    def train(self, losses, **fields):
        """Log each loss and save at its step, and return the versions."""
        return [self.log({step: losses[step]}) or self.save(step, **fields) for step in losses]


def keeping(last, best=0, tag="loss"):
    return {"keep_last": last, "keep_best": best, "metric": {"tag": tag}}
