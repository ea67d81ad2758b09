"""The stand-in for Orbax's manager, held against the real one, and Orbax's folders."""

import signal
import socket
import sys

import numpy as np
import pytest

import tensorloft
from tensorloft._formats.orbax import is_orbax_folder, read_orbax
from tests.support import needs

jax, optax = needs.module("jax"), needs.module("optax")
nnx, ocp = needs.module("flax.nnx"), needs.module("orbax.checkpoint")
Manager = needs.module("tensorloft.integrations.orbax").TensorloftCheckpointManager
Options, args = ocp.CheckpointManagerOptions, ocp.args


def new_state(seed):
    params = {"w": jax.numpy.full((2, 3), seed, "bfloat16"), "ids": {3: np.arange(2) + seed}}
    return {
        "params": params,
        "optimizer": optax.adam(0.1).init(params["w"]),
        "nnx": nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))),
        "key": jax.random.key(seed),
        "step": seed,
    }


def shown(tree):
    return jax.tree.structure(tree), [repr(leaf) for leaf in jax.tree.leaves(tree)]


def imported(loft, folder, name="imported", step=None):
    assert is_orbax_folder(folder)
    return loft.push(folder, name, step=step)


def test_a_flax_run_that_is_killed_ends_where_a_whole_one_does(run_job, loft, tmp_path):
    assert run_job("orbax_training", [tmp_path]) == [-signal.SIGKILL]

    assert loft.diff("sweep/killed", "sweep/whole") == {}
    killed, whole = (loft.scalars("sweep", name, "loss") for name in ("killed", "whole"))
    assert list(killed.steps) == list(range(1, 10))
    assert list(killed.values) == list(whole.values)
    trial = loft.get_trial("sweep", "killed")
    assert [each.step for each in trial.versions()] == [6, 9]
    assert [each.resumed_from for each in trial.attempts()][1:] == ["sweep/killed@2"]


def test_jax_processes_save_as_ranks_and_restore_their_own_parts(run_job, loft):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    held = run_job("orbax_ranks", [0, address], [1, address])

    assert held == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert [each.step for each in loft.versions("sweep/a")] == [2]


def test_saves_go_on_past_a_quota_and_are_kept_by_the_policy_once_there_is_room(loft):
    loft.access.set_quota(0)
    with Manager("sweep", "a", Options(max_to_keep=3), loft=loft) as manager:
        for step in range(4):
            assert manager.save(step, args=args.StandardSave({"w": np.full(2, step)}))
            for call in manager.wait_until_finished, manager.check_for_errors:
                with pytest.raises(tensorloft.QuotaExceeded, match="kept in the spool"):
                    call()
        loft.access.set_quota(None)
        manager.wait_until_finished()
        assert manager.restore(2)["w"].tolist() == [2, 2]
    assert [each.step for each in loft.versions("sweep/a")] == manager.all_steps() == [1, 2, 3]


def test_launches_go_on_from_each_other_past_a_quota(loft):
    def launch():
        with Manager("sweep", "a", loft=loft) as manager:
            state, step = {"w": np.zeros(2)}, manager.latest_step() or 0
            if step:
                state = manager.restore(step, args=args.StandardRestore(state))
            manager.trial.log({"loss": state["w"][0]}, step=step + 1)
            manager.save(step + 1, args=args.StandardSave({"w": state["w"] + 1}))

    launch()
    loft.access.set_quota(0)
    for _ in range(2):
        with pytest.raises(tensorloft.QuotaExceeded, match="kept in the spool"):
            launch()
    loft.access.set_quota(None)
    launch()
    assert [each.step for each in loft.versions("sweep/a") if not each.abandoned] == [1, 2, 3, 4]
    assert list(loft.scalars("sweep", "a", "loss").values) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"save_interval_steps": 2, "save_on_steps": [5], "max_to_keep": 2, "keep_period": 4},
        {"max_to_keep": 2, "best_fn": lambda metrics: metrics["loss"], "best_mode": "min"},
        {"should_save_fn": lambda step, last: step > 4, "enable_async_checkpointing": False},
    ],
)
def test_it_saves_and_keeps_the_steps_that_orbax_does(loft, tmp_path, options):
    def run(manager):
        with manager:
            saved = [
                manager.save(step, args=args.JsonSave({"n": step}), metrics={"loss": loss})
                for step, loss in enumerate([5, 1, 4, 6, 7, 8, 2], 1)
            ]
        return saved, list(manager.all_steps()), manager.best_step(), manager.latest_step()

    ours = run(Manager("sweep", "a", Options(**options), loft=loft))

    assert ours == run(ocp.CheckpointManager(tmp_path, options=Options(**options)))
    assert [each.step for each in loft.versions("sweep/a")] == ours[1]
    assert Manager("sweep", "a", Options(**options), loft=loft).best_step() == ours[2]


def test_the_newest_and_an_aliased_step_stay_and_nan_never_wins(loft):
    options = Options(max_to_keep=1, best_fn=lambda m: m["acc"], enable_async_checkpointing=False)
    with Manager("sweep", "a", options, loft=loft) as manager:
        for step, accuracy in enumerate([0.1, 0.5, np.nan, 0.2, np.nan]):
            manager.save(step, args=args.JsonSave({}), metrics={"acc": np.float32(accuracy)})
            if step == 0:
                loft.alias("sweep/a", "first")
    assert (manager.all_steps(read=True), manager.best_step()) == ([0, 1, 4], 1)
    assert manager.trial.best("acc", "max").step == 1


def test_it_restores_what_orbax_does_from_its_own_saves_and_from_folders(loft, tmp_path):
    saved = args.Composite(state=args.StandardSave(new_state(1)), data=args.JsonSave({"at": (1,)}))
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, new_state(2) | {"step": 0})
    theirs, ours = ocp.CheckpointManager(tmp_path), Manager("sweep", "a", loft=loft)
    for manager in theirs, ours:
        manager.save(1, args=saved)
        manager.wait_until_finished()
    imported(loft, tmp_path, "sweep/b", step=1)

    for manager in ours, Manager("sweep", "b", loft=loft):
        plain = manager.restore(1)
        assert shown(plain["state"]) == shown(theirs.restore(1)["state"])
        assert plain["data"] == {"at": [1]}
        wanted = args.Composite(state=args.StandardRestore(new_state(2)))
        assert shown(manager.restore(1, args=wanted).state) == shown(new_state(1))
        wanted = args.Composite(state=args.StandardRestore(abstract))
        assert manager.restore(1, args=wanted).state["params"]["w"].sum() == 6
        part = args.PyTreeRestore({"step": 0}, partial_restore=True)
        assert manager.restore(1, args=args.Composite(state=part)).state == {"step": 1}
    assert ours.item_metadata(1).state["params"]["w"].shape == (2, 3)


def test_restore_args_choose_the_sharding_or_numpy(loft):
    sharding = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x"))
    wishes = [ocp.ArrayRestoreArgs(sharding=sharding), ocp.RestoreArgs(restore_type=np.ndarray)]
    with Manager("sweep", "a", loft=loft) as manager:
        manager.save(0, args=args.PyTreeSave([jax.numpy.ones(2)] * 2))
        sharded, on_host = manager.restore(0, args=args.PyTreeRestore(restore_args=wishes))
    assert (sharded.sharding, type(on_host)) == (sharding, np.ndarray)


def test_an_earlier_step_is_only_read_unless_the_run_resumes_from_it(loft):
    with Manager("sweep", "a", loft=loft) as manager:
        for step in 1, 2, 3:
            manager.trial.log({"loss": step}, step=step)
            manager.save(step, args=args.JsonSave({"n": step}))
    with Manager("sweep", "a", loft=loft) as manager:
        assert manager.restore(1) == {"n": 1}
        manager.trial.log({"test": 1}, step=3)
        assert manager.trial.latest().step == 3
        assert list(loft.scalars("sweep", "a", "loss").values) == [1, 2, 3]

        manager.restore(1, resume=True)
        manager.trial.log({"loss": 0}, step=2)
        assert manager.save(2, args=args.JsonSave({"n": 0}))
    assert list(loft.scalars("sweep", "a", "loss").values) == [1, 0]
    reader = Manager("sweep", "a", Options(read_only=True), loft=loft)
    assert (reader.all_steps(), reader.restore(None)) == ([1, 2], {"n": 0})


def save_steps(manager, *steps, **options):
    for step in steps:
        manager.save(step, args=args.JsonSave({"n": step}), **options)
    manager.wait_until_finished()


@pytest.mark.parametrize("keep", [None, 3])
@pytest.mark.parametrize("later", [[10], [35, 50], [50, 60]])
def test_a_launch_that_restores_nothing_has_the_steps_of_orbax(loft, tmp_path, keep, later):
    def run(make):
        for steps in [30, 40], later:
            with make(Options(max_to_keep=keep)) as manager:
                save_steps(manager, *steps, force=True)
        with make(Options()) as manager:
            return list(manager.all_steps()), manager.latest_step(), manager.restore(later[0])

    ours = run(lambda options: Manager("sweep", "a", options, loft=loft))

    assert ours == run(lambda options: ocp.CheckpointManager(tmp_path, options=options))
    assert loft.get_trial("sweep", "a").latest().step == ours[1]
    assert len(loft.trash()) == 2 + len(later) - len(ours[0])


def test_a_run_goes_on_after_it_has_filled_in_an_earlier_step(loft):
    with Manager("sweep", "a", loft=loft) as manager:
        for step in 2, 4, 1, 5:
            manager.trial.log({"loss": 0}, step)
            save_steps(manager, step, force=True)
    assert manager.all_steps(read=True) == [1, 2, 4, 5]
    assert list(loft.scalars("sweep", "a", "loss").steps) == [1, 2, 4, 5]


def test_the_policy_spares_another_runs_steps(loft):
    with Manager("sweep", "a", loft=loft) as manager:
        save_steps(manager, 2, 3)
    with Manager("sweep", "a", Options(max_to_keep=1), loft=loft) as manager:
        save_steps(manager, 1, 2, 3, 4, 5)
    assert [each.step for each in loft.versions("sweep/a")] == [2, 3, 5]


def test_a_launch_that_was_taken_over_deletes_nothing(loft, server, workspace):
    with (
        server.connect(workspace=workspace) as elsewhere,
        Manager("sweep", "a", Options(max_to_keep=1), loft=loft) as stale,
    ):
        save_steps(stale, 1)
        with Manager("sweep", "a", loft=elsewhere) as newer:
            newer.restore()
            save_steps(newer, 2)
        save_steps(stale, 3)
        stale.reload()
        save_steps(stale, 4)
    assert [each.step for each in stale.trial.versions() if not each.abandoned] == [1, 2]


def test_an_evaluator_that_follows_a_run_only_scores_it(loft, server, workspace):
    with (
        server.connect(workspace=workspace) as elsewhere,
        Manager("sweep", "a", loft=loft) as trainer,
    ):
        save_steps(trainer, 1)
        with Manager("sweep", "a", loft=elsewhere) as evaluator:
            evaluator.restore()
            save_steps(trainer, 2, 3)
            evaluator.reload()
            evaluator.restore(2)
            evaluator.trial.log({"test": 0.5}, 2)
        assert (trainer.trial.latest().step, trainer.trial.best("test").step) == (3, 2)


def test_the_checkpoint_of_a_preemption_is_stored_before_save_returns(loft, monkeypatch):
    monkeypatch.setattr(ocp.utils, "reached_preemption", lambda step: step == 3)
    with Manager("sweep", "a", Options(save_interval_steps=100), loft=loft) as manager:
        for step in range(4):
            manager.save(step, args=args.JsonSave({}))
        assert not manager.is_saving_in_progress()
        assert manager.all_steps() == [0, 3]


def test_saving_goes_on_while_the_server_is_away(start_server):
    server = start_server()
    with (
        server.connect() as loft,
        Manager("sweep", "a", Options(max_to_keep=1), loft=loft) as manager,
    ):
        server.stop()
        for step in range(4):
            assert manager.save(step, args=args.StandardSave({"w": np.full(2, step)}))
        server.start()
        manager.wait_until_finished()
        assert [each.step for each in manager.trial.versions()] == [3]


def test_offline_launches_go_on_from_each_other(loft, workspace, tmp_path):
    for step in 1, 2, 3:
        with (
            tensorloft.connect(workspace=workspace, offline=True, spool=tmp_path) as offline,
            Manager("sweep", "a", Options(max_to_keep=1), loft=offline) as manager,
        ):
            assert manager.latest_step() == (step - 1 or None)
            if step > 1:
                wanted = args.Composite(a=args.StandardRestore(new_state(0)), b=args.JsonRestore())
                restored = manager.restore(step - 1, args=wanted)
                assert (shown(restored.a), restored.b) == (shown(new_state(step - 1)), [step - 1])
            manager.trial.log({"loss": step}, step)
            saved = args.Composite(a=args.StandardSave(new_state(step)), b=args.JsonSave([step]))
            assert manager.save(step, args=saved)
    loft.upload(tmp_path)
    assert list(loft.scalars("sweep", "a", "loss").steps) == [1, 2, 3]
    assert Manager("sweep", "a", loft=loft).restore().b == [3]


def test_a_new_trial_saves_offline(loft, workspace, tmp_path):
    with (
        tensorloft.connect(workspace=workspace, offline=True, spool=tmp_path) as offline,
        Manager("sweep", "a", Options(max_to_keep=1), loft=offline, resume="never") as manager,
    ):
        for step in range(3):
            manager.save(step, args=args.JsonSave({"n": step}))
    loft.upload(tmp_path)
    assert Manager("sweep", "a", loft=loft).restore() == {"n": 2}


def test_what_it_cannot_do_is_refused_by_name(loft):
    with pytest.raises(tensorloft.InvalidInput, match="todelete_subdir is not supported"):
        Manager("sweep", "a", Options(todelete_subdir="trash"), loft=loft)
    with Manager("sweep", "a", loft=loft) as manager:
        with pytest.raises(FileNotFoundError, match="has no checkpoint"):
            manager.restore(None)
        with pytest.raises(tensorloft.InvalidInput, match="ArraySaveArgs are not supported"):
            manager.save(1, args=args.ArraySave(np.ones(1)))
        assert manager.save(1, args=args.StandardSave({"w": np.ones(1)}))
        with pytest.raises(ValueError, match="saved already"):
            manager.save(1, args=args.StandardSave({}), force=True)
        for wanted, cause in [
            (args.StandardRestore({"v": 0}), "the target has v"),
            (args.StandardRestore({}), "has w, which the target lacks"),
            (args.StandardRestore({"w": np.ones(2)}), "nothing is cast or reshaped"),
            (args.StandardRestore(strict=False), "strict is not supported"),
        ]:
            with pytest.raises(tensorloft.InvalidInput, match=cause):
                manager.restore(1, args=wanted)


@pytest.mark.parametrize("layout", [{}, {"use_zarr3": True}, {"use_ocdbt": False}])
def test_a_folder_is_read_in_each_layout_and_refused_if_damaged(loft, tmp_path, layout):
    tree = {"w": np.arange(6.0).reshape(3, 2), "all": ["text", 0.5, None, {}]}
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)) as checkpointer:
        checkpointer.save(tmp_path / "item", tree)

    assert shown(loft.load(imported(loft, tmp_path / "item"))) == shown(tree)

    for file in [*tmp_path.rglob("d/*"), *tmp_path.rglob("w/0.0")]:
        file.unlink()
    with pytest.raises(tensorloft.InvalidInput, match="incomplete or damaged"):
        imported(loft, tmp_path / "item")


def test_of_a_managers_folder_the_newest_finished_step_is_read(loft, tmp_path):
    assert not is_orbax_folder(tmp_path)
    with ocp.CheckpointManager(tmp_path, options=Options(step_prefix="at")) as manager:
        for step in 9, 10, 11:
            manager.save(step, args=args.StandardSave({"n": step}))
    (tmp_path / "at_11").rename(tmp_path / "at_11.orbax-checkpoint-tmp")

    for folder, step in ("", 10), ("at_9", 9), ("at_9/default", 9):
        assert loft.load(imported(loft, tmp_path / folder)) == {"n": step}
    with pytest.raises(tensorloft.InvalidInput, match="did not finish"):
        read_orbax(tmp_path / "at_11.orbax-checkpoint-tmp", print)


def test_what_cannot_be_read_as_a_tree_is_kept_as_files(loft, tmp_path, monkeypatch):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=args.Composite(state=args.StandardSave({"n": 1})))
    (tmp_path / "1/loader").mkdir()
    (tmp_path / "1/loader/process_0-of-1.json").write_text("{}")
    told = []

    assert loft.load(loft.push(tmp_path / "1", "a", notice=told.append)) == {"state": {"n": 1}}
    assert "loader is neither a pytree nor JSON" in told.pop()
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert loft.load(loft.push(tmp_path / "1", "b", notice=told.append)) == {}
    assert "needs tensorloft[orbax]" in told.pop()
    assert loft.files("a") == loft.files("b")
    assert "loader/process_0-of-1.json" in loft.files("a")
