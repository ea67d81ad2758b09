"""Checkpoints on a board: norms, non-finite counts and histograms by step, with no logging code.

Nothing is computed until a board asks. It is then done by one background thread, and the board is
answered with what is ready, so a long history fills in over a few refreshes.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import NotFound, TensorloftError
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft_server.programs import cache
from tensorloft_server.programs.blocks import is_floating
from tensorloft_server.programs.grouping import group_names
from tensorloft_server.programs.scans import Scans
from tensorloft_server.programs.summaries import Summary, merge
from tensorloft_server.programs.tables import checkpoint_groups
from tensorloft_server.runs.series import sampling, summaries
from tensorloft_server.runs.series.source import Points, Selection, SeriesInfo, SeriesKind
from tensorloft_server.runs.series.summaries import Datum
from tensorloft_server.storage.catalog import AnyRow, AnySelect, Catalog, batches
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.tables import versions
from tensorloft_server.trees.versions import StoredVersion

log = logging.getLogger(__name__)

_WHOLE: Final = ""
_BUCKETS: Final = 30
_PATIENCE_S: Final = 2
"""How long after a version is first asked for a board still waits for it."""
_RETRY_S: Final = 300


def _histogram(summary: Summary) -> Datum:
    return summaries.histogram("", *summary.histogram(_BUCKETS))


# By plugin, each section of the board, and what it shows of a group.
_SECTIONS: Final[Mapping[str, Mapping[str, Callable[[Summary], Datum]]]] = {
    "scalars": {
        "checkpoint_norm": lambda each: summaries.scalar("", each.norm),
        "checkpoint_nonfinite": lambda each: summaries.scalar("", each.nan_count + each.inf_count),
    },
    "histograms": {"checkpoint_weights": _histogram},
}
_KINDS: Final = {"scalars": SeriesKind.SCALAR, "histograms": SeriesKind.TENSOR}


class _Series(NamedTuple):
    """One chart of one trial, with a summary for each step."""

    trial_id: int
    tag: str
    show: Callable[[Summary], Datum]
    steps: Sequence[int]
    wall_times: Sequence[float]
    summaries: Sequence[bytes]

    def datum(self, position: int) -> Datum:
        return self.show(Summary.decode(self.summaries[position]))

    def points(self, positions: Sequence[int], values: Sequence[Any]) -> Points[Any]:
        steps = [self.steps[position] for position in positions]
        wall_times = [self.wall_times[position] for position in positions]
        return Points(self.trial_id, self.tag, steps, wall_times, values)


class CheckpointSeries:
    """A `SeriesSource` of the floating-point tensors in trials' versions."""

    def __init__(self, catalog: Catalog, trees: Trees, scans: Scans) -> None:
        self._catalog = catalog
        self._trees = trees
        self._scans = scans
        self._worker = futures.ThreadPoolExecutor(1, "checkpoint-series")
        self._asked: dict[int, tuple[float, futures.Future[bool]]] = {}
        self._lock = threading.Lock()

    def stop(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def plugins(self, trial_ids: Sequence[int]) -> set[str]:
        found = self._select(sa.select(versions.c.id).limit(1), trial_ids)
        return set(_SECTIONS) if found else set()

    def list_series(self, kind: SeriesKind, selection: Selection) -> list[SeriesInfo]:
        return [
            SeriesInfo(
                each.trial_id,
                each.tag,
                each.datum(-1).summary_metadata,
                each.steps[-1],
                max(each.wall_times),
            )
            for each in self._series(kind, selection)
        ]

    def read_scalars(self, selection: Selection, most_points: int) -> list[Points[float]]:
        found = []
        for each in self._series(SeriesKind.SCALAR, selection):
            values = np.array([each.datum(n).value for n in range(len(each.steps))], np.float64)
            kept = sampling.keeping_extremes(values, most_points)
            found.append(each.points(kept.tolist(), values[kept].tolist()))
        return found

    def read_tensors(self, selection: Selection, most_points: int) -> list[Points[bytes]]:
        found = []
        for each in self._series(SeriesKind.TENSOR, selection):
            kept = sampling.evenly(len(each.steps), most_points).tolist()
            values: list[Any] = [each.datum(position).value for position in kept]
            found.append(each.points(kept, [value[0] for value in values]))
        return found

    def read_blob_keys(self, selection: Selection, most_points: int) -> list[Points[list[str]]]:
        return []

    def read_blob(self, trial_ids: Sequence[int], key: str) -> Iterator[bytes]:
        raise NotFound("checkpoints give a board no blobs")

    def _series(self, kind: SeriesKind, selection: Selection) -> Iterator[_Series]:
        if _KINDS.get(selection.plugin) != kind:
            return
        sections = _SECTIONS[selection.plugin]
        query = sa.select(
            versions.c.id,
            versions.c.trial_id,
            checkpoint_groups.c.name,
            versions.c.step,
            versions.c.created_us,
            checkpoint_groups.c.summary,
        ).join_from(versions, checkpoint_groups)
        tags = None if selection.tags is None else set(selection.tags)
        if tags is not None:
            parts = (tag.partition("/") for tag in tags)
            names = {name for section, _, name in parts if section in sections}
            if not names:  # A chart of something that was logged never waits here.
                return
            if len(names) == 1:
                query = query.where(checkpoint_groups.c.name == names.pop())
        shown = self._trees.on_lines(selection.trial_ids)
        shown_ids = {each.id for each in shown}
        self._catch_up(selection.trial_ids, shown)
        groups: dict[tuple[int, str], dict[int, tuple[float, bytes]]] = defaultdict(dict)
        for version_id, trial_id, name, step, created_us, summary in self._select(
            query.order_by(versions.c.id), selection.trial_ids
        ):
            if version_id in shown_ids:  # The last save of a step wins.
                groups[trial_id, name][step] = created_us / 1e6, summary
        for (trial_id, name), by_step in groups.items():
            steps = sorted(by_step)
            wall_times, encoded = zip(*(by_step[step] for step in steps), strict=True)
            for section, show in sections.items():
                tag = section if name == _WHOLE else f"{section}/{name}"
                if tags is None or tag in tags:
                    yield _Series(trial_id, tag, show, steps, wall_times, encoded)

    def _select(self, query: AnySelect, trial_ids: Sequence[int]) -> list[AnyRow]:
        query = query.where(versions.c.step.is_not(None), versions.c.deleted_us.is_(None))
        with self._catalog.read() as connection:
            return [
                row
                for batch in batches(trial_ids)
                for row in connection.execute(query.where(versions.c.trial_id.in_(batch)))
            ]

    def _catch_up(self, trial_ids: Sequence[int], shown: Sequence[StoredVersion]) -> None:
        done = sa.exists().where(checkpoint_groups.c.version_id == versions.c.id)
        missing = {row.id for row in self._select(sa.select(versions.c.id).where(~done), trial_ids)}
        if not (wanted := [each for each in shown if each.id in missing]):
            return
        now = time.monotonic()
        with self._lock:
            for version_id, (asked_at, future) in list(self._asked.items()):
                if future.done() and (future.result() or now - asked_at > _RETRY_S):
                    del self._asked[version_id]
            for version in reversed(wanted):  # The newest says most about how a run is doing.
                if version.id not in self._asked:
                    self._asked[version.id] = now, self._worker.submit(self._summarise, version)
            asked = [self._asked[version.id] for version in wanted]
        latest = max((asked_at for asked_at, _ in asked), default=0)
        futures.wait([future for _, future in asked], max(0, latest + _PATIENCE_S - now))

    def _summarise(self, version: StoredVersion) -> bool:
        """Store the version's groups, and say whether that worked."""
        try:
            return cache.keep(self._catalog, checkpoint_groups, self._rows(version))
        except NotFound:  # It has been deleted.
            pass
        except TensorloftError as error:
            log.warning("%s is left off boards for now: %s", version.ref, error)
        except Exception:
            log.exception("%s is left off boards for now", version.ref)
        return False

    def _rows(self, version: StoredVersion) -> list[dict[str, object]]:
        floating = [
            (path, summary)
            for path, tensor, summary in self._scans.summaries(version)
            if is_floating(dtype_named(tensor.dtype))
        ]
        members = defaultdict(list)
        for name, (_, summary) in zip(group_names([p for p, _ in floating]), floating, strict=True):
            members[name].append(summary)
        merged = {name: merge(parts) for name, parts in members.items()}
        merged[_WHOLE] = merge(merged.values())
        return [
            {"version_id": version.id, "name": name, "summary": summary.encode()}
            for name, summary in merged.items()
        ]
