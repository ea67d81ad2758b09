"""Secrets stay in the process that has them, and ordinary options are recorded as they are."""

import shlex
import sys

import pytest

import tensorloft
from tensorloft._core.masking import mask_secrets

RANDOM = "a1B2c3D4e5F6g7H8i9J0" * 2


@pytest.mark.parametrize(
    "line",
    [
        "train.py --hf_token {} --lr 0.1",
        "train.py --wandb-api-key={} --lr 0.1",
        "train.py -token {}",
        "train.py --hubToken {} --acme_token {}",
        "train.py +db.password={} logger.wandb.key={}",
        "train.py --db postgresql://ada:{}@db:5432/runs redis://:{}@cache",
        "train.py --db postgresql://ada@lab:{}@db/runs",
        "train.py --data 'https://files.example/a?v=2&access_token={}&part=3'",
        "train.py --model_args pretrained=gpt2,token={},dtype=bf16",
        """train.py --judge '{{"api_key": "{}", "eos_token": "</s>"}}'""",
        "train.py --header 'Authorization: Basic {}'",
        "env PGPASSWORD={} AWS_SECRET_ACCESS_KEY={} train.py",
    ],
)
def test_a_secret_is_masked_in_arguments_and_in_text(line):
    given, wanted = (line.format(each, each) for each in ("hush-hush", "***"))
    assert mask_secrets(shlex.split(given)) == shlex.split(wanted)
    assert mask_secrets(f"\u0130 ran {given}\nand more") == f"\u0130 ran {wanted}\nand more"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            "Command '['get', '--token', 'x y']' failed",
            "Command '['get', '--token', '***']' failed",
        ),
        (f"--use_wandb {'0a' * 20} --commit {'0a' * 20}", f"--use_wandb *** --commit {'0a' * 20}"),
        (f"hub_auth={RANDOM} auth=basic --wandb on", "hub_auth=*** auth=basic --wandb on"),
        ("Namespace(hf_token='x', lr=1)", "Namespace(hf_token='***', lr=1)"),
        ("mysql://ada:p@ss@db/x amqp://ada:p/w@mq", "mysql://ada:***@db/x amqp://ada:***@mq"),
        (f"git+https://{RANDOM}@git.example/a@main", "git+https://***@git.example/a@main"),
        (f"/a?X-Amz-Signature={RANDOM}&n=1", "/a?X-Amz-Signature=***&n=1"),
        (f"hf_{RANDOM}, sk-ant-{RANDOM}, ghp_{RANDOM}, tl_{RANDOM}-_x.", "***, ***, ***, ***."),
        ("a -----BEGIN RSA PRIVATE KEY-----\nx\n-----END RSA PRIVATE KEY----- b", "a *** b"),
    ],
)
def test_a_secret_is_known_by_its_place_or_its_shape(text, wanted):
    assert mask_secrets(text) == wanted


def test_ordinary_options_stay():
    line = (
        "train.py --max_tokens 512 --tokenizer x --eos_token endoftext --pad_token_id 0 "
        "--think_token '<think>' --use_auth_token --lr 1 --use_auth_token True --num_key 8 "
        "--metric_key eval_loss --password-file secret.txt --forward_pass fused --token_dropout .1 "
        "--run task-specific-finetuning-of-everything --url http://host:8080/a@b --keys a,b "
        "--repo ssh://git@git.example:org/a.git@main hf_model=hf_bert tokens=128000"
    )
    assert mask_secrets(line) == line
    assert mask_secrets(shlex.split(line)) == shlex.split(line)
    config = {"token": None, "hub_token": True, "model": {"bos_token": "start!", "key": "image"}}
    assert mask_secrets(config) == config


def test_no_secret_reaches_the_server_or_the_spool(loft, tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "hush-from-outside")
    arguments = ["train.py", "--password", "hush 'hush", "-k", "hush-from-outside", "--seed", "1"]
    monkeypatch.setattr(sys, "orig_argv", arguments)
    config = {
        "hf_token": "hush",
        "credentials": {"ada": "hush"},
        "data": ["postgresql://ada:hush@db/runs"],
        "max_tokens": 512,
    }
    with loft.trial("sweep", "a") as trial:
        trial.log_hparams(config)
    assert trial.attempts()[0].command == "train.py --password '***' -k '***' --seed 1"
    assert loft.trials("sweep")[0].hparams == {
        "hf_token": "***",
        "credentials/ada": "***",
        "data": ["postgresql://ada:***@db/runs"],
        "max_tokens": 512,
    }

    monkeypatch.setenv("TENSORLOFT_SPOOL", str(tmp_path / "spool"))
    with tensorloft.connect("127.0.0.1:1", offline=True) as away, away.trial("sweep", "b") as trial:
        trial.log_hparams(config)
    spooled = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"max_tokens" in spooled
    assert b"hush" not in spooled


def test_a_trainers_pickled_arguments_are_stored_only_when_asked_for(loft, tmp_path):
    (folder := tmp_path / "run/checkpoint-5").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "training_args.bin").write_bytes(b"hush")
    said = []
    versions = [
        loft.push(folder, "plain", notice=said.append),
        *loft.import_run(folder.parent, "sweep", "a"),
        loft.push(folder, "whole", exclude="!training_args.bin"),
    ]
    counts = [len(loft.pull(each, f"{tmp_path}/{n}/")) for n, each in enumerate(versions)]
    assert counts == [1, 1, 2]
    assert "'!training_args.bin'" in said[0]
