"""Pages of a table that shares its web page with other tables."""

from collections.abc import Sequence
from typing import Final, TypeVar

from tensorloft_server.web.console.page_requests import PageRequest, Rows, whole_number

T = TypeVar("T")

_ROWS: Final = 10


def section_rows(page: PageRequest, section: str, rows: Sequence[T]) -> Rows[T]:
    """Return the rows that the query's `section` asks for. Their links lead back to the section."""
    last = max(len(rows) - 1, 0) // _ROWS * _ROWS
    start = min(whole_number(page.query(section) or "0"), last)
    end = min(start + _ROWS, len(rows))

    def link(to: int) -> str:
        return f"{page.link(**{section: to, 'from': page.query('from')})}#{section}"

    return Rows(
        rows[start:end],
        next=link(end) if end < len(rows) else None,
        previous=link(max(start - _ROWS, 0)) if start else None,
        first=link(0) if start > _ROWS else None,
        last=link(last) if end < last else None,
        place=f"{start + 1:,} to {end:,} of {len(rows):,}",
        total=len(rows),
    )
