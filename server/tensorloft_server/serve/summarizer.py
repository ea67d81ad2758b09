"""Building the summaries that a store lacks, as after an upgrade, before a listing needs them."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.tables import trials
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic

_INTERVAL_S: Final = 86_400
_PAUSE_S: Final = 0.01
"""Between two trials, so that other writers get their turn."""


class Summarizer:
    """Refreshes stale summaries after start-up and then daily, the newest trial's first."""

    def __init__(self, runtime: Runtime, runs: Runs) -> None:
        self._runtime = runtime
        self._runs = runs
        self._periodic = Periodic("summarizing trials", _INTERVAL_S, self._refresh)
        self.stop = self._periodic.stop

    def start(self) -> None:
        self._periodic.start()
        self._periodic.wake()

    def _refresh(self) -> None:
        stale = sa.select(trials.c.id).filter_by(summaries_stale=True, deleted_us=None)
        with self._runtime.catalog.read() as connection:
            ids = connection.scalars(stale.order_by(trials.c.id.desc())).all()
        for trial_id in ids:
            if self._runtime.stopping.wait(_PAUSE_S):
                return
            self._runs.refresh_trial_summaries(trial_id)
