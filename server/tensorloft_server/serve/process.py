"""The settings of the process itself."""

import ctypes
import gc
import resource
from contextlib import suppress
from typing import Final

_FILES: Final = 10_240
_M_ARENA_MAX: Final = -8


def raise_open_file_limit() -> None:
    """Every connection is a descriptor, and the usual soft limit is only 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def limit_malloc_arenas() -> None:
    """glibc gives threads up to eight heaps a core, and each keeps the most that it has held."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def tune_garbage_collector() -> None:
    """Call once all is set up, so that a large tree does not set off walks through all of it."""
    gc.freeze()
    gc.set_threshold(20_000)
