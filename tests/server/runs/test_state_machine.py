"""Launches, logging, saves, rollbacks, renames and retention agree with a simple model.

In the model a checkpoint holds a copy of the curves and the line, and a resume puts those back.
"""

import copy
import uuid
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.server.runs.launches import CRASHED, FINISHED, Run, keeping

SCORES = st.integers(0, 9).map(float)


@dataclass(eq=False)
class Checkpoint:
    version: object
    score: float | None
    curves: dict
    line: list
    aliased: bool = False
    warned: bool = False


class Training(RuleBasedStateMachine):
    def __init__(self, loft):
        super().__init__()
        self.run = Run(loft, uuid.uuid4().hex)
        self.launch, self.step, self.resumed = self.run.launch(), 0, None
        self.curves, self.line, self.stored = {}, [], []

    @rule(
        val=st.none() | SCORES,
        saves=st.booleans(),
        given=st.none() | SCORES,
        kept=st.none() | st.tuples(st.integers(1, 3), st.integers(0, 2)),
    )
    def train(self, val, saves, given, kept):
        if self.resumed:
            self.curves, self.line = copy.deepcopy(self.resumed.curves), list(self.resumed.line)
        self.step, self.resumed = self.step + 1, None
        for tag, value in ("loss", next(self.run.clock) % 7), ("val", val):
            if value is not None:
                self.launch.log({self.step: value}, tag)
                self.curves.setdefault(tag, {})[self.step] = value
        if saves:
            metrics = {} if given is None else {"val": given}
            retention = kept and keeping(*kept, "val")
            version = self.launch.save(self.step, metrics=metrics, retention=retention)
            saved = Checkpoint(version, metrics.get("val", val), copy.deepcopy(self.curves), [])
            saved.line = self.line = [*self.line, saved]
            self.stored.append(saved)
            if kept:
                self._retain(*kept)

    @precondition(lambda self: self.stored)
    @rule(place=st.integers(0, 9), state=st.sampled_from([FINISHED, CRASHED]))
    def resume(self, place, state):
        self.launch.end(state)
        self.resumed = self.stored[place % len(self.stored)]
        self.launch, self.step = self.run.launch(self.resumed.version), self.resumed.version.step

    @precondition(lambda self: self.stored)
    @rule(place=st.integers(0, 9))
    def alias(self, place):
        chosen = self.stored[place % len(self.stored)]
        self.run.alias(f"{chosen.version.name}@{chosen.version.number}", "good")
        for each in self.stored:
            each.aliased = each is chosen

    @rule(name=st.sampled_from("ab"))
    def rename(self, name):
        self.run.rename(name)

    @invariant()
    def agrees(self):
        shown = {tag: self.run.curve(tag) for tag in self.curves}
        assert shown == self.curves
        assert self.run.summary() == {
            tag: (len(curve), *max(curve.items()), min(curve.values()), max(curve.values()))
            for tag, curve in shown.items()
        }
        assert [(each.create_time, each.abandoned) for each in self.run.versions()] == [
            (each.version.create_time, each not in self.line) for each in self.stored
        ]
        if self.line:
            assert self.run.latest().create_time == self.line[-1].version.create_time
        if ranked := self._ranked():
            assert self.run.best("val").version.create_time == ranked[0].version.create_time

    def _ranked(self):
        scored = [each for each in reversed(self.stored) if each.score is not None]
        return sorted(scored, key=lambda each: each.score)

    def _retain(self, keep_last, keep_best):
        if keep_best and not self._ranked():
            return
        newest = sorted(self.stored, key=lambda each: each in self.line)[-keep_last:]
        kept = [*newest, *self._ranked()[:keep_best]]
        for each in [each for each in self.stored if each not in kept and not each.aliased]:
            if keep_best and each.score is None and not each.warned:
                each.warned = True
                assert f"(step {each.version.step})" in self.launch.warnings[-1]
            else:
                self.stored.remove(each)


@pytest.mark.parametrize("examples", [6, pytest.param(200, marks=pytest.mark.soak)])
def test_a_trial_agrees_with_a_simple_model(either_server, examples):
    workspace = f"w-{uuid.uuid4().hex}"
    with either_server.connect() as admin:
        admin.access.add_workspace(workspace)
    with either_server.connect(workspace=workspace) as loft:
        chosen = settings(max_examples=examples, stateful_step_count=25)
        run_state_machine_as_test(lambda: Training(loft), settings=chosen)
