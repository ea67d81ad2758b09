"""Any mix of launches agrees with a simple model, and deletes only what a line's own rule expires.

In the model a checkpoint holds a copy of the curves and its ancestors, and a resume puts those
back. Launches that the server can only guess about leave what is shown open, but not what is kept.
"""

import copy
import uuid
from dataclasses import dataclass, field

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.server.runs.launches import CRASHED, FINISHED, MEASURES, STARTS, Run, keeping

SCORES = st.integers(0, 4).map(float)
PLACES = st.integers(0, 9)
ENDS = st.sampled_from([FINISHED, CRASHED, None])


@dataclass(eq=False)
class Checkpoint:
    number: int
    step: int
    score: float | None
    curves: dict
    line: list
    """Its ancestors, and then itself."""


@dataclass(eq=False)
class Job:
    launch: object
    parent: Checkpoint | None
    step: int = 0
    curves: dict = field(default_factory=dict)
    line: list = field(default_factory=list)
    has_trained: bool = False
    is_alive: bool = True


class Training(RuleBasedStateMachine):
    def __init__(self, loft):
        super().__init__()
        self.loft, self.run = loft, Run(loft, uuid.uuid4().hex)
        self.jobs = [Job(self.run.launch(kind=STARTS), None)]
        self.stored, self.aliased, self.is_exact = [], None, True

    @rule(
        which=st.sampled_from([0, 0, 0, 1, 2]),
        val=st.none() | SCORES,
        saves=st.sampled_from([True, True, False]),
        given=st.none() | SCORES,
        kept=st.none() | st.tuples(st.integers(1, 3), st.integers(0, 2)),
    )
    def train(self, which, val, saves, given, kept):
        alive = [each for each in reversed(self.jobs) if each.is_alive]
        job = alive[which % len(alive)]
        newer = self.jobs[self.jobs.index(job) + 1 :]
        if any(each.parent is job.parent for each in newer):
            self.is_exact = False  # Until both have saved, these might be ranks.
        job.step, job.has_trained = job.step + 1, True
        for tag, value in ("loss", next(self.run.clock) % 7), ("val", val):
            if value is not None:
                job.launch.log({job.step: value}, tag)
                job.curves.setdefault(tag, {})[job.step] = value
        if not saves:
            return
        metrics = {} if given is None else {"val": given}
        version = job.launch.save(
            job.step, metrics=metrics, retention=kept and keeping(*kept, "val")
        )
        score, curves = metrics.get("val", val), copy.deepcopy(job.curves)
        saved = Checkpoint(version.number, job.step, score, curves, [])
        saved.line = job.line = [*job.line, saved]
        self.stored.append(saved)
        self._check_retention(job, newer, kept)

    @precondition(lambda self: self.stored)
    @rule(place=PLACES, end=ENDS)
    def resume(self, place, end):
        self._end_newest(end)
        parent = self._pick(place)
        launch = self.run.launch(resumed={"ref": self._ref(parent), "chosen": True})
        self.jobs.append(
            Job(launch, parent, parent.step, copy.deepcopy(parent.curves), parent.line)
        )

    @rule(end=ENDS, declares=st.sampled_from([True, True, True, False]))
    def restart(self, end, declares):
        self._end_newest(end)
        self.is_exact &= declares
        self.jobs.append(Job(self.run.launch(kind=STARTS if declares else 0), None))

    @precondition(lambda self: self.stored)
    @rule(place=PLACES, how=st.sampled_from(["score", "measures", "silent"]))
    def evaluate(self, place, how):
        chosen, state = self._pick(place), self.run.trial.state
        if how == "score":
            assert self.loft.score(self._ref(chosen), {"test": 1}).metrics["test"] == 1
        else:
            declared = {"kind": MEASURES, "resumed": {"ref": self._ref(chosen)}}
            launch = self.run.launch(**declared if how == "measures" else {})
            launch.log({chosen.step: -1}, "loss" if how == "measures" else "test")
            launch.end()
        assert self.run.trial.state == state

    @precondition(lambda self: self.stored)
    @rule(place=PLACES)
    def alias(self, place):
        self.aliased = self._pick(place)
        self.run.alias(self._ref(self.aliased), "good")

    @precondition(lambda self: self.stored)
    @rule(place=PLACES)
    def delete_by_hand(self, place):
        if (chosen := self._pick(place)) is not self.aliased:
            self.loft.delete(self._ref(chosen), permanent=True)
            self.stored.remove(chosen)

    @rule(name=st.sampled_from("ab"))
    def rename(self, name):
        before = [each.create_time for each in self._versions().values()]
        self.run.rename(name)
        after = self._versions()
        assert [each.create_time for each in after.values()] == before
        for each, number in zip(self.stored, after, strict=True):
            each.number = number

    @invariant()
    def agrees(self):
        versions = self._versions()
        assert list(versions) == [each.number for each in self.stored]
        trained = [each for each in self.jobs if each.has_trained]
        if not (trained and self.is_exact):
            return
        head = trained[-1]
        assert {tag: self.run.curve(tag) for tag in head.curves} == head.curves
        summary = {tag: row for tag, row in self.run.summary().items() if tag != "test"}
        assert summary == {
            tag: (len(curve), *max(curve.items()), min(curve.values()), max(curve.values()))
            for tag, curve in head.curves.items()
        }
        assert [e.abandoned for e in versions.values()] == [e not in head.line for e in self.stored]
        if line := [each for each in head.line if each in self.stored]:
            assert self.run.latest().number == line[-1].number

    def _check_retention(self, job, newer, kept):
        versions = self._versions()
        gone = [each for each in self.stored if each.number not in versions]
        line = [each for each in job.line if each in self.stored]
        self.stored = [each for each in self.stored if each not in gone]
        trashed = {each.name for each in self.loft.trash()}
        keep_last, keep_best = kept or (len(line), 0)
        ranked = sorted((e for e in line if e.score is not None), key=lambda each: each.score)
        theirs = [each for other in newer if other.has_trained for each in other.line]
        for each in gone:
            assert kept and each is not self.aliased and each not in theirs
            if self._ref(each) in trashed:
                assert each not in line
            else:
                assert each in line[:-keep_last]
                assert each not in ranked[:keep_best] or not self.is_exact
        needed = [each.parent for each in self.jobs if each.is_alive and each is not job]
        if kept and not (keep_best or newer):
            left = [each for each in line[:-keep_last] if each not in gone]
            assert all(each is self.aliased or each in needed for each in left)

    def _end_newest(self, state):
        if state:
            self.jobs[-1].launch.end(state)
            self.jobs[-1].is_alive = False

    def _pick(self, place):
        return self.stored[place % len(self.stored)]

    def _ref(self, checkpoint):
        return f"{self.run.trial.tree_name}@{checkpoint.number}"

    def _versions(self):
        return {each.number: each for each in sorted(self.run.versions(), key=lambda e: e.number)}


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=pytest.mark.soak)])
def test_a_trial_agrees_with_a_simple_model(either_server, examples):
    workspace = f"w-{uuid.uuid4().hex}"
    with either_server.connect() as admin:
        admin.access.add_workspace(workspace)
    with either_server.connect(workspace=workspace) as loft:
        chosen = settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate])
        run_state_machine_as_test(lambda: Training(loft), settings=chosen)
