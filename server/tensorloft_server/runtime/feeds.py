"""How an endless stream says what it waits for, so that it can wait without a thread.

Such a stream is a generator. When it has nothing to send it yields a `Wait`, with no transaction
open. Once resumed it reads the catalog again, and may find that nothing has changed.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias, TypeVar

import sqlalchemy as sa

from tensorloft._core.errors import Unavailable

T = TypeVar("T")
U = TypeVar("U")

_POLL_S: Final = 0.25

Feed: TypeAlias = Callable[[sa.Connection, Sequence[Any]], Mapping[Any, object]]
"""Reads a mark for each of many keys at once. A mark changes when what its key names does."""


class Wait:
    """Asks for a stream to be resumed when the mark of one of these keys has changed."""

    def __init__(self, *topics: tuple[Feed, Hashable]) -> None:
        self.topics = topics


def map_news(convert: Callable[[T], U], stream: Iterable[T | Wait]) -> Iterator[U | Wait]:
    """Convert what a stream sends, and pass its waits on."""
    for item in stream:
        yield item if isinstance(item, Wait) else convert(item)


def polled(
    stream: Iterable[T | Wait], stopping: threading.Event, wanted: Callable[[], bool]
) -> Iterator[T]:
    """Run a stream on a thread that can be spared, which sleeps at each wait while `wanted()`."""
    for item in stream:
        if not isinstance(item, Wait):
            yield item
        elif stopping.wait(_POLL_S):
            raise Unavailable("the server is stopping; try again")
        elif not wanted():
            return
