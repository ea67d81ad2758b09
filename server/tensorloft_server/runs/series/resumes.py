"""How much of each writer's points a series shows: the line's cuts, and the repeated-step rule."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.trials.lineage import (
    GREATEST_STEP,
    LEAST_STEP,
    NOTHING_SHOWN,
    Cut,
    Writer,
)

_CLOCK_SLACK_S: Final = 86_400


class Chunk(NamedTuple):
    """What is known of some consecutive points of one writer without reading them."""

    id: int
    writer_id: int
    point_count: int
    first_step: int
    min_step: int
    max_step: int


Load = Callable[[Sequence[Chunk]], list[Columns]]


@dataclass
class Share:
    """One writer's points in a series, which are shown up to a step."""

    writer: Writer
    chunks: Sequence[Chunk]
    last_shown: int
    hidden_count: int = 0
    """How many earlier points it hides by having repeated a step, counted by whole chunks."""
    hides_all: bool = False


def shares_of(
    order: Sequence[Writer], written: Mapping[int, Sequence[Chunk]], load: Load
) -> list[Share]:
    """Return the writers that are shown. At a step that two have, the later one's point counts."""
    shares: list[Share] = []
    greatest = LEAST_STEP
    last_shown = _after_cuts(order, written, load)
    for writer in order:
        if last_shown[writer.id] == NOTHING_SHOWN or (writer.yields and shares):
            continue
        share = Share(writer, own := written.get(writer.id, ()), last_shown[writer.id])
        resumed_at = [] if writer.start_step is None else [writer.start_step]
        may_repeat = own and writer.may_hide and own[0].first_step <= greatest
        if may_repeat and _shows(shares, own[0].first_step, load):
            resumed_at.append(own[0].first_step)
        if resumed_at:
            _hide(shares, share, min(resumed_at))
        if own:
            shares.append(share)
            greatest = max(greatest, *(chunk.max_step for chunk in own))
    return sorted(shares, key=lambda each: not each.writer.measures)


def _hide(shares: Sequence[Share], hider: Share, step: int) -> None:
    stopped = [each for each in shares if each.writer.last_write_time < hider.writer.begin_time]
    for earlier in stopped:
        hider.hidden_count += sum(e.point_count for e in earlier.chunks if e.max_step >= step)
        earlier.last_shown = min(earlier.last_shown, step - 1)
    hider.hides_all = all(chunk.min_step >= step for each in stopped for chunk in each.chunks)


def _shows(shares: Sequence[Share], step: int, load: Load) -> bool:
    return any(
        step in (chunk.min_step, chunk.max_step) or step in load([chunk])[0].steps
        for share in reversed(shares)
        if step <= share.last_shown
        for chunk in share.chunks
        if chunk.min_step <= step <= chunk.max_step
    )


def _after_cuts(
    order: Sequence[Writer], written: Mapping[int, Sequence[Chunk]], load: Load
) -> dict[int, int]:
    """Return each writer's last step that led to the checkpoint from which the line went on."""
    timed = [e for e in order if e.cut and e.cut.save_time is not None and e.id in written]
    ends = dict(zip(timed, load([written[each.id][-1] for each in timed]), strict=True))
    last_shown, goes_on_at = {}, None
    for writer in reversed(order):
        own, limit = written.get(writer.id), writer.last_shown
        if own and (cut := writer.cut):
            end = ends.get(writer)
            is_timed = end is not None and _is_on_its_clock(writer, end)
            is_logged_again = goes_on_at is not None and goes_on_at > cut.step
            if is_timed:
                assert end is not None
                limit = _cut_by_time(cut, own, end, load)
            else:
                limit = GREATEST_STEP if is_logged_again else cut.step
            if goes_on_at is not None and is_logged_again:
                limit = min(limit, goes_on_at - 1)
        if own and writer.continues and limit != NOTHING_SHOWN:
            goes_on_at = own[0].first_step
        last_shown[writer.id] = limit
    return last_shown


def _is_on_its_clock(writer: Writer, points: Columns) -> bool:
    """A caller may give any wall times, such as those of a log that it replays."""
    low, high = writer.own_begin_time - 1, time.time() + _CLOCK_SLACK_S
    return bool(((low <= points.wall_times) & (points.wall_times <= high)).all())


def _cut_by_time(cut: Cut, own: Sequence[Chunk], end: Columns, load: Load) -> int:
    """Return the checkpoint's step if the series counts those steps, or else where it then was.

    It counts them if it reached that step between this save and the next. A series of tokens had
    passed the step long before, and one of epochs is still short of it.
    """

    def reached_by(wall_time: float) -> int:
        for chunk in reversed(own):
            points = end if chunk is own[-1] else load([chunk])[0]
            if len(steps := points.steps[points.wall_times <= wall_time]):
                return int(steps.max())
        return NOTHING_SHOWN

    assert cut.save_time is not None
    at_save = reached_by(cut.save_time)
    return cut.step if at_save <= cut.step <= reached_by(cut.next_save_time) else at_save
