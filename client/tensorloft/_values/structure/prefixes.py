"""State dicts whose keys differ only by what a wrapper around the model has put in them."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Final

from tensorloft._values.structure.paths import Path

# The attributes under which torch.compile, DistributedDataParallel and DataParallel, FSDP and
# activation checkpointing keep the module that they wrap, which may be any part of a model.
_WRAPPERS: Final = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def pair_unwrapped(own: Iterable[Path], stored: Iterable[Path]) -> dict[Path, Path]:
    """Map each of `own` to the stored path that differs only by wrappers, where that is certain."""
    ours, theirs = _by_unwrapped(own), _by_unwrapped(stored)
    return {path: theirs[plain] for plain, path in ours.items() if plain in theirs}


def _by_unwrapped(paths: Iterable[Path]) -> dict[Path, Path]:
    plain = {
        path: tuple(_unwrapped(k) if isinstance(k, str) else k for k in path) for path in paths
    }
    counts = Counter(plain.values())
    return {each: path for path, each in plain.items() if counts[each] == 1}


def _unwrapped(key: str) -> str:
    *modules, name = key.split(".")
    return ".".join([*(each for each in modules if each not in _WRAPPERS), name])


def without_wrappers(names: Iterable[str]) -> list[str]:
    """Return a state dict's keys as the bare model has them.

    A model may call a part of its own "module", so that goes only from the front of every key.
    """
    certain = set(_WRAPPERS) - {"module"}
    plain = [".".join(key for key in name.split(".") if key not in certain) for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    return plain


def prefix_advice(stored: Collection[Path], own: Collection[Path], owner: str) -> str | None:
    """Name the prefix that explains why these paths have no counterparts, if there is one."""
    sides = ("the version", stored, own), (owner, own, stored)
    for side, longer, shorter in sides:
        if prefix := _prefix(longer, set(shorter)):
            return (
                f"the keys of {side} have the prefix {prefix[:200]!r}, as the keys of a wrapped "
                "model do; pass a state dict whose keys have the same prefix as the stored ones"
            )
    return None


def _prefix(longer: Iterable[Path], shorter: set[Path]) -> str | None:
    """Return what most of `shorter` would need in front of their last keys to be in `longer`."""
    counts = Counter(
        key[: at + 1]
        for *parents, key in filter(None, longer)
        if isinstance(key, str)
        for at, character in enumerate(key)
        if character == "." and (*parents, key[at + 1 :]) in shorter
    )
    return next((each for each, count in counts.most_common(1) if 2 * count > len(shorter)), None)
