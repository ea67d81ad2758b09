"""Which of a page of versions hold NaN or an infinity, as far as a moment's reading can tell."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import TensorloftError
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.programs.service import Programs
from tensorloft_server.trees.versions import StoredVersion

_READING_S: Final = 1.0
_MOST_KEPT: Final = 100_000


class NonfiniteVersions:
    """Checks versions, and remembers the answers, since a version never changes."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._known: dict[int, bool] = {}

    def among(self, caller: Caller, versions: Sequence[StoredVersion]) -> dict[int, bool]:
        """Say, by id, whether each has such a value. Those not read in time are left out."""
        deadline, found = time.monotonic() + _READING_S, {}

        def in_time() -> bool:
            return time.monotonic() < deadline

        if len(self._known) > _MOST_KEPT:
            self._known.clear()
        measured = self._programs.findings.are_finite([each.id for each in versions])
        self._known |= {key: not is_finite for key, is_finite in measured.items()}
        for version in versions:
            caller.require(Role.VIEWER, version.workspace_id)
            if version.id not in self._known and in_time():
                with suppress(TensorloftError):  # Its own statistics say what is wrong.
                    stats = self._programs.stats(caller, version.ref, wanted=in_time)
                    self._known[version.id] = any(s.nan_count or s.inf_count for s in stats)
            if (answer := self._known.get(version.id)) is not None:
                found[version.id] = answer
        return found
