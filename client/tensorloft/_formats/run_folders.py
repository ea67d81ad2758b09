"""A training job's output folder: its checkpoints by step, and the curves of a Trainer."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Self

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES
from tensorloft._formats.detect import is_checkpoint
from tensorloft._formats.disk import SourceFile, reading
from tensorloft._formats.listing import Notice
from tensorloft._formats.orbax import is_orbax_checkpoint
from tensorloft._values.weights.json_text import json_object

TRAINER_STATE: Final = "trainer_state.json"
_STEP_NAME: Final = re.compile(r"(?:(?:checkpoint|ckpt|step|global_step)[-_]?)?([0-9]{1,18})", re.I)
# What gives away a folder that is named by a number which is no step.
_OTHER_FOLDERS: Final = {
    "meta.yaml": "an MLflow experiment",
    "[0-9a-f]" * 32 + "/artifacts": "an MLflow experiment",
    ".hydra": "a job of a Hydra sweep",
    "cout.txt": "a Sacred run",
    "*tfevents*": "a run with its own logs",
    "checkpoints": "a run with its own checkpoints",
    "checkpoint-[0-9]*/": "a run with its own checkpoints",
}


@dataclass(frozen=True)
class TrainerState:
    """What a Hugging Face Trainer wrote about its run in one checkpoint."""

    step: object
    history: list[dict[str, Any]]

    @classmethod
    def parse(cls, data: bytes, subject: str) -> Self:
        state = json_object(data, subject)
        history = state.get("log_history", [])
        if not isinstance(history, list) or not all(
            isinstance(entry, dict) and type(entry.get("step")) is int for entry in history
        ):
            raise InvalidInput(
                f'the "log_history" of {subject} is not a list of objects with a "step"'
            )
        return cls(state.get("global_step"), history)

    @classmethod
    def of(cls, checkpoint: Path) -> Self | None:
        if not os.path.exists(path := checkpoint / TRAINER_STATE):
            return None
        file = SourceFile.of_any_kind(path)
        MANIFEST_BYTES.check(file.size_bytes, str(path))
        with file.open() as stream:
            return cls.parse(stream.read(), str(path))

    def curves(self) -> dict[int, dict[str, float]]:
        """Return by step what had been logged, under the Trainer's usual tags."""
        curves: dict[int, dict[str, float]] = defaultdict(dict)
        for entry in self.history:
            for name, value in entry.items():
                if name != "step" and type(value) in (int, float):
                    curves[entry["step"]][_tag(name)] = value
        return dict(sorted(curves.items()))

    def follows(self, earlier: "TrainerState") -> bool:
        """Whether this run went through `earlier`. A Trainer keeps its log when it resumes."""
        if self.history[: len(earlier.history)] == earlier.history:
            return True
        own = {json.dumps(entry, sort_keys=True) for entry in self.history}  # NaN equals NaN here.
        return all(json.dumps(entry, sort_keys=True) in own for entry in earlier.history)


def checkpoint_folders(folder: Path, notice: Notice) -> dict[int, Path]:
    """Return the finished checkpoints of one run, in the order of their steps.

    `notice` is told of each checkpoint that is left out, and of numbers that may not be steps.

    Raises:
        InvalidInput: The folder has no checkpoints, or its numbered folders are something else.
    """
    with reading(folder):
        paths = sorted(filter(os.path.isdir, folder.iterdir()))
    found: dict[int, Path] = {}
    for path in paths:
        match = _STEP_NAME.fullmatch(path.name)
        if match and found.setdefault(int(match[1]), path) != path:
            raise InvalidInput(
                f"{found[int(match[1])]} and {path} both have step {int(match[1])}; move one of "
                "them out of the folder"
            )
    if not found:
        raise InvalidInput(
            f"{folder} has no subfolder named after a step, such as checkpoint-500 or 500; to "
            "store one folder, use `push`"
        )
    found = dict(sorted(found.items()))
    _check_numbers({step: path for step, path in found.items() if path.name.isdigit()}, notice)
    for path in paths:
        if not _STEP_NAME.fullmatch(path.name) and is_checkpoint(path):
            notice(f"skipped {path.name}/: its name gives no step, so store it with `push`")
    return _of_one_run(_finished(found, notice), notice)


def _check_numbers(numbered: Mapping[int, Path], notice: Notice) -> None:
    """A bare number may as well be a seed, a date, or the id of a job or of an experiment."""
    unsure = []
    for number, path in numbered.items():
        state = TrainerState.of(path)
        if (state and state.step == number) or is_orbax_checkpoint(path):
            continue
        kinds = [kind for pattern, kind in _OTHER_FOLDERS.items() if any(path.glob(pattern))]
        if state and type(state.step) is int:
            kinds.append(f"the result of a run of {state.step} steps")
        if kinds:
            raise InvalidInput(
                f"{path} is {kinds[0]}, and not a checkpoint of step {number}; import the folder "
                "that has one run's checkpoints, or store a single folder with `push`"
            )
        unsure.append(f"{path.name}/")
    if unsure:
        notice(
            f"the names of {', '.join(unsure[:3])}{' and more' * bool(unsure[3:])} are treated as "
            "steps, though nothing in those folders confirms it; if they are separate runs, delete "
            "this trial and `push` each one"
        )


def _finished(folders: dict[int, Path], notice: Notice) -> dict[int, Path]:
    """A Trainer writes its state last, so a newest folder without one was cut short."""
    *earlier, newest = (os.path.exists(path / TRAINER_STATE) for path in folders.values())
    if any(earlier) and not newest:
        notice(f"skipped {folders.pop(max(folders)).name}/: it has no {TRAINER_STATE} yet")
    return folders


def _of_one_run(folders: dict[int, Path], notice: Notice) -> dict[int, Path]:
    """Leave out what another run wrote, whose weights would get the last checkpoint's scores."""
    *earlier, (_, last) = folders.items()
    if newest := TrainerState.of(last):
        for step, path in earlier:
            if (state := TrainerState.of(path)) and not newest.follows(state):
                del folders[step]
                notice(
                    f"skipped {path.name}/: its log differs from that of {last.name}/, so another "
                    "run wrote it; move it to a folder of its own, and import that as another trial"
                )
    return folders


def _tag(name: str) -> str:
    return name.replace("_", "/", 1) if name.startswith(("eval_", "test_")) else f"train/{name}"
