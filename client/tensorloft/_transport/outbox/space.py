"""Writing a save to the spool, and choosing which earlier saves to evict when it is full."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorloft._core.units import human_bytes
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.spool import saves as files


@dataclass
class Ranking:
    """The saves that have a newer save in their series, in the order in which to evict them."""

    spare: list[SaveEntry] = field(default_factory=list)
    """The saves that may be evicted, oldest first. Unscored saves that could still be the best come
    last.
    """
    best: list[SaveEntry] = field(default_factory=list)
    """The saves that `keep_best` keeps."""


def rank(every_series: Sequence[Sequence[SaveEntry]]) -> Ranking:
    ranking = Ranking()
    for series in every_series:
        *older, newest = sorted(series, key=lambda save: save.name)
        rule = newest.header.version.retention
        scores = {
            save: -save.score if rule.metric.maximize else save.score
            for save in (*older, newest)
            if save.header.version.retention.metric == rule.metric
            and save.score is not None
            and not math.isnan(save.score)
        }
        best = sorted(scores, key=scores.__getitem__)[: rule.keep_best]
        for save in older:
            (ranking.best if save in best else ranking.spare).append(save)
    ranking.spare.sort(key=lambda save: (_is_unranked(save), save.name))
    return ranking


def write(
    save: SaveEntry,
    folder: Path,
    ranking: Ranking,
    previous: SaveEntry | None,
    on_evicted: Callable[[SaveEntry], None],
) -> Path:
    """Write the save to `folder`, evicting spare saves if it would not fit.

    The best saves may take the spool past its limit. `previous` is evicted only after the new save
    is complete, so that there is always a checkpoint to resume from.

    Raises:
        OSError: The save does not fit, or the disk has failed.
    """
    spool, prepared = save.journal.spool, save.outgoing().prepare()
    size_bytes = missing_bytes = files.file_bytes(prepared)

    def evict(spare: SaveEntry) -> None:
        assert spare.path
        files.remove_save(spare.path)
        on_evicted(spare)

    with spool.reserving():
        allowed_bytes, disk_bytes, evicted = spool.bytes_under_limit(), spool.bytes_on_disk(), []
        for each in ranking.spare:
            if missing_bytes > min(allowed_bytes, disk_bytes):
                evicted.append(each)
                missing_bytes -= _size_bytes(each)
        if missing_bytes > min(allowed_bytes + sum(map(_size_bytes, ranking.best)), disk_bytes):
            raise OSError(
                f"it has no space for {human_bytes(size_bytes)}; its limit is "
                f"{human_bytes(spool.most_bytes)}, and its disk can spare "
                f"{human_bytes(max(disk_bytes, 0))}"
            )
        for each in evicted:
            if each is not previous:
                evict(each)
        reserved = files.reserve_file(folder, save.name, size_bytes)
    path = files.write_save(reserved, prepared)
    if previous and previous in evicted:
        evict(previous)
    return path


def _is_unranked(save: SaveEntry) -> bool:
    return save.score is None and save.header.version.retention.keep_best > 0


def _size_bytes(save: SaveEntry) -> int:
    try:
        return os.path.getsize(save.path or "")
    except OSError:
        return 0
