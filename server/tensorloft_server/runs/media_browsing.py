"""What the console asks of a trial's tables, images and text: their tags, and their steps."""

from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from tensorloft_server.access.caller import Caller
from tensorloft_server.runs.series import media
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.source import Selection
from tensorloft_server.runs.series.stored import selected
from tensorloft_server.runs.trials import registry

PLUGINS: Final = "tables", "images", "text"


class MediaSeries(NamedTuple):
    plugin: str
    tag: str


def series_of(connection: sa.Connection, caller: Caller, trial_id: int) -> list[MediaSeries]:
    """Return the trial's tables, then its images, then its text, each sorted by tag."""
    registry.trial_by_id(connection, caller, trial_id)
    return [
        MediaSeries(plugin, tag)
        for plugin in PLUGINS
        for tag in sorted(
            row.tag.decode()
            for row in selected(connection, media.kind_of(plugin), Selection([trial_id], plugin))
        )
    ]


def steps_of(
    connection: sa.Connection, caller: Caller, trial_id: int, series: MediaSeries
) -> NDArray[np.int64]:
    """Return the steps at which the series shows something, in order."""
    registry.trial_by_id(connection, caller, trial_id)
    plugin, tag = series
    rows = selected(connection, media.kind_of(plugin), Selection([trial_id], plugin, [tag]))
    blocks = (block for row in rows for block in Curves(connection).of(row, plugin=plugin).blocks())
    return np.unique(np.concatenate([np.empty(0, np.int64), *(each.steps for each in blocks)]))
