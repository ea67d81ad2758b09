"""Reporting the progress of a transfer."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tensorloft._core.text import printable

Progress: TypeAlias = Callable[[int, int], None]
"""A callback that receives the bytes done and the total bytes. Any thread may call it."""


@contextmanager
def byte_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `report(done_bytes, total_bytes)`, which draws a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done_bytes, total_bytes: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        console=console.Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
