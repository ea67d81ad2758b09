"""The order in which one step of a transformer reads its weights, known from their names."""

import re
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

# No flat list is exact for every architecture. These keep each family's order where families
# agree, so what is promised is the order of the blocks.
BLOCK_READS: Final = (
    *("attn_norm", "attn_norm_2", "attn_qkv", "attn_gate"),
    *("ssm_in", "ssm_ba", "ssm_beta", "ssm_alpha", "ssm_conv1d", "ssm_x", "ssm_dt_norm"),
    *("ssm_b_norm", "ssm_c_norm", "ssm_dt", "ssm_a", "ssm_d", "ssm_norm", "ssm_out"),
    *("attn_q_a", "attn_q_a_norm", "attn_q_b", "attn_q", "attn_k", "attn_v"),
    *("attn_q_norm", "attn_k_norm", "attn_kv_a_mqa", "attn_kv_a_norm", "attn_kv_b"),
    *("attn_k_b", "attn_sinks", "attn_v_b", "attn_output", "post_attention_norm"),
    *("ffn_norm", "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_inp", "exp_probs_b"),
    *("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
    *("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "ffn_gate_inp_shexp", "post_ffw_norm"),
)
"""GGUF's names after `blk.N.`. Each stands for the bare name, then `.weight`, then `.bias`."""

_ATTENTION: Final = (
    *("qkv_proj", "q_a_proj", "q_a_layernorm", "q_b_proj", "q_proj", "k_proj", "v_proj"),
    *("q_norm", "k_norm", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "sinks"),
    *("o_proj", "dense"),
)
_FEED_FORWARD: Final = (
    *("gate_up_proj", "gate_proj", "up_proj", "down_proj", "c_fc", "c_proj", "fc1", "fc2"),
    *("gate", "router", "experts", "shared_experts", "shared_expert", "shared_expert_gate"),
)
_HUGGING_FACE_BLOCK_READS: Final = (
    *("input_layernorm", "ln_1", "attn.c_attn", "attn.c_proj"),
    *(f"self_attn.{name}" for name in _ATTENTION),
    *("post_attention_layernorm", "pre_feedforward_layernorm", "ln_2"),
    *(f"mlp.{name}" for name in _FEED_FORWARD),
    *("block_sparse_moe.gate", "block_sparse_moe.experts", "post_feedforward_layernorm"),
)
# What follows a module's name, such as `3.up_proj.weight` after `mlp.experts`, sorts by these.
_INNER_PARTS: Final = (*_FEED_FORWARD, "w1", "w3", "w2", "weight", "bias")

_EMBEDDINGS: Final = ("token_embd", "embed_tokens", "wte")
_BEFORE_BLOCKS: Final = (
    *_EMBEDDINGS,
    *("token_types", "position_embd", "wpe", "token_embd_norm"),
    *("rope_freqs", "rope_factors_long", "rope_factors_short"),
)
_AFTER_BLOCKS: Final = ("output_norm", "norm", "ln_f", "final_layernorm", "output")
_HEAD: Final = "lm_head"  # It lies beside the model, so outside the root of all the other names.

_USUAL_ROOTS: Final = ("", "model.", "transformer.")
_BLOCK: Final = re.compile(r"(blk|layers|h)\.(0|[1-9][0-9]{0,8})\.(.+)", re.DOTALL)
_DRAFTING: Final = ("nextn.", "eh_proj.")


def _ranks(names: Sequence[str], suffixes: Sequence[str] = ("",)) -> Mapping[str, int]:
    full_names = [name + suffix for name in names for suffix in suffixes]
    return {name: rank for rank, name in enumerate(full_names)}


_SUFFIXES: Final = ("", ".weight", ".bias")
_BEFORE_RANKS: Final = _ranks(_BEFORE_BLOCKS, _SUFFIXES)
_GGUF_RANKS: Final = _ranks(BLOCK_READS, _SUFFIXES)
_HUGGING_FACE_RANKS: Final = _ranks(_HUGGING_FACE_BLOCK_READS)
_INNER_RANKS: Final = _ranks(_INNER_PARTS)
_AFTER_RANKS: Final = _ranks(_AFTER_BLOCKS, _SUFFIXES)
_HEAD_RANKS: Final = _ranks([_HEAD], _SUFFIXES)
_EMBEDDING_ENDS: Final = tuple(f".{name}.weight" for name in _EMBEDDINGS)

_BEFORE, _BLOCKS, _AFTER, _LAST = range(4)


class _SortKey(NamedTuple):
    """The sort key of a tensor in the read order."""

    stage: int
    block: int
    rank: tuple[int, ...]


def read_order(names: Sequence[str], blocks: int) -> list[int]:
    """Return every index of `names`: those that a step of `blocks` blocks reads, then the rest."""
    places = _sort_keys(names, _root(names))
    read = [i for i, place in places.items() if place.stage != _BLOCKS or place.block < blocks]
    read.sort(key=places.__getitem__)
    taken = set(read)
    return read + [index for index in range(len(names)) if index not in taken]


def count_blocks(names: Sequence[str]) -> int:
    """Return how many blocks a step runs, as far as the names alone tell."""
    root = _root(names)
    matches = [_BLOCK.fullmatch(name, len(root)) for name in names if name.startswith(root)]
    drafting = [int(match[2]) for match in matches if match and match[3].startswith(_DRAFTING)]
    return min(drafting, default=max((int(match[2]) + 1 for match in matches if match), default=0))


def _root(names: Sequence[str]) -> str:
    """Find the language model's prefix, in a table that may hold a vision tower or optimiser."""
    embeddings = (name for name in names if name.endswith(_EMBEDDING_ENDS))
    nested = min(embeddings, key=lambda name: name.count("."), default=None)
    roots = [*_USUAL_ROOTS, *([nested.rsplit(".", 2)[0] + "."] if nested else [])]
    return max(roots, key=lambda root: len(_sort_keys(names, root)))


def _sort_keys(names: Sequence[str], root: str) -> dict[int, _SortKey]:
    found = ((index, _sort_key(name, root)) for index, name in enumerate(names))
    return {index: place for index, place in found if place}


def _sort_key(name: str, root: str) -> _SortKey | None:
    if _HEAD in name:
        start = name.index(_HEAD)
        if name[start:] in _HEAD_RANKS and root.startswith(name[:start]):
            return _SortKey(_LAST, 0, (_HEAD_RANKS[name[start:]],))
    if not name.startswith(root):
        return None
    name = name[len(root) :]
    if name in _BEFORE_RANKS:
        return _SortKey(_BEFORE, 0, (_BEFORE_RANKS[name],))
    if name in _AFTER_RANKS:
        return _SortKey(_AFTER, 0, (_AFTER_RANKS[name],))
    if not (match := _BLOCK.fullmatch(name)):
        return None
    rank: tuple[int, ...] | None
    if match[1] == "blk":
        rank = (_GGUF_RANKS[match[3]],) if match[3] in _GGUF_RANKS else None
    else:
        rank = _hugging_face_rank(match[3].split("."))
    return _SortKey(_BLOCKS, int(match[2]), rank) if rank else None


def _hugging_face_rank(parts: Sequence[str]) -> tuple[int, ...] | None:
    """Rank anything under a known module, so that scales and experts go with their weights."""
    for length in (2, 1):
        if (module := ".".join(parts[:length])) in _HUGGING_FACE_RANKS:
            return (_HUGGING_FACE_RANKS[module], *map(_inner_rank, parts[length:]))
    return None


def _inner_rank(part: str) -> int:
    if part.isdecimal() and len(part) < 10:
        return int(part)
    return _INNER_RANKS.get(part, len(_INNER_RANKS))
