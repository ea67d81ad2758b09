"""MLflow's SQLite store, which is opened for reading alone."""

import math
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote

from tensorloft._api.trackers.mlflow_runs import Entry, MlflowRun, Point
from tensorloft._api.trackers.tracked_runs import Remarks
from tensorloft._core.errors import InvalidInput

NAME: Final = "mlflow.db"

_PAGE_ROWS: Final = 50_000
"""MLflow cannot write while a query is open, so none stays open while points are sent."""
_RUNS: Final = """
    SELECT CAST(run_uuid AS TEXT), status, end_time,
        'deleted' IN (runs.lifecycle_stage, experiments.lifecycle_stage)
    FROM runs JOIN experiments USING (experiment_id) ORDER BY start_time, run_uuid
"""
_RUN: Final = """
    SELECT experiments.name, runs.name, status, artifact_uri, experiment_id,
        CAST(start_time AS INTEGER), CAST(end_time AS INTEGER),
        CASE WHEN status IN ('RUNNING', 'SCHEDULED') THEN
            (SELECT CAST(max(timestamp) AS INTEGER) FROM metrics WHERE run_uuid = runs.run_uuid)
        END
    FROM runs JOIN experiments USING (experiment_id) WHERE run_uuid = ?
"""
_POINTS: Final = """
    SELECT rowid, key, CAST(timestamp AS INTEGER), CAST(value AS REAL), CAST(step AS INTEGER),
        is_nan
    FROM metrics WHERE run_uuid = ? AND rowid > ? ORDER BY rowid LIMIT ?
"""


def is_database(path: Path) -> bool:
    return path.suffix in (".db", ".sqlite", ".sqlite3")


def list_runs(path: Path) -> list[tuple[str, object, bool]]:
    """Return each run's id, what changes when it ends, and whether it has been deleted."""
    rows = _query(path, _RUNS)
    return [(run_id, (status, end), bool(deleted)) for run_id, status, end, deleted in rows]


class DatabaseRun(MlflowRun):
    """One row of the table `runs`."""

    def __init__(self, path: Path, run_id: str, remarks: Remarks) -> None:
        super().__init__(path, remarks)
        self._run_id = run_id
        self._last_row = 0

    def _entry(self) -> Entry:
        if not (rows := _query(self.path, _RUN, self._run_id)):
            raise InvalidInput(f"its run {self._run_id} has been removed")
        experiment, name, status, uri, experiment_id = map(_text, rows[0][:5])
        start_ms, end_ms, last_point_ms = (each or 0 for each in rows[0][5:])
        return Entry(
            self._run_id,
            experiment,
            name,
            status,
            start_ms,
            end_ms,
            last_point_ms,
            self._pairs("params"),
            self._pairs("tags"),
            self._find_artifacts(uri, experiment_id),
        )

    def _new_points(self) -> Iterator[Point]:
        while rows := _query(self.path, _POINTS, self._run_id, self._last_row, _PAGE_ROWS):
            for _, key, time_ms, value, step, is_nan in rows:
                if is_nan or value is None:
                    value = math.nan
                elif abs(value) == sys.float_info.max:  # MLflow stores an infinity so.
                    value = math.copysign(math.inf, value)
                yield Point(_text(key), time_ms or 0, value, step or 0)
            self._last_row = max(self._last_row + 1, *(row[0] or 0 for row in rows))

    def _pairs(self, table: str) -> dict[str, str]:
        rows = _query(self.path, f"SELECT key, value FROM {table} WHERE run_uuid = ?", self._run_id)
        return {_text(key): _text(value) for key, value in rows}

    def _find_artifacts(self, uri: str, experiment_id: str) -> Path | None:
        """Look beside the database too, since the two are often copied to another place."""
        scheme, path = "", uri
        if ":" in uri.partition("/")[0]:
            scheme, path = uri.partition(":")[0], unquote(uri.partition(":")[2]).removeprefix("//")
        own = self._run_id, "artifacts"
        beside = self.path.parent
        places = [beside.joinpath(top, experiment_id, *own) for top in ("mlruns", "mlartifacts")]
        if is_local := scheme in ("", "file") and Path(path).parts[-2:] == own:
            places.append(beside / path)
        # MLflow makes the folder with the first artifact.
        return next(filter(Path.is_dir, places), places[0] if is_local else None)


def _query(path: Path, query: str, *values: object) -> list[Any]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            return database.execute(query, values).fetchall()
    except (sqlite3.Error, UnicodeError) as error:
        raise InvalidInput(f"it cannot be read as an MLflow database ({error})") from None


def _text(value: object) -> str:
    return "" if value is None else str(value)
