"""Every parser, fed damaged input, gives a typed error or a sound result."""

import functools
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz import TARGETS
from tests.support import needs

# What a target needs that the client alone does not.
NEEDED = {
    "events": "tensorboard",
    "batches": "tensorboard",
    "search": "tensorboard",
    "pytorch": "torch",
    "dcp": "torch",
    "orbax": "tensorstore",
    "hub": "huggingface_hub",
    "wandb_log": "wandb",
    "mlflow_store": "yaml",
}
NOTABLE = [
    b"\0" * 8,
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b"\x80",
    b"-",
    b"9" * 20,
    b"1e9",
    b"[",
    b'"',
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.sampled_from(["overwrite", "insert", "delete"]),
        st.binary(min_size=1, max_size=4) | st.sampled_from(NOTABLE),
    ),
    min_size=1,
    max_size=3,
)


@functools.cache
def target(name):
    if name in NEEDED:
        needs.module(NEEDED[name])
    module = import_module(f"fuzz.{name}")
    return module.check, module.seeds()


def edited(data, edits):
    for place, how, piece in edits:
        at = place % (len(data) + 1)
        kept = data[at:] if how == "insert" else data[at + len(piece) :]
        data = data[:at] + (b"" if how == "delete" else piece) + kept
    return data


@pytest.mark.parametrize("examples", [50, pytest.param(1000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", TARGETS)
def test_an_edited_input_raises_only_typed_errors(name, examples):
    check, seeds = target(name)

    @settings(max_examples=examples)
    @given(choice=st.integers(0, 100), edits=EDITS)
    def check_edited(choice, edits):
        check(edited(seeds[choice % len(seeds)], edits))

    check_edited()


@pytest.mark.parametrize("name", TARGETS)
def test_an_input_cut_at_any_byte_raises_only_typed_errors(name):
    check, (seed, *_) = target(name)
    for length in range(len(seed) + 1):
        check(seed[:length])
