"""What a trial's labels and its note may be, for both sides."""

from collections.abc import Iterable

from tensorloft._core.limits import LABELS, NOTE_BYTES
from tensorloft._core.names import check_name


def checked_labels(labels: Iterable[str]) -> list[str]:
    """Return the labels without repeats or spaces around them, or raise `InvalidInput`."""
    found = list(dict.fromkeys(check_name(each, "label").strip() for each in labels))
    LABELS.check(len(found), "this list of labels")
    return found


def checked_note(note: str) -> str:
    """Return the note as both databases can hold it, or raise `LimitExceeded`."""
    note = note.replace("\0", "\N{REPLACEMENT CHARACTER}")
    NOTE_BYTES.check(len(note.encode()), "this note")
    return note
