"""Running work that releases the GIL on a few threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

T = TypeVar("T")

CORES: Final = os.cpu_count() or 1


def run_in_parallel(work: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """Call `work` on every item. The first failure stops the rest, and is raised.

    The calling thread takes part, and no pool is kept. So this works after a fork, and while the
    interpreter waits at exit for a save to finish, where `concurrent.futures` refuses.
    """
    remaining = deque(items)
    failures: list[BaseException] = []

    def run() -> None:
        while not failures:
            try:
                item = remaining.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                failures.append(error)

    helpers = []
    for _ in range(min(threads, len(items)) - 1):
        helper = threading.Thread(target=run, name="tensorloft-transfer", daemon=True)
        try:
            helper.start()
        except RuntimeError:
            break
        helpers.append(helper)
    run()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
