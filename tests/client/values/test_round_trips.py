"""Values through a real server."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from tensorloft import HostCallback, InvalidInput
from tests.client.values.trees import (
    LAYOUTS,
    PLAIN_DTYPES,
    Pair,
    Point,
    exactly,
    jax_writable_trees,
    random_array,
    trees,
)
from tests.support import needs


@given(tree=jax_writable_trees)
def test_the_served_treedef_is_byte_for_byte_the_one_that_jax_writes(loft, tree):
    served = loft.treedef(loft.save("tree", tree).ref)

    assert served.SerializeToString() == jax.tree.structure(tree).serialize_using_proto()


@settings(max_examples=40)
@given(tree=trees)
def test_any_tree_comes_back_whole_or_as_a_part_of_another(loft, tree):
    ref = loft.save("tree", {"before": np.ones(1), (1, None): Point(0, tree)}).ref

    assert exactly(loft.load(ref)[1, None].x) == exactly(tree)
    assert exactly(loft.load(ref, path=((1, None), "x"), like=tree)) == exactly(tree)


def test_every_dtype_and_layout_comes_back_bit_for_bit_on_every_lane(
    server, workspace, loft, lanes
):
    tree = {
        dtype.name: [
            layout(random_array(dtype, shape))
            for shape in [(), (0, 3), (7, 9)]
            for layout in LAYOUTS.values()
        ]
        for dtype in PLAIN_DTYPES
    }
    tree["large, Fortran order"] = np.asfortranarray(random_array("float32", (1500, 1000)))
    loft.save("dtypes", tree)

    for lane in lanes:
        with server.connect(workspace=workspace, lane=lane) as reader:
            assert exactly(reader.load("dtypes")) == exactly(tree)


def test_a_tied_tensor_is_stored_once_and_its_names_come_back_apart(loft):
    flat = random_array("float32", (1000,))
    tree = {"embedding": flat[:100], "head": flat[:100], "view": flat[500:510]}

    version = loft.save("tied", tree)
    restored = loft.load("tied")

    assert version.sent_bytes == 110 * 4
    assert exactly(restored) == exactly(tree)
    assert not np.shares_memory(restored["embedding"], restored["head"])


def test_a_tree_that_cannot_be_stored_leaves_no_version(loft):
    with pytest.raises(InvalidInput, match=r"at state\.first: .*type object"):
        loft.save("bad", {"fine": np.ones(3), "state": Pair(1, object())})

    assert not list(loft.trees())


def test_a_callback_is_inert_until_trusted_and_survives_being_saved_again(loft):
    loft.save("schedule", {"rate": HostCallback(lambda step: 0.1 / step)})

    inert = loft.load("schedule")
    loft.save("copy", inert)

    with pytest.raises(InvalidInput, match="trust_callbacks=True"):
        inert["rate"](2)
    assert loft.load("copy", trust_callbacks=True)["rate"](2) == 0.05


@pytest.mark.parametrize(("job", "need"), [("torch_training", "torch"), ("flax_training", "flax")])
def test_training_resumed_in_a_new_process_has_the_losses_of_a_run_that_never_stopped(
    run_job, lanes, job, need
):
    needs.module(need)
    (losses,) = run_job(job, [])

    (resumed,) = run_job(job, lanes)

    assert len(set(losses)) == 8
    assert resumed == [losses] * 2 * len(lanes)


def test_smollm2_gives_the_logits_that_its_own_file_gives(loft):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    folder = needs.model_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokens = torch.tensor([[1, 504, 3575, 282, 4649, 314]])
    with torch.no_grad():
        expected = model(tokens).logits
    loft.push(folder / "model.safetensors", "smollm2")

    weights = loft.load("smollm2", framework="torch")
    tied = {**weights, "lm_head.weight": weights["model.embed_tokens.weight"]}
    model.to("meta")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    model.load_state_dict(tied, assign=True)

    with torch.no_grad():
        assert torch.equal(model(tokens).logits, expected)
