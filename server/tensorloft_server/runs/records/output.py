"""Storing and reading an attempt's output, of which the beginning and the end are kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.kept_output import HEAD_BYTES, TAIL_BYTES, UNFINISHED_BYTES, left_out
from tensorloft._core.limits import KIB
from tensorloft_server.runs.record_tables import attempt_output as table

_ROW_BYTES: Final = 16 * KIB
_GREATEST_OFFSET: Final = 1 << 62
_END: Final = table.c.start + sa.func.length(table.c.data)
_ROWS: Final = sa.select(table.c.start, table.c.data)


@dataclass(frozen=True)
class Part:
    """Whole lines from an offset on, and what follows them for now."""

    offset: int
    data: bytes
    unfinished: bytes

    def __post_init__(self) -> None:
        check_offset(self.offset)
        if len(self.unfinished) > UNFINISHED_BYTES:
            raise InvalidInput(
                f"`unfinished` has over {UNFINISHED_BYTES:,} bytes; send some of those bytes in "
                "`text`"
            )


def check_offset(offset: int) -> None:
    if not 0 <= offset < _GREATEST_OFFSET:
        raise InvalidInput(
            f"the offset is {offset}; pass the number of bytes of output that come before this "
            "position"
        )


def append(
    connection: sa.Connection, attempt_id: int, end: int, parts: Sequence[Part]
) -> dict[str, object]:
    """Store what lies past `end`, and return the changes to the attempt's `attempt_records`."""
    change: dict[str, object] = {}
    runs: list[tuple[int, bytearray]] = []
    old_end = end
    for part in parts:
        if part.offset + len(part.data) < end:
            continue
        if new := part.data[max(0, end - part.offset) :]:
            if not runs or part.offset > end:
                runs.append((max(end, part.offset), bytearray()))
            runs[-1][1].extend(new)
        end = part.offset + len(part.data)
        change = {"output_end": end, "unfinished": part.unfinished}
    if not runs:
        return change
    own = table.c.attempt_id == attempt_id
    if runs[0][0] == old_end > 0:  # A line at a time would otherwise take a row each.
        last = connection.execute(_ROWS.where(own).order_by(table.c.start.desc()).limit(1)).first()
        if last and last.start + len(last.data) == old_end:
            connection.execute(table.delete().where(own, table.c.start == last.start))
            runs[0] = last.start, bytearray(last.data) + runs[0][1]
    rows = [
        {"attempt_id": attempt_id, "start": start, "data": data}
        for run in runs
        for start, data in _rows(*run)
        if start + len(data) <= HEAD_BYTES or start >= end - TAIL_BYTES
    ]
    if end > HEAD_BYTES + TAIL_BYTES:
        in_middle = table.c.start < end - TAIL_BYTES, _END > HEAD_BYTES
        connection.execute(table.delete().where(own, *in_middle))
    if rows:
        connection.execute(table.insert(), rows)
    return change


def read(connection: sa.Connection, attempt_id: int, offset: int, end: int, last_lines: int) -> str:
    """Return the lines from `offset` to `end`, or with `last_lines` only so many of them."""
    query = _ROWS.where(
        table.c.attempt_id == attempt_id, table.c.start.between(offset - _ROW_BYTES, end - 1)
    )
    pieces: list[bytes] = []
    line_count = 0
    with connection.execute(query.order_by(table.c.start.desc())) as rows:
        for start, data in rows:
            if not (data := data[max(0, offset - start) : end - start]):
                break
            if missing := end - max(start, offset) - len(data):
                pieces.append(b"\n" * (not data.endswith(b"\n")) + left_out(missing).encode())
            pieces.append(data)
            end, line_count = max(start, offset), line_count + data.count(b"\n")
            if 0 < last_lines < line_count:
                break
    if end > offset and not 0 < last_lines < line_count:
        pieces.append(left_out(end - offset).encode())
    text = b"".join(reversed(pieces)).decode(errors="replace")
    return "\n".join(text.split("\n")[-last_lines - 1 :]) if last_lines else text


def _rows(start: int, data: bytearray) -> Iterator[tuple[int, bytes]]:
    """Cut at the ends of lines, unless a line is longer than a row."""
    at = 0
    while at < len(data):
        cut = at + _ROW_BYTES
        if cut < len(data):
            cut = data.rfind(b"\n", at, cut) + 1 or cut
        yield start + at, bytes(data[at:cut])
        at = cut
