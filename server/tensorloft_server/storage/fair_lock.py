"""A lock that is granted in the order asked."""

import threading
from collections import deque


class FairLock:
    """Unlike `threading.Lock`, it is not won again and again by a loop that has just let it go."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._turns: deque[threading.Lock] = deque()  # The holder's is first.

    def acquire(self, timeout_s: float) -> bool:
        """Wait for everyone who asked earlier, and say whether the lock was got in time."""
        turn = threading.Lock()
        turn.acquire()
        with self._guard:
            self._turns.append(turn)
            if len(self._turns) == 1:
                return True
        is_granted = False
        try:
            is_granted = turn.acquire(timeout=timeout_s)
        finally:
            if not is_granted:
                self._leave(turn)
        return is_granted

    def release(self) -> None:
        self._leave(self._turns[0])

    def _leave(self, turn: threading.Lock) -> None:
        with self._guard:
            was_first = self._turns[0] is turn
            self._turns.remove(turn)
            if was_first and self._turns:
                self._turns[0].release()
