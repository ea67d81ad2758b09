"""The Hugging Face Trainer on a real server. As a script, this file is the job that tests kill."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorloft
from tests.support import needs
from tests.support.forks import ForkServer
from tests.support.server import wait_for

transformers, peft = needs.module("transformers"), needs.module("peft")

import torch  # noqa: E402

from tensorloft.integrations.transformers import TensorloftCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
JOBS = ForkServer(
    "pytest",
    "peft",
    "tensorloft._api.loft",
    "tensorloft.integrations.transformers",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
)
SCORES = {2: 0.5, 4: 0.25, 6: 0.75, 8: 0.375, 10: 0.625}


def make_model(kind):
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.2}
    if kind == "mixtral":
        return transformers.MixtralForCausalLM(
            transformers.MixtralConfig(**sizes, num_local_experts=3)
        )
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    )
    if kind == "lora":
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    return model


class Stop(transformers.TrainerCallback):
    """Calls `how` as step 8 begins: after checkpoint 6, and after a point that must not stay."""

    def __init__(self, how):
        self.how = how

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 7:
            self.how()


def make_trainer(folder, callbacks, kind="dense", **options):
    """Ten steps, over several epochs. The eval's `score` is set by the step."""
    tokens = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    defaults = {
        "max_steps": 10,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 1,
        "metric_for_best_model": "score",
        "greater_is_better": False,
        "load_best_model_at_end": True,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    trainer = transformers.Trainer(
        make_model(kind),
        transformers.TrainingArguments(folder, **defaults | options),
        train_dataset=data,
        eval_dataset=data[:4],
        compute_metrics=lambda _: {"score": SCORES.get(trainer.state.global_step, 1.0)},
        callbacks=callbacks,
    )
    return trainer


def job(name, folder, kind="dense", kill=False, **options):
    def die():
        callback.trial.flush()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    callback = TensorloftCallback("sweep", name)
    trainer = make_trainer(f"{folder}/out", [callback, *[Stop(die)] * kill], kind, **options)
    trainer.train(resume_from_checkpoint=callback.restore(f"{folder}/scratch"))
    trainer.save_model(f"{folder}/final")


@pytest.fixture
def env(server, workspace, tmp_path):
    return {
        **os.environ,
        "TENSORLOFT_ADDRESS": server.address,
        "TENSORLOFT_TOKEN": server.token,
        "TENSORLOFT_WORKSPACE": workspace,
        "TENSORLOFT_SPOOL": tmp_path / "spool",
        "PYTHONPATH": needs.ROOT,
        "OMP_NUM_THREADS": 1,
    }


@pytest.fixture
def launch(env, tmp_path):
    """Run the job with a rank for each folder, and check how it ends."""

    def run(name, folders, fails=False, **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}

        def rank(number):
            place = {"RANK": number, "WORLD_SIZE": len(folders), **group}
            place["LOCAL_RANK"] = folders[:number].count(folders[number])
            own = env | {"TENSORLOFT_SPOOL": tmp_path / "spool" / folders[number].name}
            arguments = json.dumps({"name": name, "folder": str(folders[number]), **options})
            settings = own | place if folders[1:] else own
            done = JOBS.run(__file__, arguments, env=settings, timeout=200)
            assert done.returncode == fails - signal.SIGKILL * options.get("kill", 0), done.stderr
            return done.stderr

        with ThreadPoolExecutor() as pool:
            return list(pool.map(rank, range(len(folders))))

    return run


def curve(loft, name, tag):
    found = loft.scalars("sweep", name, tag)
    return list(zip(found.steps, found.values, strict=True))


def weights(loft, ref):
    return {name: array.tobytes() for name, array in loft.load(ref).items()}


@pytest.mark.parametrize(
    ("kind", "disks"),
    [
        pytest.param("dense", "a", id="dense"),
        pytest.param("lora", "a", id="lora", marks=pytest.mark.soak),
        pytest.param("mixtral", "a", id="mixtral"),
        pytest.param("dense", "aa", id="two ranks on one disk", marks=pytest.mark.soak),
        pytest.param("lora", "ab", id="two ranks on two disks"),
    ],
)
def test_a_killed_run_resumes_on_an_empty_disk_bit_for_bit(loft, launch, tmp_path, kind, disks):
    def folders(launch_name):
        return [tmp_path / launch_name / disk for disk in disks]

    if disks[1:] and transformers.__version__.startswith("4."):
        pytest.skip("this Trainer cannot load an optimizer on several CPU ranks")
    options = {"kind": kind, "save_on_each_node": disks == "ab"}
    launch("whole", folders("whole"), **options)
    launch("broken", folders("killed"), kill=True, **options)
    shutil.rmtree(tmp_path / "killed")
    shutil.rmtree(tmp_path / "spool")
    launch("broken", folders("resumed"), **options)

    whole, broken = loft.get_trial("sweep", "whole"), loft.get_trial("sweep", "broken")
    assert weights(loft, broken.latest()) == weights(loft, whole.latest())
    for tag in "train/loss", "eval/loss":
        assert curve(loft, "broken", tag) == curve(loft, "whole", tag)
    assert [step for step, _ in curve(loft, "broken", "train/loss")] == [*range(1, 11)]
    assert [(each.step, each.metrics["eval/score"]) for each in broken.versions()] == [
        (4, 0.25),
        (10, 0.625),
    ]
    assert broken.attempts()[-1].state == "finished"
    assert sum(name.startswith("rng_state") for name in loft.files(broken.latest())) == len(disks)
    best = weights(loft, broken.best("eval/score", "min"))
    assert best != weights(loft, broken.latest())
    assert weights(loft, loft.push(folders("resumed")[0] / "final", "final")) == best


def test_ranks_stop_if_only_rank_0_has_the_newest_checkpoint(loft, launch, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    make_trainer(tmp_path, [TensorloftCallback("sweep", "a", loft=loft)], max_steps=2).train()
    loft.access.set_quota(0)
    launch("a", folders[:1], fails=True, max_steps=4)

    first, second = launch("a", folders, fails=True)

    assert "rank 1 failed" in first
    assert all("no version at step 4" in each for each in (first, second))


def test_report_to_names_the_trial_after_the_run_and_sends_no_secret(
    loft, env, tmp_path, monkeypatch
):
    for name in "TENSORLOFT_ADDRESS", "TENSORLOFT_TOKEN", "TENSORLOFT_WORKSPACE":
        monkeypatch.setenv(name, env[name])
    options = {"project": "sweep", "run_name": "a", "hub_token": "hf_hush", "max_steps": 6}
    trainer = make_trainer(tmp_path, [], "lora", report_to="tensorloft", **options)
    trainer.model.config.judge = {"api_key": "sk-hush", "name": "judge"}
    trainer.train()
    trainer.evaluate()

    [summary] = loft.trials("sweep", where="learning_rate == 0.01 and state == 'finished'")
    assert (summary.hparams["model/hidden_size"], summary.hparams["peft/r"]) == (16, 2)
    assert "hush" not in str(summary.hparams)
    assert not any(b"hf_hush" in path.read_bytes() for path in loft.pull("sweep/a", tmp_path / "p"))
    assert list(loft.scalars("sweep", "a", "train/epoch", raw=True).steps) == [*range(1, 7)]
    losses = dict(curve(loft, "a", "eval/loss"))
    assert curve(loft, "a", "best/eval/loss") == [(6, losses[4])] != [(6, losses[6])]
    trainer.pop_callback(TensorloftCallback).loft.close()


def test_a_callback_takes_the_place_of_the_one_that_report_to_adds(loft, tmp_path):
    callback = TensorloftCallback("sweep", "a", loft=loft)
    make_trainer(tmp_path, [callback], max_steps=2, report_to="tensorloft").train()
    assert [each.step for each in callback.trial.versions()] == [2]
    assert len(loft.trials(None)) == len(callback.trial.attempts()) == 1
    assert "training_args.bin" not in {path.name for path in loft.pull("sweep/a", tmp_path / "p")}


def test_offline_launches_go_on_from_each_other(loft, server, workspace, cli, tmp_path):
    for steps, resume in (2, "never"), (4, "allow"):
        with server.connect(workspace=workspace, offline=True, spool=tmp_path / "spool") as away:
            callback = TensorloftCallback("sweep", "a", loft=away, resume=resume)
            trainer = make_trainer(tmp_path / resume, [callback], max_steps=steps)
            trainer.train(resume_from_checkpoint=callback.restore(tmp_path / resume))
    cli("upload", tmp_path / "spool")
    assert [step for step, _ in curve(loft, "a", "train/loss")] == [1, 2, 3, 4]
    assert loft.get_trial("sweep", "a").latest().step == 4


def fail():
    raise ZeroDivisionError


def test_training_goes_on_past_a_quota_and_raises_at_its_end(loft, tmp_path):
    loft.access.set_quota(0)
    callback = TensorloftCallback("sweep", "a", loft=loft)
    with pytest.raises(tensorloft.QuotaExceeded, match="kept in the spool"):
        make_trainer(tmp_path / "out", [callback], max_steps=4, save_total_limit=2).train()
    assert list(loft.scalars("sweep", "a", "train/loss").steps) == [1, 2, 3, 4]
    loft.access.set_quota(None)
    loft.upload()
    assert [each.step for each in callback.trial.versions()] == [2, 4]
    assert callback.trial.state == "finished"


def test_a_failed_run_says_so_and_resumes_from_its_own_disk_with_one_curve(loft, tmp_path):
    with pytest.raises(ZeroDivisionError), TensorloftCallback("sweep", "a", loft=loft) as callback:
        make_trainer(tmp_path, [callback, Stop(fail)]).train()
    assert callback.trial.state == "failed"

    callback = TensorloftCallback("sweep", "a", loft=loft)
    make_trainer(tmp_path, [callback], logging_steps=3).train(resume_from_checkpoint=True)
    assert callback.trial.state == "finished"
    assert callback.trial.attempts()[-1].resumed_from == "sweep/a@3"


def test_a_failure_that_the_script_catches_still_marks_the_run(loft, env, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from contextlib import suppress\n"
        "from tests.client.integrations.test_transformers import *\n"
        "with suppress(ZeroDivisionError):\n"
        "    make_trainer('out', [TensorloftCallback('sweep', 'a'), Stop(fail)]).train()\n"
    )
    done = JOBS.run(script, env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    trial = loft.get_trial("sweep", "a")
    assert (trial.state, trial.latest().step) == ("failed", 6)


def test_a_restored_checkpoint_that_is_not_passed_on_stops_the_run(loft, tmp_path):
    make_trainer(tmp_path, [TensorloftCallback("sweep", "a", loft=loft)], max_steps=2).train()
    with TensorloftCallback("sweep", "a", loft=loft) as callback:
        assert callback.restore(tmp_path / "scratch") == str(tmp_path / "scratch" / "checkpoint-2")
        with pytest.raises(tensorloft.InvalidInput, match="resume_from_checkpoint"):
            make_trainer(tmp_path, [callback]).train()


def test_the_tutorial_runs(loft, cli, env, tmp_path):
    needs.model_folder()
    page = (needs.ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code, encoding="utf-8")
    commands = [
        shlex.split(line) for line in re.findall(r"^\$ tensorloft (.*)", page, re.MULTILINE)
    ]

    def has_checkpoint():
        assert first.poll() is None, (tmp_path / "log").read_text()
        return loft.trees()

    with open(os.devnull) as nothing, open(tmp_path / "log", "w") as log:
        streams = {"stdin": nothing, "stdout": log, "stderr": log}
        first = JOBS.start("train.py", env=env, cwd=tmp_path, **streams)
    try:
        wait_for(has_checkpoint, 200)
    finally:
        first.kill()
        first.wait()
    shutil.rmtree(tmp_path / "scratch")

    for script in "train.py", "promote.py", "use.py":
        done = JOBS.run(script, env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    trial = loft.get_trial("tutorial", "smol")
    losses = loft.scalars("tutorial", "smol", "train/loss")
    assert list(losses.steps) == [*range(1, trial.latest().step + 1)]
    assert trial.attempts()[-1].resumed_from
    assert loft.version("tutorial/smol@production") == trial.best("eval/loss")
    assert "loft" in done.stdout
    for command in commands:
        if command[0] != "serve":
            cli(*command, env={"BROWSER": "true"})


if __name__ == "__main__":
    torch.set_num_threads(1)
    job(**json.loads(sys.argv[1]))
