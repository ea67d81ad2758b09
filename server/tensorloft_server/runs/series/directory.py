"""Finding the number of each series of a batch, and making the series that are new."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np
import sqlalchemy as sa
from cachetools import LRUCache

from tensorloft._core.limits import MIB
from tensorloft_server.runs.series import ledgers
from tensorloft_server.runs.series.batch import Key, Names, tag_digest
from tensorloft_server.runs.series.ledgers import Ledger
from tensorloft_server.runs.series.point_sets import Integers
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import series
from tensorloft_server.storage import bulk
from tensorloft_server.storage.catalog import Catalog, batches

_MADE_AT_ONCE: Final = 4096
_ROW_BYTES: Final = 250
"""About what a series takes besides its tag, in the catalog and in memory alike."""
_KEYS_BYTES: Final = 96 * MIB
_LISTS_BYTES: Final = 32 * MIB

_OF_TRIAL: Final = sa.select(*series.c["tag", "kind", "plugin", "number"]).where(
    series.c.trial_id == sa.bindparam("trial_id")
)
_BY_DIGEST: Final = _OF_TRIAL.where(
    series.c.tag_digest.in_(sa.bindparam("digests", expanding=True))
)
_SINCE: Final = _OF_TRIAL.where(series.c.number >= sa.bindparam("number"))


def find_or_make(connection: sa.Connection, ledger: Ledger, names: Names) -> Integers:
    """Return the number of each slot's series in a locked trial."""
    found: dict[Key, int] = {}
    for digests in batches(list({tag_digest(key[0]) for key in names.keys})):
        found |= _numbers(connection, _BY_DIGEST, trial_id=ledger.id, digests=digests)
    found |= _make(connection, ledger, _missing(names, found))
    return np.array([found[key] for key in names.keys], np.int64)


@dataclass
class _Known:
    """The first series of a trial, with none left out. They never change."""

    numbers: dict[Key, int] = field(default_factory=dict)
    size_bytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, numbers: dict[Key, int]) -> None:
        self.numbers |= numbers
        self.size_bytes += sum(_ROW_BYTES + len(key[0]) for key in numbers)


class Directory:
    """Does what `find_or_make` does for a wide batch, before its transaction, and remembers it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._trials: LRUCache[int, _Known] = LRUCache(
            _KEYS_BYTES, lambda known: min(known.size_bytes + _ROW_BYTES, _KEYS_BYTES)
        )
        self._lists: LRUCache[tuple[int, bytes], Integers] = LRUCache(
            _LISTS_BYTES, lambda numbers: min(numbers.nbytes, _LISTS_BYTES)
        )

    def numbers(self, trial_id: int, names: Names, admit: Callable[[int], None]) -> Integers | None:
        """Return the number of each slot's series, or None for a narrow batch.

        New series are made in short transactions, and have no points until the batch is stored.

        Args:
            admit: Raises if the caller may not add so many bytes to the trial.
        """
        if len(names) <= ledgers.NARROW:
            return None
        with self._lock:
            if (numbers := self._lists.get((trial_id, names.digest))) is not None:
                return numbers
        admit(0)
        with self._lock:
            known = self._trials.setdefault(trial_id, _Known())
        with known.lock:
            if None in (found := list(map(known.numbers.get, names.keys))):
                self._complete(trial_id, known, names, admit)
                found = list(map(known.numbers.get, names.keys))
        numbers = np.array(found, np.int64)
        with self._lock:
            self._trials[trial_id] = known
            if names.digest:
                self._lists[trial_id, names.digest] = numbers
        return numbers

    def _complete(
        self, trial_id: int, known: _Known, names: Names, admit: Callable[[int], None]
    ) -> None:
        def catch_up(connection: sa.Connection) -> None:
            known.add(_numbers(connection, _SINCE, trial_id=trial_id, number=len(known.numbers)))

        with self._catalog.read() as connection:
            catch_up(connection)
        if missing := _missing(names, known.numbers):
            admit(sum(_ROW_BYTES + len(key[0]) for key, _ in missing))
        for start in range(0, len(missing), _MADE_AT_ONCE):
            with self._catalog.write() as connection:
                ledger = ledgers.of(connection, trial_id, lock=True)
                catch_up(connection)
                part = missing[start : start + _MADE_AT_ONCE]
                made = _make(connection, ledger, [e for e in part if e[0] not in known.numbers])
            known.add(made)


def _numbers(connection: sa.Connection, query: sa.Executable, **values: object) -> dict[Key, int]:
    rows = connection.execute(query, values).all()
    return {(tag.decode(), kind, plugin): number for tag, kind, plugin, number in rows}


def _missing(names: Names, found: dict[Key, int]) -> list[tuple[Key, bytes]]:
    pairs = zip(names.keys, names.summary_metadata, strict=True)
    return list({key: metadata for key, metadata in pairs if key not in found}.items())


def _make(
    connection: sa.Connection, ledger: Ledger, new: Sequence[tuple[Key, bytes]]
) -> dict[Key, int]:
    if not new:
        return {}
    keys, metadata = zip(*new, strict=True)
    tags, kinds, plugins = zip(*keys, strict=True)
    numbers = range(ledger.series_count, ledger.series_count + len(new))
    zeros = [0] * len(new)
    values: bulk.Values = {
        "trial_id": [ledger.id] * len(new),
        "number": numbers,
        "revision": [ledger.revision] * len(new),
        "tag_digest": list(map(tag_digest, tags)),
        "tag": list(map(str.encode, tags)),
        "kind": list(map(int, kinds)),
        "plugin": plugins,
        "summary_metadata": metadata,
        "shown_count": [0 if each == SeriesKind.SCALAR else None for each in kinds],
        **dict.fromkeys(("point_count", "max_step", "max_wall_time", "max_length"), zeros),
    }
    bulk.insert(connection, series, values)
    ledgers.update(connection, ledger.id, series_count=numbers.stop)
    return dict(zip(keys, numbers, strict=True))
