"""What each tensor of a checkpoint is for, and the order of a model's layers, told from names."""

import enum
import re
from collections.abc import Iterator, Sequence
from typing import Final

from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Key, Path, dotted
from tensorloft._values.structure.treedefs import LEAF


class Part(enum.IntEnum):
    """What a tensor is for. Numbered in the order in which a diff lists them."""

    WEIGHT = 0
    BUFFER = 1
    """The model has it, and no gradient changes it. An averaged copy of the model counts too."""
    OPTIMIZER = 2
    OTHER = 3
    """A counter, a score, a random generator's state, or no tensor at all."""


_SEPARATOR: Final = re.compile(r"[./]")
# Each of these must match one whole word of a name, which is what lies between its dots.
_OPTIMIZER: Final = re.compile(
    r"(\w+_)?(opt|optim|optimi[sz]ers?)(_?states?(_dict)?|_[a-z0-9])?|\w*exp_avg\w*|square_avg"
    r"|momentum(_buffer)?|velocity|trace|moments?|adamw?(_[mv])?|param_groups|grads|gradients"
)
_BOOKKEEPING: Final = re.compile(
    r"callbacks|loops|(lr_)?schedulers?|(grad_|loss_)?scaler|\w*rngs?(_states?)?|random_states?"
    r"|(\w+_)?metrics|hyper_parameters|hparams|history|losses|datamodule|dataloader|replay(_buffer)?"
)
_BUFFER: Final = re.compile(
    r"(running|moving)_\w+|batch_stats|num_batches_tracked|\w*inv_freq|freqs(_\w+)?|\w+_cached"
    r"|(\w+_)?mask|masked_bias|(min|max)_val|\w*amax\w*|weight_u|_[uv]|cluster_size|embed_avg"
    r"|e_score_correction_bias|expert_bias|queue|buffers|cache|ema(_\w+)?|\w+_ema|teacher"
    r"|target(_(net|network|params|model))?|ref_model"
)
_MOMENTS: Final = {"mu": "nu", "nu": "mu", "m": "v", "v": "m"}
"""Adam's two moments. Either word alone may name a layer, as in `attention.v`."""

_FIRST: Final = re.compile(r"\w*emb(ed\w*|d)?|wte|wpe|stem|conv_in|input(_\w+)?|encoder|backbone")
_NORM: Final = re.compile(r"norm|ln_f|final_\w*norm|output_norm")
_LAST: Final = re.compile(r"(\w+_)?heads?|classifier|pooler|score|fc|out(put)?|conv_out|unembed")


def parts_of(paths: Sequence[Path], shapes: Sequence[Sequence[int]]) -> list[Part]:
    """Return what each of a tree's tensors is for."""
    words = [tuple(_SEPARATOR.split(dotted(path).lower())) for path in paths]
    moments = {each[: at + 1] for each in words for at, word in enumerate(each) if word in _MOMENTS}
    paired = {each for each in moments if (*each[:-1], _MOMENTS[each[-1]]) in moments}
    known = {word: _part_named(word) for word in {word for each in words for word in each}}
    found = []
    for own, shape in zip(words, shapes, strict=True):
        part = max(map(known.__getitem__, own))
        if paired and any(own[:end] in paired for end in range(1, len(own) + 1)):
            part = max(part, Part.OPTIMIZER)
        found.append(part if shape or len(paths) == 1 else Part.OTHER)
    return found


def in_model_order(outline: Outline) -> list[int]:
    """Return the leaf numbers in the order of the model's layers.

    That is the order in which the keys were inserted. Where they were sorted, as by JAX and by
    safetensors, numbers count by their value, embeddings come first, and a head comes last.
    """
    origin, count = outline.manifest.origin, len(outline.leaf_nodes)
    if origin.format != "safetensors" and sorted(origin.table_order) == list(range(count)):
        return list(origin.table_order)
    numbers = {node: number for number, node in enumerate(outline.leaf_nodes)}
    found, stack = [], [outline.root]
    while stack:
        if outline.types[node := stack.pop()] == LEAF:
            found.append(numbers[node])
        else:
            stack += reversed(list(_children_in_order(outline, node)))
    return found


def _part_named(word: str) -> Part:
    if _BOOKKEEPING.fullmatch(word):
        return Part.OTHER
    if _OPTIMIZER.fullmatch(word):
        return Part.OPTIMIZER
    return Part.BUFFER if _BUFFER.fullmatch(word) else Part.WEIGHT


def _children_in_order(outline: Outline, node: int) -> Iterator[int]:
    keys, annotation = outline.keys(node), outline.annotations.get(node)
    order = list(annotation.order if annotation and annotation.order else range(len(keys)))
    names = [key for at in order if isinstance(key := keys[at], str)]
    is_file = outline.manifest.origin.format == "safetensors"
    if len(names) == len(keys) and (is_file or names == sorted(names)):
        order.sort(key=lambda at: _place(keys[at]))
    return map(outline.children(node).__getitem__, order)


def _place(key: Key) -> list[tuple[int, list[tuple[int, str]]]]:
    place = []
    for word in _SEPARATOR.split(str(key).lower()):
        stage = 2 if _LAST.fullmatch(word) else 1 if _NORM.fullmatch(word) else 0
        # A number sorts by its length and then by its digits, so that 10 follows 9.
        runs = [(len(run) * run.isdigit(), run) for run in re.split("([0-9]+)", word)]
        place.append((-1 if _FIRST.fullmatch(word) else stage, runs))
    return place
