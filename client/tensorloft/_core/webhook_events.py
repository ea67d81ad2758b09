"""The events that a webhook can be told of."""

from typing import Final

EVENTS: Final = {
    "trial.failed": "A trial fails",
    "trial.crashed": "A trial's heartbeat stops",
    "trial.stalled": "A trial stalls",
    "trial.finding": "A trial's weights are surely wrong",
    "trial.finished": "A trial finishes",
    "alias.moved": "An alias moves",
}
"""Each name, with what the console calls it."""

DEFAULT_EVENTS: Final = tuple(each for each in EVENTS if each != "trial.finished")
DEFAULT_STALL_S: Final = 1800
