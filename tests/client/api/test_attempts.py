"""Launches, rollbacks, forks and aliases, as a training script meets them."""

import argparse
import dataclasses
import json
import math
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest

import tensorloft
from tensorloft._api import checkpoints
from tensorloft._api.saving import Save
from tensorloft._transport.upload import Outgoing, Upload
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1.trees_pb2 import CommitHeader
from tests.support import needs
from tests.support.server import wait_for


def curve(loft, trial="a", tag="loss", **options):
    found = loft.scalars("sweep", trial, tag, **options)
    return dict(zip(found.steps.tolist(), found.values.tolist(), strict=True))


def diverge(loft):
    with loft.trial("sweep", "a") as trial:
        for step, loss in (10, 3.0), (20, 2.0), (30, math.nan):
            trial.log({"loss": loss}, step)
            trial.save_async(np.full(2, loss), step)


def test_an_attempt_tells_who_ran_what_and_how_it_ended(loft, cli, tmp_path, monkeypatch):
    git = needs.program("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"
    (tmp_path / "train.py").write_text("1")
    for command in "init", "add .", "commit -m first":
        subprocess.run([*git, *command.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "train.py").write_text("2")
    monkeypatch.chdir(tmp_path)
    with loft.trial("sweep", "a") as trial:
        assert trial.state == "running"
        version = trial.save(1, 1)
    with pytest.raises(ZeroDivisionError), loft.trial("sweep", "a", capture=False) as trial:
        trial.log_hparams({"lr": 1})
        trial.resume()
        trial.log({"loss": 1}, 2)
        raise ZeroDivisionError

    first, second = trial.attempts()
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (first.state, first.user, first.host) == ("finished", "admin", socket.gethostname())
    assert (first.git_commit, first.git_dirty, first.resumed_from) == (commit, True, None)
    assert sys.orig_argv[-1] in first.command
    assert (second.state, second.command, second.git_commit) == ("failed", None, None)
    assert (second.resumed_from, trial.state) == (version.ref, "failed")
    assert (version.created_by, version.attempt_id) == ("admin", first.id)
    assert commit[:10] + " (dirty)" in cli("trial", "attempts", "sweep", "a").stdout


def test_a_heartbeat_keeps_an_attempt_running_and_its_end_is_a_crash(server, workspace, loft):
    script = (
        "import sys, time, tensorloft; from tensorloft._transport.outbox import reports;"
        "reports.HEARTBEAT_S = 0.5; trial = tensorloft.connect(*sys.argv[1:]).trial('sweep', 'a');"
        "trial.flush(); time.sleep(2.5); print(flush=True); time.sleep(100)"
    )
    command = sys.executable, "-c", script, server.address, server.token, workspace
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        trial = loft.get_trial("sweep", "a")
        state = trial.state
        process.kill()
    assert state == "running"
    wait_for(lambda: trial.state == "crashed")


def test_resume_says_whether_the_name_may_be_taken(loft):
    with pytest.raises(tensorloft.NotFound):
        loft.trial("sweep", "a", resume="must")
    loft.trial("sweep", "a", resume="never").close()
    with pytest.raises(tensorloft.AlreadyExists):
        loft.trial("sweep", "a", resume="never")
    loft.trial("sweep", "a", resume="must").close()
    with pytest.raises(tensorloft.InvalidInput, match='"allow", "new", "never" or "must"'):
        loft.trial("sweep", "a", resume=True)


def test_a_launch_that_hides_points_without_resuming_says_so(loft, caplog):
    diverge(loft)
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 9}, 10)
        trial.log({"loss": 8}, 11)
    assert "resum" in caplog.text


@pytest.mark.parametrize("in_one_launch", [False, True])
def test_a_rollback_replaces_the_curve_and_keeps_the_good_checkpoints(loft, in_one_launch):
    diverge(loft)
    with loft.trial("sweep", "a") as trial:
        if in_one_launch:
            trial.resume()
            trial.log({"loss": math.nan}, 35)
        state, step = trial.resume(version=trial.last_finite())
        assert (state.tolist(), step, trial.latest().step) == ([2, 2], 20, 20)
        trial.log({"loss": 1.0}, 30)
        trial.log({"loss": 2.5}, 40)
        trial.save_async(state, 40, keep_last=1, keep_best=1, metric="loss")
        assert [each.step for each in trial.versions()] == [20, 40]
        assert trial.best("loss").step == 20
    assert curve(loft) == {10: 3, 20: 2, 30: 1, 40: 2.5}
    assert math.isnan(curve(loft, attempt=trial.attempts()[0])[30])


def test_a_fork_begins_with_its_parents_curve_and_outlives_it(loft):
    diverge(loft)
    with loft.trial("sweep", "b") as fork:
        fork.resume(version="sweep/a@1")
        fork.log({"loss": 0.5}, 11)
        fork.save(1, 11, metrics={"val": {"loss": np.float32(0.25)}})
    loft.delete_trial("sweep", "a")
    assert curve(loft, "b") == {10: 3, 11: 0.5}
    assert loft.experiment("sweep").trials[0].forked_from == "sweep/a@1"
    assert fork.best("val/loss").metrics == {"val/loss": 0.25}


def test_a_handle_follows_its_trial_through_a_rename(loft):
    with loft.trial("sweep", "a") as trial:
        old = trial.save("first", 1)
        loft.rename_trial("sweep", "a", "b")
        with loft.trial("sweep", "a") as other:
            assert other.resume() == (None, None)
            other.save("other", 1)
        trial.save("second", 2)
    loaded = [loft.load(ref) for ref in (trial.tree_name, old, other.tree_name)]
    assert loaded == ["second", "first", "other"]


def test_any_name_that_can_be_logged_to_can_be_saved_to(loft):
    with loft.trial("e" * 300, "@" * 300) as trial:
        trial.save(7, 1)
    assert loft.load(trial.tree_name) == 7


def test_ranks_may_save_twice_at_one_step(loft):
    def save(rank):
        return [
            loft.save(
                "t", value + rank, 5, rank=rank, world_size=2, save_id="i", first_rank_wins=True
            )
            for value in (10, 20)
        ]

    with ThreadPoolExecutor(2) as threads:
        first, _ = threads.map(save, range(2))
    assert [loft.load(version) for version in first] == [10, 20]


def test_an_alias_moves_only_from_where_it_is_expected_and_has_a_history(loft, cli):
    first, second = loft.save("model", 1), loft.save("model", 2)
    assert loft.alias(first, "production", expected=0).aliases == ["production"]
    with pytest.raises(tensorloft.Conflict):
        loft.alias(second, "production", expected=second)
    assert loft.load("model@production") == 1
    assert "production" in cli("ls", "model").stdout
    cli("alias", "set", "model", "production", "--expected", 1)
    assert loft.version("model@production") == second
    cli("alias", "remove", "model@production")
    history = json.loads(cli("alias", "history", "model", "--json").stdout)
    assert [each["ref"] for each in history] == ["model@1", "model@2", None]
    computed = loft.compute("a + 1", {"a": loft.save("w", np.ones(1))}, save_as="more").version
    assert computed.inputs == ["w@1"]


def test_a_viewer_reads_a_trial_and_a_mistyped_name_makes_none(server, workspace, loft):
    diverge(loft)
    with loft.trial("sweep", "a") as trial:
        trial.resume()
        trial.log_text("notes", "hello", 31)
        trial.log_image("sample", np.zeros((2, 3)), 31)
        trial.log_histogram("weights", [0, 1, 1], 31, bins=2)
    loft.access.add_user(workspace)
    loft.access.grant(workspace, "viewer")
    token = loft.access.create_token(username=workspace).secret
    with server.connect(workspace=workspace, token=token) as viewer:
        with viewer.get_trial("sweep", "a") as trial:
            assert (trial.best("loss").step, trial.resume()[1], trial.state) == (20, 30, "finished")
            with pytest.raises(tensorloft.InvalidInput, match="opened for reading"):
                trial.log({"loss": 1}, 0)
        with pytest.raises(tensorloft.NotFound, match="it has 'a'"):
            viewer.get_trial("sweep", "A")
        assert [(each.step, each.text) for each in viewer.texts("sweep", "a", "notes")] == [
            (31, "hello")
        ]
        [image] = viewer.images("sweep", "a", "sample")
        assert (image.encoded[1:4], image.height, image.width) == (b"PNG", 2, 3)
        [histogram] = viewer.histograms("sweep", "a", "weights")
        assert (histogram.edges.tolist(), histogram.counts.tolist()) == ([0, 0.5, 1], [1, 2])
        assert len(trial.attempts()) == 2


def test_trials_are_found_across_experiments(loft, cli):
    for experiment, lr in ("one", 0.1), ("one", 0.001), ("two", 0.002):
        with loft.trial(experiment, str(lr)) as trial:
            trial.log_hparams({"lr": lr})
            trial.log({"val/loss": 1 - lr}, 0)
    where, order_by = "lr < 0.01 and state == 'finished'", "min('val/loss')"
    found = loft.trials(None, where=where, order_by=order_by)
    assert [(each.experiment, each.name) for each in found] == [("two", "0.002"), ("one", "0.001")]
    assert [each.name for each in loft.trials("one", order_by="lr", limit=1)] == ["0.001"]
    header, *rows = cli(
        "trial", "list", "--where", where, "--order-by", order_by
    ).stdout.splitlines()
    assert header.split()[-4:] == ["lr", "last(val/loss)", "min(val/loss)", "max(val/loss)"]
    assert [row.split()[-1] for row in rows] == ["0.998", "0.999"]


@pytest.mark.parametrize("step", [4096.0, np.float32(4096), np.array([4096.0]), Decimal(4096)])
def test_a_whole_number_is_a_step_in_any_form_and_none_is_skipped(loft, step):
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1.0, "grad_norm": None}, step)
        assert trial.save(0, step).step == loft.save("t", 0, step).step == 4096
    assert (curve(loft, min_step=step), len(loft.series("sweep"))) == ({4096: 1}, 1)


def test_configs_in_their_usual_forms_read_back_as_they_were(loft):
    @dataclasses.dataclass
    class Optimizer:
        betas: tuple = (0.9, 1)
        kind: type = np.float32

    with loft.trial("sweep", "a") as trial:
        trial.log_hparams(argparse.Namespace(none=None, sizes=[1, 2], one=1.0, opt=Optimizer()))
    assert repr(loft.summary("sweep")[0].hparams) == repr(
        {
            "none": None,
            "one": 1.0,
            "opt/betas": [0.9, 1],
            "opt/kind": "numpy.float32",
            "sizes": [1, 2],
        }
    )


def test_a_histogram_of_a_dtensor_says_what_to_pass(loft):
    torch = needs.module("torch")
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        tensor = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
        with pytest.raises(tensorloft.InvalidInput, match="full_tensor"):
            loft.trial("sweep", "a").log_histogram("w", tensor, 0)
    finally:
        torch.distributed.destroy_process_group()


def run_to(trial, first, last, **options):
    for step in range(first, last + 1):
        trial.log({"loss": step}, step, **options)
        if step % 10 == 0:
            trial.save(step, step)


@pytest.mark.parametrize("skew_s", [-120, -1, 3, 120])
def test_a_wrong_clock_changes_nothing_of_a_rollback(loft, monkeypatch, skew_s):
    with loft.trial("sweep", "a") as trial:
        run_to(trial, 1, 30)
    with monkeypatch.context() as patch:
        wrong = argparse.Namespace(**{**vars(time), "time": lambda: time.time() + skew_s})
        outbox = "_transport.outbox.writer", "_transport.outbox.reports"
        for module in "_api.launch", "_api.saving", "_api.trial", *outbox:
            patch.setattr(f"tensorloft.{module}.time", wrong)
        with loft.trial("sweep", "a") as trial:
            trial.resume(version="sweep/a@1")
            run_to(trial, 11, 25)
    assert (trial.latest().ref, max(curve(loft))) == ("sweep/a@4", 25)
    with loft.trial("sweep", "a") as trial:
        assert trial.resume() == (20, 20)
        trial.log({"loss": 0}, 21)
    assert list(curve(loft)) == list(range(1, 22))


def test_wall_times_in_the_future_do_not_undo_a_rollback(loft):
    with loft.trial("sweep", "a") as trial:
        run_to(trial, 1, 30, wall_time=time.time() * 1000)
    with loft.trial("sweep", "a") as trial:
        trial.resume(version="sweep/a@1")
        trial.log({"loss": 0}, 11)
    assert (trial.latest().step, len(curve(loft))) == (10, 11)


def test_a_program_that_saves_by_epoch_keeps_its_whole_curve(loft):
    for last_epoch in 3, 5:
        with loft.trial("sweep", "a") as trial:
            for epoch in range((trial.resume()[1] or 0) + 1, last_epoch + 1):
                for step in range(100 * epoch - 100, 100 * epoch):
                    trial.log({"loss": 1}, step)
                trial.save(0, epoch)
            trial.log({"loss": 1}, 1000 - last_epoch)
    assert list(curve(loft)) == [*range(500), 995]


@pytest.mark.parametrize("gone", ["trial", "version"])
def test_a_fork_has_its_curve_though_its_parent_goes_at_once(loft, monkeypatch, gone):
    diverge(loft)
    if gone == "version":  # Between the load and the report, as by the parent's retention.
        load = checkpoints.decode_tree
        deleting = lambda *a, **k: (load(*a, **k), loft.delete("sweep/a@2"))[0]  # noqa: E731
        monkeypatch.setattr(checkpoints, "decode_tree", deleting)
    with loft.trial("sweep", "b") as fork:
        fork.resume(version="sweep/a@2")
        loft.delete_trial("sweep", "a")
        fork.log({"loss": 1}, 21)
    assert curve(loft, "b") == {10: 3, 20: 2, 21: 1}


def test_a_running_evaluators_points_are_abandoned_with_their_checkpoints(loft):
    with loft.trial("sweep", "a") as trial, loft.trial("sweep", "a") as evaluator:
        run_to(trial, 1, 30)
        for step in 10, 20, 30:
            evaluator.log({"acc": step}, step)
        trial.resume(version="sweep/a@1")
        run_to(trial, 11, 20)
        evaluator.log({"acc": 0}, 20)
    assert curve(loft, tag="acc") == {10: 10, 20: 0}
    assert loft.summary("sweep")[0].scalars["acc"].greatest == 10


def test_a_launch_that_takes_over_from_a_silent_one_decides_the_state(server, workspace, loft):
    with server.connect(workspace=workspace) as silent:
        first = silent.trial("sweep", "a")
        first.save(1, 1)
        with loft.trial("sweep", "a") as trial:
            trial.resume()
            trial.log({"loss": 1}, 2)
        assert [trial.state, trial.attempts()[0].state] == ["finished", "crashed"]


def test_a_rank_hears_of_its_version_though_retention_has_deleted_it(loft):
    trial = loft.trial("sweep", "a")
    trial.flush()

    def commit(rank, step):
        new = {"trial_id": trial.id, "step": step, "retention": {"keep_last": 1}}
        new["attempt_key"] = trial._launch.attempt_key
        header = CommitHeader(version=new, rank={"save_id": "i", "index": rank, "count": 2})
        route = Save(loft._session, header.version)._route
        return Upload(
            loft._session.connection, Outgoing.of_tree(header, encode_tree(step)), route, 5
        )

    slow = [commit(1, step) for step in (1, 2)]
    assert [each.advance() for each in slow] == [None, None]
    assert [commit(0, step).run().step for step in (1, 2)] == [1, 2]
    assert [each.run().number for each in slow] == [1, 2]
    assert [each.step for each in trial.versions()] == [2]
