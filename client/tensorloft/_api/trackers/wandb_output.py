"""What a W&B run printed, and its system metrics, as the record of an attempt."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, Final, cast

from tensorloft._api.logged_values import number_in
from tensorloft._api.trackers.wandb_values import seconds_of, value_of
from tensorloft._core.limits import MIB
from tensorloft._transport.recording.transcript import Transcript
from tensorloft.proto.v1.records_pb2 import AppendRecordRequest, SystemSample

KINDS: Final = "output_raw", "output", "output_logger", "stats"

_MOST_NAMES: Final = 100
_NAME_CHARACTERS: Final = 100
_SAMPLES_AT_ONCE: Final = 200
_LATEST_TIME: Final = 2**37


class WandbOutput:
    """Folds and masks the output as a launch's own is. It must be given the log from its start."""

    def __init__(self) -> None:
        self._writes: deque[tuple[int, str]] = deque()
        self._transcript = Transcript(cast(Any, SimpleNamespace(writes=self._writes)))

    def requests(
        self, records: Iterable[tuple[int, str, Any]], is_last: bool
    ) -> Iterator[AppendRecordRequest]:
        """Yield requests that do not yet say whose they are."""
        samples: list[SystemSample] = []
        size = 0
        for _, kind, record in records:
            if kind == "stats":
                samples += filter(None, [_sample(record)])
            else:
                is_whole = kind != "output_raw" and not record.line.endswith("\n")
                self._writes.append(
                    (getattr(record, "output_type", 0), record.line + "\n" * is_whole)
                )
                size += len(record.line) + 1
            if size > MIB or len(samples) >= _SAMPLES_AT_ONCE:
                yield AppendRecordRequest(
                    output=self._transcript.take(is_last=False), samples=samples
                )
                samples, size = [], 0
        if (output := self._transcript.take(is_last=is_last)) or samples:
            yield AppendRecordRequest(output=output, samples=samples)


def _sample(stats: Any) -> SystemSample | None:
    numbers = ((item.key, number_in(value_of(item))) for item in stats.item)
    kept = [
        (name, number)
        for name, number in numbers
        if 0 < len(name) <= _NAME_CHARACTERS and number is not None and math.isfinite(number)
    ]
    if not (kept and 0 < (wall_time := seconds_of(stats.timestamp)) < _LATEST_TIME):
        return None
    return SystemSample(wall_time=wall_time, values=dict(kept[:_MOST_NAMES]))
