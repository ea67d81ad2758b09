import json
import random

import gguf
import numpy as np
import pytest

from tensorloft import GgufHeader, InvalidInput, TensorTable
from tests.client.formats.files import Q, floats, write_gguf
from tests.support import needs

QWEN35_BLOCK = [
    *("attn_norm.weight", "attn_qkv.weight", "attn_gate.weight", "ssm_beta.weight"),
    *("ssm_alpha.weight", "ssm_conv1d.weight", "ssm_dt.bias", "ssm_a", "ssm_norm.weight"),
    *("ssm_out.weight", "attn_q.weight", "attn_k.weight", "attn_v.weight", "attn_q_norm.weight"),
    *("attn_k_norm.weight", "attn_output.weight", "post_attention_norm.weight", "ffn_norm.weight"),
    *("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"),
]
TENSORS = {
    "output.weight": (gguf.quantize(floats(3, 64), Q.Q8_0), Q.Q8_0),
    "blk.1.attn_q.weight": floats(2, 5),
    "blk.0.attn_q.weight": floats(2, 5, dtype=np.float16),
    "token_embd.weight": floats(7),
}
ROWS = [
    ("output.weight", [64, 3], 8),
    ("blk.1.attn_q.weight", [5, 2], 0),
    ("blk.0.attn_q.weight", [5, 2], 1),
    ("token_embd.weight", [7], 0),
]


def in_read_order(table):
    return [table.tensors[index].name for index in table.read_order()]


def ordered(blocks, names):
    return in_read_order(TensorTable.from_rows(blocks, [(name, [32], 0) for name in names]))


def shuffled(names):
    return random.Random(0).sample(names, len(names))


def test_a_step_reads_the_embedding_each_block_the_norm_and_the_head():
    step = [
        "token_embd.weight",
        *(f"blk.{block}.{name}" for block in range(12) for name in QWEN35_BLOCK),
        *("output_norm.weight", "output.weight"),
    ]
    assert ordered(12, shuffled(step)) == step


def test_what_a_step_does_not_read_follows_in_table_order():
    unread = [
        *("blk.1.nextn.embed_tokens.weight", "blk.1.ffn_up.weight", "v.blk.0.attn_q.weight"),
        *("blk.0.mystery.weight", "blk.1.attn_norm.weight", "blk.00.attn_q.weight"),
    ]
    step = ["token_embd.weight", "blk.0.attn_q.weight", "blk.0.attn_q.bias", "output_norm.weight"]
    assert ordered(1, [*unread[:3], *reversed(step), *unread[3:]]) == step + unread


def test_a_huge_block_count_costs_nothing():
    assert ordered(10**18, ["output.weight", "blk.7.ffn_up.weight"])[0] == "blk.7.ffn_up.weight"


def test_tables_are_values():
    table = TensorTable.from_rows(2, ROWS)
    same = TensorTable.from_rows(np.uint32(2), ((n, np.array(d), Q(t)) for n, d, t in ROWS))
    assert table == same == TensorTable.from_rows(table.blocks, table.tensors)
    assert hash(table) == hash(same)
    assert table != TensorTable.from_rows(1, ROWS)
    assert table != TensorTable.from_rows(2, ROWS[::-1])
    row = table.tensors[0]
    assert (row.name, row.dims, row.type_id) == ("output.weight", (64, 3), 8)
    assert (row.dtype, row.shape, row.size_bytes) == ("Q8_0", (3, 64), 204)


@pytest.mark.parametrize(
    ("blocks", "rows", "cause"),
    [
        (1, [("w", [32], 4)], "unknown GGUF type id 4"),
        (1, [("w", [32], None)], "type id"),
        (1, [("w", [], 0)], "empty or zero"),
        (1, [("w", [4, 0], 0)], "empty or zero"),
        (1, [("w", [-4], 0)], "whole number"),
        (1, [("w", [4.0], 0)], "whole number"),
        (1, [("w", [48, 2], 8)], "whole blocks of 32"),
        (1, [("w", [2**40, 2**40], 0)], "limit"),
        (1, [("w", [4], 0)] * 2, "twice"),
        (1, [("w", 4, 0)], "a row must be"),
        (1, [(b"w", [4], 0)], "must be a string"),
        (-1, [], "number of blocks"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(blocks, rows, cause):
    with pytest.raises(InvalidInput, match=cause):
        TensorTable.from_rows(blocks, rows)


def test_a_file_and_every_form_of_its_header_give_one_table(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS)
    header = GgufHeader.read(path)
    ledger = {
        "metadata": dict(header.metadata),
        "tensors": [{"name": n, "dims": d, "type": t, "offset": 0} for n, d, t in ROWS],
    }
    by_name = {**ledger, "tensors": [(n, d, Q(t).name, 0) for n, d, t in ROWS]}
    start = path.read_bytes()[: header.data_offset]
    expected = TensorTable.from_rows(2, ROWS)

    assert TensorTable.of_gguf(path) == expected
    for form in header, gguf.GGUFReader(path), json.loads(json.dumps(ledger)), by_name, start:
        assert TensorTable.of_header(form) == expected


def test_a_header_needs_no_data_but_a_file_does(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS)
    path.write_bytes(path.read_bytes()[: GgufHeader.read(path).data_offset])

    assert TensorTable.of_header(GgufHeader.read(path)) == TensorTable.from_rows(2, ROWS)
    with pytest.raises(InvalidInput, match="truncated"):
        TensorTable.of_gguf(path)


@pytest.mark.parametrize(("total", "drafting", "blocks"), [(65, 1, 64), (2, 0, 2), (1, 3, 0)])
def test_drafting_blocks_are_not_the_steps(tmp_path, total, drafting, blocks):
    path = write_gguf(
        tmp_path / "m.gguf",
        TENSORS,
        blocks=total,
        describe=lambda writer: writer.add_nextn_predict_layers(drafting),
    )
    assert TensorTable.of_gguf(path).blocks == blocks
    assert TensorTable.of_header(gguf.GGUFReader(path)).blocks == blocks


def test_a_header_without_a_block_count_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"no block count, 'llama\.block_count'"):
        TensorTable.of_gguf(write_gguf(tmp_path / "m.gguf", TENSORS, blocks=None))
    with pytest.raises(InvalidInput, match=r"use TensorTable\.of_gguf"):
        TensorTable.of_header("m.gguf")


def test_a_stored_model_has_its_files_table(loft, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS, blocks=1)
    assert loft.table(loft.push(path, "m")) == TensorTable.from_rows(1, ROWS)


def test_a_stored_model_without_a_block_count_still_has_a_table(loft, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS, blocks=None)
    assert loft.table(loft.push(path, "m")) == TensorTable.from_rows(2, ROWS)


def test_a_saved_trees_table_has_every_tensor_and_nothing_else(loft):
    tree = {"a": [np.zeros((0, 3), np.uint8), np.array(1.5)], "step": 7}
    table = loft.table(loft.save("t", tree))
    assert [tuple(row) for row in table.tensors] == [("a.0", (3, 0), None), ("a.1", (), 28)]
    assert (table.blocks, table.read_order()) == (0, [0, 1])


@pytest.mark.parametrize("prefix", ["", "model.", "state.params.model.", "model.language_model."])
def test_hugging_face_names_are_known_under_any_prefix(loft, prefix):
    block = [
        *("input_layernorm.weight", "self_attn.q_proj.weight", "self_attn.q_proj.weight_scale"),
        *("self_attn.o_proj.weight", "post_attention_layernorm.weight", "mlp.gate.weight"),
        *(f"mlp.experts.{n}.{m}_proj.weight" for n in (2, 10) for m in ("gate", "up", "down")),
    ]
    step = [
        f"{prefix}embed_tokens.weight",
        *(f"{prefix}layers.{number}.{name}" for number in range(11) for name in block),
        *(f"{prefix}norm.weight", "lm_head.weight"),
    ]
    unread = [
        *(f"{prefix}layers.11.eh_proj.weight", f"{prefix}layers.11.input_layernorm.weight"),
        "vision_tower.layers.30.self_attn.q_proj.weight",
    ]
    table = loft.table(loft.save("t", dict.fromkeys(step + unread, floats(1))))
    assert table.blocks == 11
    assert in_read_order(table) == step + unread


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "phi3", "mixtral"])
def test_the_order_is_the_one_in_which_transformers_runs_its_modules(family):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_key_value_heads=2, intermediate_size=16, pad_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    ran = []
    for prefix, module in model.named_modules():
        own = [f"{prefix}.{name}" for name, _ in module.named_parameters(recurse=False)]
        module.register_forward_pre_hook(lambda *_, own=own: ran.extend(own))
    with torch.no_grad():
        model(torch.tensor([[1, 2]]))

    assert len(ran) > 12
    assert ordered(2, shuffled(ran)) == ran
