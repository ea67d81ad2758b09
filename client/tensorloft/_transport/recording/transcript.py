"""Turning what a tap has copied into the parts of an attempt's output."""

import itertools
import operator
import re
from collections import defaultdict
from typing import Final

from tensorloft._core.kept_output import HEAD_BYTES, TAIL_BYTES, UNFINISHED_BYTES, shortened
from tensorloft._core.masking import mask_secrets
from tensorloft._core.terminal import Screen
from tensorloft._transport.recording.taps import Tap
from tensorloft.proto.v1.records_pb2 import OutputPart

_OPEN_KEY: Final = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----\n(?:[A-Za-z\d+/=]+\n)*\Z")
_KEY_LINES: Final = re.compile(r"(?:[A-Za-z\d+/=]+\n)*(?:-----END [A-Z ]*-----\n)?")


class Transcript:
    """Folds and masks one attempt's output. Only the outbox's dispatcher uses it."""

    def __init__(self, tap: Tap) -> None:
        self.end = 0
        """The bytes of all whole lines so far."""
        self._writes = tap.writes
        self._screens: dict[int, Screen] = defaultdict(Screen)
        self._unfinished = ""
        self._is_in_key = False

    def take(self, *, is_last: bool) -> list[OutputPart]:
        """Return what is new. Of a flood, that is only what the server would keep."""
        if not (self._writes or is_last):
            return []
        writes = [self._writes.popleft() for _ in range(len(self._writes))]
        lines = [
            self._screens[stream].feed("".join([t for _, t in group if isinstance(t, str)]))
            for stream, group in itertools.groupby(writes, operator.itemgetter(0))
        ]
        if is_last:
            lines += [screen.finish() for screen in self._screens.values()]
        text, parts = "".join(lines), []
        room = max(0, HEAD_BYTES - self.end)
        if len(text) > room + TAIL_BYTES:
            head_end = text.rfind("\n", 0, room) + 1
            tail_start = max(head_end, text.rfind("\n", 0, len(text) - TAIL_BYTES) + 1)
            parts.append(self._part(text[:head_end]))
            self._note_key(middle := text[head_end:tail_start])
            self.end += len(middle.encode(errors="replace"))
            text = text[tail_start:]
        parts.append(self._part(text))
        rows = (each.unfinished for each in self._screens.values())
        unfinished = "" if self._is_in_key else "\n".join(filter(None, rows))
        if not text and unfinished == self._unfinished:
            return []
        self._unfinished = unfinished
        if unfinished:
            parts[-1].unfinished = shortened(_safe(unfinished), UNFINISHED_BYTES // 4)
        return parts

    def _part(self, lines: str) -> OutputPart:
        if self._is_in_key and (rest := _KEY_LINES.match(lines)):
            self._is_in_key = rest.end() == len(lines) and not lines.endswith("-\n")
            lines = lines[rest.end() :]
        if not lines:
            return OutputPart(offset=self.end)
        self._note_key(lines)
        text = _safe(lines).removesuffix("\n") + "\n"
        # The server keeps no more than this of one line either, and a request is limited.
        part = OutputPart(offset=self.end, text=shortened(text, 2 * (HEAD_BYTES + TAIL_BYTES)))
        self.end += len(part.text.encode())
        return part

    def _note_key(self, lines: str) -> None:
        """A private key is the one secret of several lines, and the rest may be printed later."""
        self._is_in_key = bool(_OPEN_KEY.search(lines))


def _safe(text: str) -> str:
    return mask_secrets(text.encode(errors="backslashreplace").decode())
