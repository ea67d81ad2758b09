"""Any order of saves, logging, deletions, restorations, collections and damage, against a model."""

import contextlib
import uuid

import numpy as np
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

import tensorloft
from tensorloft._transport.lanes.choice import LANES
from tests.support.nudging import nudged
from tests.support.trees import blob_bytes, blob_files, find_stored, flip, noise, same

# Few, so that versions share them, and of unlike sizes, so that packs become mostly dead.
TENSORS = [noise(seed, 256 << 2 * seed) for seed in range(6)]
# The next steps of the two largest, which a delta sends as patches.
TENSORS += [nudged(each) for each in TENSORS[-2:]]


class Store(RuleBasedStateMachine):
    def __init__(self, server, clients):
        super().__init__()
        self.server, self.clients, self.loft = server, clients, clients[0]
        self.versions, self.trash = {}, {}
        self.damaged = set()
        self.last_delta = "a", [4, 5], 0

    def used(self):
        return {number for tree in self.versions.values() for number in tree}

    @rule(
        name=st.sampled_from("ab"),
        tree=st.lists(st.integers(0, len(TENSORS) - 1), max_size=4),
        client=st.integers(0, len(LANES) - 1),
        delta=st.booleans(),
    )
    def save(self, name, tree, client, delta):
        version = self.clients[client].save(name, [TENSORS[each] for each in tree], delta=delta)
        if delta:
            self.last_delta = name, tree, client
        lacked = set(tree) - (self.used() - self.damaged)
        assert version.sent_bytes <= sum(TENSORS[number].nbytes for number in lacked)
        assert version.ref not in self.versions | self.trash
        self.versions[version.ref] = tree
        self.damaged -= set(tree)

    @rule()
    def step(self):
        """Save the last delta again, with each tensor that has a near one exchanged for that."""
        name, tree, client = self.last_delta
        self.save(name, [{4: 6, 5: 7, 6: 4, 7: 5}.get(each, each) for each in tree], client, True)

    @precondition(lambda self: self.versions)
    @rule(data=st.data(), permanent=st.booleans())
    def delete(self, data, permanent):
        ref = data.draw(st.sampled_from(list(self.versions)))
        assert self.loft.delete(ref, permanent=permanent) == 1
        tree = self.versions.pop(ref)
        if permanent:
            with pytest.raises(tensorloft.NotFound):
                self.loft.undelete(ref)
        else:
            self.trash[ref] = tree

    @precondition(lambda self: self.trash)
    @rule(data=st.data())
    def undelete(self, data):
        ref = data.draw(st.sampled_from(list(self.trash)))
        assert self.loft.undelete(ref) == 1
        self.versions[ref] = self.trash.pop(ref)

    @rule()
    def collect(self):
        assert self.loft.gc(empty_trash=True).emptied_count == len(self.trash)
        self.trash.clear()
        [usage] = self.loft.usage()
        assert usage.live_bytes == sum(TENSORS[number].nbytes for number in self.used())
        assert usage.stored_bytes == blob_bytes(self.server.data)
        assert self.damaged or usage.stored_bytes <= 2 * (usage.live_bytes + 64 * len(TENSORS))

    @precondition(lambda self: self.used() - self.damaged)
    @rule(data=st.data())
    def damage(self, data):
        number = data.draw(st.sampled_from(sorted(self.used() - self.damaged)))
        try:
            place = find_stored(self.server.data, TENSORS[number])
        except ValueError:  # A dead copy of it is still there too.
            return
        flip(*place)
        self.damaged.add(number)
        kept = self.versions | self.trash
        affected = {ref for ref, tree in kept.items() if self.damaged & set(tree)}
        assert {each.ref for each in self.loft.fsck(deep=True, trash=True)} == affected
        assert {each.ref for each in self.loft.fsck()} == affected - set(self.trash)

    @invariant()
    def every_version_is_exact_or_says_that_it_is_damaged(self):
        listed = [
            each.ref for newest in self.loft.trees() for each in self.loft.versions(newest.name)
        ]
        assert sorted(listed) == sorted(self.versions)
        assert sorted(each.name for each in self.loft.trash()) == sorted(self.trash)
        for turn, (ref, tree) in enumerate(self.versions.items(), len(self.versions)):
            is_damaged = self.damaged & set(tree)
            with pytest.raises(tensorloft.CorruptData) if is_damaged else contextlib.nullcontext():
                loaded = self.clients[turn % len(self.clients)].load(ref)
                assert same(loaded, [TENSORS[number] for number in tree])

    def teardown(self):
        for version in self.loft.trees():
            self.loft.delete(version.name, all_versions=True)
        self.loft.gc(empty_trash=True)
        assert blob_files(self.server.data) == []


class Series(RuleBasedStateMachine):
    """Trials that grow from narrow to wide, so that their points are in every kind of row."""

    def __init__(self, loft):
        super().__init__()
        self.loft, self.experiment = loft, uuid.uuid4().hex
        self.random = np.random.default_rng(0)
        self.curves = {}
        """By trial, the value of each tag's number at each step, which is NaN where it has none."""

    def resumed(self, name, **options):
        trial = self.loft.trial(self.experiment, name, capture=False)
        trial.resume(**options)
        return trial

    @rule(
        name=st.sampled_from("ab"),
        width=st.sampled_from([3, 40, 300]),
        batch_steps=st.sampled_from([1, 9]),
        batch_count=st.sampled_from([1, 18]),
    )
    def train(self, name, width, batch_steps, batch_count):
        before = self.curves.get(name, np.empty((0, 300)))
        new = np.full((batch_steps * batch_count, 300), np.nan)
        new[:, :width] = self.random.random((len(new), width))
        with self.resumed(name) as trial:
            for step, row in enumerate(new[:, :width].tolist(), len(before)):
                trial.log({f"t{number}": value for number, value in enumerate(row)}, step)
                if step % batch_steps == 0:
                    trial.flush()
            trial.save(0, step)
        self.curves[name] = np.concatenate([before, new])

    @precondition(lambda self: self.curves)
    @rule(data=st.data(), name=st.sampled_from("ab"))
    def roll_back_or_fork(self, data, name):
        parent = data.draw(st.sampled_from(sorted(self.curves)))
        versions = self.loft.get_trial(self.experiment, parent).versions()
        version = data.draw(st.sampled_from([each for each in versions if not each.abandoned]))
        with self.resumed(name, version=version) as trial:
            trial.log({"t0": -1}, version.step + 1)
            trial.save(0, version.step + 1)
        row = np.append(-1, np.full(299, np.nan))
        self.curves[name] = np.vstack([self.curves[parent][: version.step + 1], row])

    @precondition(lambda self: self.curves)
    @rule(data=st.data(), for_good=st.booleans())
    def delete_and_restore(self, data, for_good):
        name = data.draw(st.sampled_from(sorted(self.curves)))
        self.loft.delete_trial(self.experiment, name, checkpoints=True)
        self.loft.gc(empty_trash=for_good)
        if for_good:
            del self.curves[name]
        else:
            self.loft.undelete(f"{self.experiment}/{name}")

    @invariant()
    def every_curve_and_summary_is_exact(self):
        for summary in self.loft.summary(self.experiment) if self.curves else ():
            table, expected = self.curves[summary.name], {}
            for number, column in enumerate(table.T):
                if len(steps := np.flatnonzero(~np.isnan(column))):
                    own = column[steps]
                    expected[f"t{number}"] = len(own), own[-1], own.min(), own.max()
                    if number % 37 == 0:
                        curve = self.loft.scalars(self.experiment, summary.name, f"t{number}")
                        assert same([curve.steps, curve.values], [steps, own])
            found = {t: (e.count, e.last, e.least, e.greatest) for t, e in summary.scalars.items()}
            assert found == expected

    def teardown(self):
        assert self.loft.fsck(deep=True, trash=True) == []


@pytest.mark.parametrize("examples", [2, pytest.param(60, marks=pytest.mark.soak)])
def test_series_behave_as_their_model(start_server, examples):
    server = start_server()
    with server.connect() as loft:
        chosen = settings(max_examples=examples, stateful_step_count=10, phases=[Phase.generate])
        run_state_machine_as_test(lambda: Series(loft), settings=chosen)
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("examples", [6, pytest.param(120, marks=pytest.mark.soak)])
def test_the_store_behaves_as_its_model(start_server, examples):
    server = start_server()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect(lane=lane)) for lane in LANES]
        run_state_machine_as_test(
            lambda: Store(server, clients),
            settings=settings(max_examples=examples, stateful_step_count=30),
        )
    assert "Traceback" not in server.log()
