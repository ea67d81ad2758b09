"""A training job's output folder: its checkpoints by step, and the curves of a Trainer."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES
from tensorloft._formats.disk import SourceFile, reading
from tensorloft._values.weights.json_text import json_object

TRAINER_STATE: Final = "trainer_state.json"
_STEP_NAME: Final = re.compile(r"(?:(?:checkpoint|ckpt|step|global_step)[-_]?)?([0-9]{1,18})", re.I)


def checkpoint_folders(folder: Path) -> dict[int, Path]:
    """Return the subfolders that are named after a step, in the steps' order."""
    found: dict[int, Path] = {}
    with reading(folder):
        paths = sorted(folder.iterdir())
    for path in paths:
        match = _STEP_NAME.fullmatch(path.name)
        if match and os.path.isdir(path) and found.setdefault(int(match[1]), path) != path:
            raise InvalidInput(
                f"{found[int(match[1])]} and {path} are both of step {int(match[1])}; move one away"
            )
    if not found:
        raise InvalidInput(
            f"{folder} has no subfolder named after a step, such as checkpoint-500 or 500; to "
            "store one folder, use `push`"
        )
    return dict(sorted(found.items()))


def trainer_curves(checkpoint: Path) -> dict[int, dict[str, float]]:
    """Return by step what a Hugging Face Trainer had logged, under its usual tags."""
    if not os.path.exists(path := checkpoint / TRAINER_STATE):
        return {}
    file = SourceFile.of_any_kind(path)
    MANIFEST_BYTES.check(file.size_bytes, str(path))
    with file.open() as stream:
        history = json_object(stream.read(), str(path)).get("log_history", [])
    if not isinstance(history, list) or not all(
        isinstance(entry, dict) and type(entry.get("step")) is int for entry in history
    ):
        raise InvalidInput(f'the "log_history" of {path} is not a list of objects with a "step"')
    curves: dict[int, dict[str, float]] = defaultdict(dict)
    for entry in history:
        for name, value in entry.items():
            if name != "step" and type(value) in (int, float):
                curves[entry["step"]][_tag(name)] = value
    return dict(sorted(curves.items()))


def _tag(name: str) -> str:
    return name.replace("_", "/", 1) if name.startswith(("eval_", "test_")) else f"train/{name}"
