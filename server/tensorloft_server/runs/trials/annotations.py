"""A trial's labels and its note."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.runs.tables import trials


@dataclass(frozen=True)
class Annotation:
    """A checked change to the labels, the note or both, as `Annotation` in the proto."""

    labels: Sequence[str] | None = None
    note: str | None = None
    time: float = 0
    is_from_launch: bool = False


def label_lines(labels: Sequence[str]) -> str:
    """Return labels as they are stored: each between line breaks, which no label can hold."""
    return "\n".join(["", *labels, ""]) if labels else ""


def annotate(connection: sa.Connection, trial_id: int, annotation: Annotation) -> None:
    query = sa.select(trials.c.annotated_json).filter_by(id=trial_id)
    if (stored := connection.scalar(query.with_for_update(key_share=True))) is None:
        raise NotFound(f"trial {trial_id} was deleted")
    history, changes, now = json.loads(stored), {}, time.time()
    lines = None if annotation.labels is None else label_lines(annotation.labels)
    for column, value in ("label_lines", lines), ("note", annotation.note):
        if value is None:
            continue
        last = history.setdefault(column, {"time": 0, "launch": ""})
        if annotation.is_from_launch:
            if (digest := hashlib.sha256(value.encode()).hexdigest()[:16]) == last["launch"]:
                continue
            last["launch"] = digest
        if not annotation.time or annotation.time >= last["time"]:
            last["time"], changes[column] = min(annotation.time or now, now), value
    changes["annotated_json"] = json.dumps(history)
    connection.execute(trials.update().filter_by(id=trial_id).values(**changes))
