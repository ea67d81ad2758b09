"""What the ranks of a PyTorch job tell each other. A job without a process group is one rank."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from tensorloft import Conflict, InvalidInput


def has_ranks() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def rank() -> int:
    return int(dist.get_rank()) if has_ranks() else 0


def barrier() -> None:
    if has_ranks():
        dist.barrier()


def gather(value: Any) -> list[Any]:
    """Return every rank's value, in their order."""
    if not has_ranks():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def together(work: Callable[[], Any], takes_part: bool) -> Any:
    """Do `work` on the ranks that take part, and return rank 0's result to all.

    If it fails on one rank, it raises on all, so that none is left waiting.
    """
    try:
        result = work() if takes_part else None
    except Exception as error:
        gather((None, f"rank {rank()} failed: {error}"))
        raise
    results, failures = zip(*gather((None if rank() else result, "")), strict=True)
    if any(failures):
        raise Conflict(next(filter(None, failures)))
    return results[0]


def after_rank_zero(work: Callable[[], object]) -> None:
    """Do `work` on each other machine's first rank, and then on the rest, who find its files."""
    is_first = os.environ.get("LOCAL_RANK") == "0"
    together(work, bool(rank()) and is_first)
    together(work, bool(rank()) and not is_first)


def check_same_step(step: int, remedy: str) -> None:
    if len(steps := set(gather(step))) > 1:
        raise InvalidInput(f"the ranks begin at different steps, {sorted(steps)}; {remedy}")
