"""The checkpoint folders that the Hugging Face Trainer writes and reads."""

import copy
import glob
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedModel

from tensorloft.integrations import _ranks as ranks


def folder_of(parent: str | Path, step: int) -> Path:
    return Path(parent, f"checkpoint-{step}")


def step_of(folder: str | Path) -> int:
    return int(str(folder).rpartition("-")[2])


def write_times(parent: str) -> dict[int, int]:
    """Return, by step, when each checkpoint was finished. Its state is the last file written."""
    times = {}
    for path in Path(parent).glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError, FileNotFoundError):
            times[step_of(path.parent)] = path.stat().st_mtime_ns
    return times


def share_of(folder: Path) -> dict[str, Any] | None:
    """Return the arguments for this rank's part of a push, or None if it has no part.

    Each file is pushed by the lowest rank that sees it: on a shared disk, all by rank 0.
    """
    ranks.barrier()  # The Trainer does not wait for the other ranks' files.
    own = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    listings, save_ids = zip(*ranks.gather((own, uuid.uuid4().hex)), strict=True)
    taken: set[str] = set()
    others_files: dict[int, set[str]] = {}
    for rank, listing in enumerate(listings):
        if listing - taken or not rank:
            others_files[rank] = listing & taken
        taken |= listing
    if (rank := ranks.rank()) not in others_files:
        return None
    return {
        "exclude": [f"/{glob.escape(name)}" for name in others_files[rank]],
        "rank": list(others_files).index(rank),
        "world_size": len(others_files),
        "save_id": save_ids[0],
    }


def load_renamed_weights(model: Any, folder: Path, args: Any) -> None:
    """Load a model that is saved under other names than it has in memory, as Mixtral is.

    The Trainer only warns of those tensors. `from_pretrained` knows how to convert them.
    """
    if not isinstance(model, PreTrainedModel) or args.fsdp or args.deepspeed:
        return
    saved: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            saved.update(file.keys())
    if saved - set(model.state_dict()):
        config = copy.deepcopy(model.config)
        converted = type(model).from_pretrained(folder, config=config, dtype=model.dtype)
        model.load_state_dict(converted.state_dict())
