"""Wide and long trials, resumed and forked: the work is done in groups and in pieces."""

import itertools

import numpy as np
import pytest
import sqlalchemy as sa

from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.runs import forks, trash
from tensorloft_server.runs.series import curves, merging
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.tables import fork_copies
from tensorloft_server.runs.trials.attempts import Report, ResumePoint, State
from tensorloft_server.runs.wire import decode_batch
from tensorloft_server.storage.schema import now_us
from tests.server.runs.launches import Run
from tests.server.runs.local_store import ADMIN

TAGS = [f"t{number}" for number in range(300)]


def log_wide(launch, step, sign=1, spread=0.0):
    """Every seventh tag counts tokens. With `spread`, each tag has a time of its own."""
    now = next(launch.run.clock)
    scalars = [
        {
            "tag": tag,
            "steps": [step if at % 7 else 1000 * step],
            "values": [sign * (step + at)],
            "wall_times": [now + at * spread],
        }
        for at, tag in enumerate(TAGS)
    ]
    ids = {"trial_id": launch.run.id, "attempt_key": launch.key, "writer_id": launch.writer_id}
    order = {"sequence": next(launch.sequence), "begin_time": launch.begin_time}
    launch.run.runs.Log(pb.LogRequest(**ids, **order, scalars=scalars))


@pytest.mark.parametrize("spread", [0, 1e-4], ids=["one time a step", "a time a tag"])
def test_a_wide_run_is_resumed_ranked_and_forked_as_a_narrow_one_is(loft, spread):
    run = Run(loft)
    first = run.launch()
    for step in range(1, 21):
        log_wide(first, step, spread=spread)
        if step in (10, 18):
            saved = first.save(step)
    assert (run.best("t299").version.step, saved.step) == (10, 18)
    second = run.launch(run.versions()[0])
    for step in 11, 12:
        log_wide(second, step, -1, spread)
    fork = Run(loft, name="fork", clock=run.clock)
    log_wide(fork.launch(second.save(12)), 13, -1)

    for each, last in (run, 12), (fork, 13):
        summary = each.summary()
        for at, tag in enumerate(TAGS):
            scale = 1 if at % 7 else 1000
            assert summary[tag] == (last, scale * last, -last - at, -last - at, 10 + at)
        expected = {step: (step + 299) * (1 if step <= 10 else -1) for step in range(1, last + 1)}
        assert each.curve("t299") == expected
    times = (loft.scalars("sweep", name, "t299").wall_times[:12].tolist() for name in ("a", "fork"))
    assert next(times) == next(times)


class Forking:
    """A parent with long curves and text, and a fork that needs many pieces to copy it."""

    def __init__(self, store, monkeypatch):
        monkeypatch.setattr(forks, "_POINTS_AT_ONCE", 300)
        monkeypatch.setattr(forks, "_SERIES_AT_ONCE", 12)
        monkeypatch.setattr(curves, "_BLOCK_POINTS", 8)
        monkeypatch.setattr(merging, "_MOST_OPEN_TILES", 5)
        self.store, runs, ids = store, store.runs, {"trial_id": store.trial.id, "attempt_key": "p"}
        runs.report_attempt(ADMIN, Report(store.trial.id, "p", State.RUNNING))
        for sequence, start in enumerate(range(0, 40, 10), 1):
            steps = range(start, start + 10)
            scalars = [{"tag": e, "steps": steps, "values": np.array(steps) / 3} for e in TAGS[:20]]
            media = [{"tag": "said", "step": start, "text": e} for e in "ab"]
            request = pb.LogRequest(
                **ids, writer_id="w", sequence=sequence, scalars=scalars, media=media
            )
            runs.log(ADMIN, decode_batch(request))
        fork_id = runs.open_trial(ADMIN, "sweep", "fork").trial.id
        resumed = ResumePoint("sweep/a@1", 34, "p")
        self.report = Report(fork_id, "f", State.RUNNING, resumed=resumed)

    def begin(self, monkeypatch, piece_count):
        """Report the fork, as if the server died after so many pieces."""
        write, pieces = forks._write, itertools.count()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                forks, "_write", lambda *e: write(*e) if next(pieces) < piece_count else 1 / 0
            )
            self.store.runs.report_attempt(ADMIN, self.report)

    def steps(self, tag):
        query = PointQuery(raw=True)
        return self.store.runs.read_scalars(ADMIN, "sweep", "fork", tag, query)[0].steps.tolist()

    def is_done(self):
        return not self.store.run(sa.select(sa.func.count()).select_from(fork_copies))


def test_a_copy_that_is_cut_off_goes_on_at_the_next_report_of_any_rank(store, monkeypatch):
    forking = Forking(store, monkeypatch)
    forking.begin(monkeypatch, 1)
    forking.begin(monkeypatch, 1)
    assert not forking.is_done()
    store.runs.report_attempt(ADMIN, Report(**vars(forking.report) | {"key": "rank"}))

    assert forking.is_done() and store.runs.check(deep=True) == []
    assert [forking.steps(tag) for tag in TAGS[:20]] == [list(range(35))] * 20
    said, _ = store.runs.read_media(ADMIN, "sweep", "fork", "said", "text", PointQuery())
    assert [(e.step, e.text) for e in said] == list(itertools.product((0, 10, 20, 30), "ab"))


def test_a_copy_ends_if_its_parent_is_removed_for_good_meanwhile(store, monkeypatch):
    forking = Forking(store, monkeypatch)
    forking.begin(monkeypatch, 1)
    store.runs.delete_trial(ADMIN, store.trial.id)
    with store.catalog.write() as connection:
        trash.give_up(connection, now_us(), None)
    store.runs.report_attempt(ADMIN, forking.report)
    assert forking.is_done() and forking.steps("t0") == list(range(35))
