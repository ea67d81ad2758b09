"""Sorting a checkpoint's tensors into few enough groups to read on a board."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Final

from tensorloft._values.structure.paths import Path

MOST_GROUPS: Final = 12
WHOLE: Final = ""
"""The group of all the tensors."""
_OTHERS: Final = "(others)"
_NAME_CHARACTERS: Final = 200


def group_names(paths: Sequence[Path]) -> list[str]:
    """Return each tensor's group, which is "" for a tree that is one tensor.

    Each tensor is its own group if there are few. Otherwise numbers become `*`, which joins the
    same weight of every layer, and if that is not enough, names are cut short.
    """
    names = [_plain(".".join(map(str, path))) for path in paths]
    if len(set(names)) > MOST_GROUPS:
        names = [re.sub(r"(?<![A-Za-z0-9])[0-9]+", "*", name) for name in names]
    if len(set(names)) > MOST_GROUPS:
        names = [re.sub(r"[0-9]+", "*", name) for name in names]
    parts = {name: name.split(".") for name in names}
    depth = max(map(len, parts.values()), default=0)
    while depth > 1 and len({tuple(each[:depth]) for each in parts.values()}) > MOST_GROUPS:
        depth -= 1
    names = [".".join(parts[name][:depth]) for name in names]
    counts = Counter(names)
    if len(counts) <= MOST_GROUPS:
        return names
    kept = dict(counts.most_common(MOST_GROUPS - 1))
    return [name if name in kept else _OTHERS for name in names]


def _plain(name: str) -> str:
    """A slash would start another section of the board, and the catalog cannot hold NUL."""
    return name[:_NAME_CHARACTERS].replace("/", ".").replace("\0", "?")
