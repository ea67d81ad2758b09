"""The pauses between the tries of a request, and which HTTP responses deserve another."""

import math
import random
import time
from typing import Final

_TRANSIENT_STATUSES: Final = frozenset({408, 429, 500, 502, 503, 504})
_jitter: Final = random.SystemRandom()  # The global generator belongs to the training script.


class Backoff:
    """Pauses that double, with jitter, for `total_s` from the first failure or for `tries`."""

    def __init__(
        self, total_s: float, first_s: float, longest_s: float, tries: float = math.inf
    ) -> None:
        self._total_s = total_s
        self._next_s = first_s
        self._longest_s = longest_s
        self._tries_left = tries
        self._give_up_at: float | None = None

    def pause(self, least_s: float = 0) -> bool:
        """Wait for the next try, after one has failed. Return False at once if there is none."""
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + self._total_s
        self._tries_left -= 1
        left_s = self._give_up_at - time.monotonic()
        if left_s <= 0 or self._tries_left <= 0:
            return False
        time.sleep(min(left_s, least_s + _jitter.uniform(0.5, 1) * self._next_s))
        self._next_s = min(2 * self._next_s, self._longest_s)
        return True


def is_transient(status: int, body: bytes) -> bool:
    """Say whether the same request may work later. S3 answers 400 to a body that has paused."""
    return status in _TRANSIENT_STATUSES or b"<Code>RequestTimeout<" in body
