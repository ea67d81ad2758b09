"""What `serve` does through the public client once it is up: its PATHs and the demo."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tensorloft._settings import Settings


@contextmanager
def welcome(
    connection: Mapping[str, str], settings: Settings, paths: Sequence[Path], demo: bool
) -> Iterator[Callable[[], None]]:
    yield lambda: None
