"""Turning what a program writes to a terminal into the plain lines that stay on the screen."""

import re
from typing import Final

_ROW_CHARACTERS: Final = 64_000
_MOST_ROWS_HELD: Final = 100
_CONTROLS: Final = re.compile(
    r"(\n|\r|\x08+|\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?)"
)
_UP: Final = re.compile(r"\x1b\[(\d{0,4})[AF]")


class Screen:
    """The rows of one stream that its program may still redraw.

    Progress bars redraw whole rows, so text that follows a return to a row's start replaces it.
    """

    def __init__(self) -> None:
        self._rows = [""]
        self._row = 0
        self._is_at_start = False
        self._climbed = 0
        """How many rows the cursor has gone up since the last text."""

    @property
    def unfinished(self) -> str:
        return "\n".join(row for row in self._rows if row.strip())

    def feed(self, text: str) -> str:
        """Take more text, and return the lines that are now final."""
        if len(self._rows) == 1 and not (self._is_at_start or any(c in text for c in "\r\b\x1b")):
            lines, newline, self._rows[0] = (self._rows[0] + text).rpartition("\n")
            return lines + newline + self._overflow()
        reach = 0
        for number, token in enumerate(_CONTROLS.split(text)):
            if number % 2:
                self._control(token)
                reach = max(reach, self._climbed)
            elif token:
                self._write(token)
        if "\n" not in text:
            return self._overflow()
        # tqdm rests on the first of its rows, and rich on the last, from which it climbs again.
        held = min(reach, _MOST_ROWS_HELD) if self._row == len(self._rows) - 1 else 0
        count = max(0, self._row - held)
        lines = "".join(f"{row}\n" for row in self._rows[:count])
        self._rows, self._row = self._rows[count:], self._row - count
        return lines + self._overflow()

    def finish(self) -> str:
        """Return what is unfinished as final lines."""
        text, self._rows, self._row = self.unfinished, [""], 0
        return text and f"{text}\n"

    def _write(self, text: str) -> None:
        self._rows[self._row] = text if self._is_at_start else self._rows[self._row] + text
        self._is_at_start, self._climbed = False, 0

    def _control(self, token: str) -> None:
        if token == "\n":
            self._row += 1
            self._is_at_start = self._row < len(self._rows)
            if not self._is_at_start:
                self._rows.append("")
        elif token in ("\r", "\x1b[G", "\x1b[1G"):
            self._is_at_start = True
        elif token[0] == "\b":
            self._rows[self._row] = self._rows[self._row][: -len(token)]
        elif token == "\x1b[2K" or (token in ("\x1b[K", "\x1b[0K") and self._is_at_start):
            self._rows[self._row] = ""
        elif up := _UP.fullmatch(token):
            count = int(up[1] or 1)
            self._row, self._climbed = max(0, self._row - count), self._climbed + count
            self._is_at_start = True

    def _overflow(self) -> str:
        """Break a row that never ends. No secret has a space in it."""
        if len(row := self._rows[0]) <= _ROW_CHARACTERS or self._row:
            return ""
        line, _, rest = row.rpartition(" ")
        line, self._rows[0] = (line, rest) if len(rest) < _ROW_CHARACTERS else (row, "")
        return f"{line}\n"


def fold(text: str) -> str:
    """Return a whole output as plain lines, with only the last state of each progress bar."""
    screen = Screen()
    return screen.feed(text) + screen.finish()
