"""Configs, as their libraries hold them, become plain values that are equal for equal runs."""

import argparse
import dataclasses
import enum
import functools
import math
import types
from pathlib import PurePosixPath

import numpy as np
import pytest

from tensorloft import InvalidInput
from tensorloft._api.logged_values import as_hparams
from tests.support import needs


class Schedule(enum.Enum):
    COSINE = "cosine"


class Client:
    def __init__(self):
        self.host = "not a setting"

    def fetch(self):
        pass

    def to_dict(self, required):
        pass


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Schedule.COSINE, "cosine"),
        (PurePosixPath("data/a"), "data/a"),
        ({"v", "q", "k", 10, 9}, [9, 10, "k", "q", "v"]),
        ({"b": 1, "a": 2}.keys(), ["a", "b"]),
        (np.dtype("float16"), "float16"),
        (np.float16, "numpy.float16"),
        (np.longdouble(0.5), 0.5),
        (np.bool_(True), True),
        (np.arange(2), [0, 1]),
        (math.tanh, "math.tanh"),
        (math, "math"),
        (int, "int"),
        (Client, f"{__name__}.Client"),
        (Client(), f"{__name__}.Client"),
        (Client().fetch, f"{__name__}.Client.fetch"),
        (lambda: 0, f"{__name__}.<lambda>"),
        (np.random.default_rng(0), "Generator(PCG64)"),
        ([{Client(): 1}], [{f"{__name__}.Client": 1}]),
        ("text at 0x10 stays", "text at 0x10 stays"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_has_no_trace_of_its_process(value, plain):
    assert repr(as_hparams({"x": value})) == repr({"x": plain})


def test_a_partial_keeps_its_arguments():
    config = {"opt": functools.partial(math.isclose, 1, rel_tol=0.1)}
    assert as_hparams(config) == {
        "opt/_target_": "math.isclose",
        "opt/_args_": [1],
        "opt/rel_tol": 0.1,
    }


def test_a_class_its_instance_or_a_module_is_a_config():
    class Base:
        lr, depth = 0.1, 2

    class Config(Base):
        lr, _private = 0.2, 1
        describe = Client.fetch

    (instance := Config()).depth = 3
    vars(module := types.ModuleType("config")).update(lr=0.3, np=np)
    assert as_hparams(Config) == {"lr": 0.2, "depth": 2}
    assert as_hparams(instance) == {"lr": 0.2, "depth": 3}
    assert as_hparams(module) == {"lr": 0.3}
    for other in "lr=1", 3, [1], None, object(), Schedule.COSINE, PurePosixPath("config.yaml"):
        with pytest.raises(InvalidInput, match="pass the hyperparameters as a dict"):
            as_hparams(other)


def test_a_field_that_was_never_set_is_left_out():
    attrs = needs.module("attrs")

    @attrs.define
    class Optimizer:
        lr: float = 0.1
        steps: int = attrs.field(init=False)

    @dataclasses.dataclass
    class Config:
        opt: Optimizer
        data: argparse.Namespace
        steps: int = dataclasses.field(init=False)

    config = Config(Optimizer(), argparse.Namespace(size=8))
    assert as_hparams(config) == {"opt/lr": 0.1, "data/size": 8}


def test_omegaconf_resolves_what_it_can_and_keeps_the_rest_as_written():
    config = needs.module("omegaconf").OmegaConf.create(
        {
            "opt": {"lr": 0.1, "owner": "???"},
            "same": "${opt}",
            "job": "${nowhere:job.name}",
            "rates": ["${opt.lr}", "${absent}", {"a": "???"}],
        }
    )
    assert as_hparams(config) == {
        **{f"{key}/lr": 0.1 for key in ("opt", "same")},
        **{f"{key}/owner": "???" for key in ("opt", "same")},
        "job": "${nowhere:job.name}",
        "rates": [0.1, "${absent}", {"a": "???"}],
    }


def test_ml_collections_follows_references_and_has_none_for_a_placeholder():
    module = needs.module("ml_collections")
    config = module.ConfigDict({"opt": {"lr": 0.5}})
    config.peak = config.opt.get_ref("lr") * 2
    assert as_hparams(module.FrozenConfigDict(config)) == {"opt/lr": 0.5, "peak": 1.0}
    config.data = module.config_dict.required_placeholder(str)
    assert as_hparams(config) == {"opt/lr": 0.5, "peak": 1.0, "data": None}
    assert as_hparams({"peak": config.get_ref("peak")}) == {"peak": 1.0}


@pytest.mark.parametrize("name", ["pydantic", "pydantic.v1"])
def test_a_pydantic_model_keeps_its_secret_hidden(name):
    pydantic = needs.module(name)

    class Config(pydantic.BaseModel):
        layers: frozenset[str] = frozenset("vq")
        login: pydantic.SecretStr = pydantic.SecretStr("hunter2")

    assert as_hparams(Config()) == {"layers": ["q", "v"], "login": "*" * 10}


def test_jsonargparse_keeps_names_that_its_namespace_has_as_methods():
    parser = needs.module("jsonargparse").ArgumentParser()
    parser.add_argument("--data.items", type=int, default=3)
    parser.add_argument("--schedule", type=Schedule, default=Schedule.COSINE)
    assert as_hparams(parser.parse_args([])) == {"data/items": 3, "schedule": "cosine"}


def test_the_frameworks_dtypes_and_functions_are_named():
    torch, jax = needs.module("torch"), needs.module("jax")
    config = {"a": torch.bfloat16, "b": torch.optim.SGD, "c": jax.numpy.bfloat16, "d": jax.nn.relu}
    found = as_hparams(config | {"e": torch.nn.ReLU()})
    assert found.pop("d").endswith(".relu")
    assert [*found.values()] == [
        *("torch.bfloat16", "torch.optim.sgd.SGD", "jax.numpy.bfloat16", "ReLU()")
    ]
