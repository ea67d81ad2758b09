"""Event files: how much of each is stored, and storing more of one exactly once."""

import io
import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._core.names import check_name
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.event_files.events import WideEvents, read_events
from tensorloft_server.runs.event_files.records import Damage, Records, read_records
from tensorloft_server.runs.series import appending, hparams, run_hparams, upkeep
from tensorloft_server.runs.series.batch import Batch, SeriesKey, tag_digest
from tensorloft_server.runs.series.directory import Directory
from tensorloft_server.runs.series.items import ItemStore
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import series, trials, writers
from tensorloft_server.runs.trials.registry import experiment_by_id, trial_by_id
from tensorloft_server.storage.catalog import AnyRow, Catalog
from tensorloft_server.storage.paging import page_by_id

log = logging.getLogger(__name__)

_PART_BYTES: Final = 12 * MIB
"""A part looks up each of its tags, so larger parts store a wide file sooner, in more memory."""
_UNCOUNTED_POINTS_A_SERIES: Final = 128
_MOST_UNCOUNTED_POINTS: Final = 1 << 21
_EDGE_BYTES: Final = 128
_DAMAGE_KEPT: Final = 100
# A file's damage can take 30 kB to describe, and a response must stay under 4 MiB.
_MOST_FILES_A_PAGE: Final = 100
# PyTorch's `add_hparams` writes to a subfolder of its run, named by `time.time()`.
_HPARAMS_SUBFOLDER: Final = re.compile(r"(?:(.+)/)?[0-9]{10}\.[0-9]{1,9}")
_SUBFOLDER_WRITER: Final = "\tadd_hparams"  # No client can take a name with a tab.


@dataclass(frozen=True)
class EventFile:
    """How much of one event file is stored, and what of it was damaged."""

    trial_id: int
    name: str
    generation: int
    stored_bytes: int = 0
    head: bytes = b""
    tail: bytes = b""
    damage_count: int = 0
    damage: tuple[Damage, ...] = ()


class EventFiles:
    """Lists event files, and stores what they grow by."""

    def __init__(self, catalog: Catalog, items: ItemStore, directory: Directory) -> None:
        self._directory = directory
        self._catalog = catalog
        self._items = items

    def list(
        self, caller: Caller, experiment_id: int, trial_id: int, page_size: int, page_token: str
    ) -> tuple[list[EventFile], str]:
        ours = trials.c.experiment_id == experiment_id
        query = sa.select(writers).join(trials).where(ours, writers.c.is_file)
        if trial_id:
            query = query.where(trials.c.id == trial_id)
        with self._catalog.read() as connection:
            experiment_by_id(connection, caller, experiment_id)
            size = min(page_size, _MOST_FILES_A_PAGE)
            rows, token = page_by_id(connection, query, writers.c.id, size, page_token)
        return [_file(row) for row in rows], token

    def append(
        self,
        caller: Caller,
        trial_id: int,
        name: str,
        generation: int,
        offset: int,
        pieces: Iterable[bytes],
    ) -> tuple[EventFile, Damage | None]:
        """Store the whole records in `pieces`, which are the file's bytes from `offset`.

        Returns:
            The file as it now stands, and why its end cannot be read yet, if it cannot.
        """
        check_name(name, "event file")
        if offset < 0 or generation < 0:
            raise InvalidInput("an event file's offset and generation cannot be negative")
        with self._catalog.read() as connection:
            workspace_id = trial_by_id(connection, caller, trial_id, Role.EDITOR).workspace_id
            row = appending.find_writer(connection, trial_id, True, name, generation)
        file = _file(row) if row else EventFile(trial_id, name, generation)
        if offset > file.stored_bytes:
            raise Conflict(
                f"only {file.stored_bytes} bytes of {name!r} are stored, so it cannot go on at "
                f"{offset}; send it from there"
            )
        # `held` always ends at `offset`, and starts no earlier than what is stored. Its value
        # is no copy, and nothing else outlives `_store`, so a long record is in memory once.
        held, wanted_bytes = io.BytesIO(), 0
        store = partial(self._store, workspace_id, WideEvents())
        for piece in pieces:
            held.write(piece[max(0, file.stored_bytes - offset) :])
            offset += len(piece)
            if offset - file.stored_bytes >= max(_PART_BYTES, wanted_bytes):
                file, ending = store(file, held.getvalue(), more_follows=True)
                held, wanted_bytes = _rest(held, offset, file), ending.wanted_bytes
        while True:
            expected = file.stored_bytes
            file, ending = store(file, held.getvalue(), more_follows=False)
            if file.stored_bytes == expected + ending.used_bytes:
                upkeep.tidy(self._catalog, trial_id)  # The file may get no more records.
                end = ending.unreadable_end
                return file, end and end._replace(offset=file.stored_bytes)
            held = _rest(held, offset, file)

    def _store(
        self, workspace_id: int, wide: WideEvents, file: EventFile, data: bytes, more_follows: bool
    ) -> tuple[EventFile, Records]:
        """Store what follows `file.stored_bytes`, unless another sender has got there first.

        Returns:
            The file, and how `data` ends: its `Records`, without the records themselves.
        """
        records = read_records(data, more_follows)
        ending = replace(records, tables=[], singles=[])
        if not (used := records.used_bytes):
            return file, ending
        batch, damage = read_events(records, lambda tag: self._series_of(file.trial_id, tag), wide)
        noted = [
            Damage(file.stored_bytes + at, reason)
            for at, reason in damage[: _DAMAGE_KEPT - len(file.damage)]
        ]
        grown = replace(
            file,
            stored_bytes=file.stored_bytes + used,
            head=(file.head + data[: min(used, _EDGE_BYTES)])[:_EDGE_BYTES],
            tail=(file.tail + data[max(0, used - _EDGE_BYTES) : used])[-_EDGE_BYTES:],
            damage_count=file.damage_count + len(damage),
            damage=(*file.damage, *noted),
        )
        admit = partial(self._items.require_in_catalog, workspace_id=workspace_id)
        batch = replace(batch, numbers=self._directory.numbers(file.trial_id, batch.names, admit))
        with self._items.storing(workspace_id, batch) as (connection, stored):
            appending.lock_trial(connection, file.trial_id)
            row = appending.take_writer(connection, file.trial_id, True, file.name, file.generation)
            if row.position != file.stored_bytes:
                return _file(row), ending
            appended = appending.append(
                connection,
                row,
                stored,
                position=grown.stored_bytes,
                head=grown.head,
                tail=grown.tail,
                damage_count=grown.damage_count,
                damage_json=json.dumps(grown.damage),
            )
            if any(batch.names.keys[slot][0] == hparams.TAG for slot in batch.items):
                _index_hparams(connection, file.trial_id, batch.last_point_time)
        # Counting writes the row of every series, so the parts of a wide file are counted together.
        may_wait = min(_UNCOUNTED_POINTS_A_SERIES * len(batch.names), _MOST_UNCOUNTED_POINTS)
        if appended.needs_tidying and not 0 < appended.uncounted_points < may_wait:
            upkeep.tidy(self._catalog, file.trial_id)
        if noted:
            log.info("trial %d: %r is damaged at byte %d: %s", file.trial_id, file.name, *noted[0])
        return grown, ending

    def _series_of(self, trial_id: int, tag: str) -> SeriesKey | None:
        query = sa.select(series.c.kind, series.c.plugin).filter_by(
            trial_id=trial_id, tag_digest=tag_digest(tag)
        )
        with self._catalog.read() as connection:
            row = connection.execute(query.order_by(series.c.id.desc())).first()
        return SeriesKey(tag, SeriesKind(row.kind), row.plugin) if row else None


def _index_hparams(connection: sa.Connection, trial_id: int, wall_time: float) -> None:
    """Index those from an event file. Those of `add_hparams` go to the run with the curves too."""
    values = hparams.read(connection, trial_id)
    hparams.index(connection, trial_id, values)
    trial = connection.execute(sa.select(trials).where(trials.c.id == trial_id)).one()
    if not (values and (subfolder := _HPARAMS_SUBFOLDER.fullmatch(trial.name))):
        return
    above = {"experiment_id": trial.experiment_id, "name": subfolder[1] or "."}
    if run_id := connection.scalar(sa.select(trials.c.id).filter_by(**above)):
        appending.lock_trial(connection, run_id)
        writer = appending.take_writer(connection, run_id, False, _SUBFOLDER_WRITER)
        appending.append(connection, writer, Batch(begin_time=wall_time))
        run_hparams.record(connection, writer, values)


def _rest(held: io.BytesIO, end_offset: int, file: EventFile) -> io.BytesIO:
    data, rest = held.getvalue(), io.BytesIO()
    rest.write(memoryview(data)[len(data) - max(0, end_offset - file.stored_bytes) :])
    return rest


def _file(row: AnyRow) -> EventFile:
    return EventFile(
        row.trial_id,
        row.name,
        row.generation,
        row.position,
        row.head,
        row.tail,
        row.damage_count,
        tuple(Damage(*each) for each in json.loads(row.damage_json)),
    )
