"""Tables, as `Trial` is given them: rows as dicts or as lists, columns, or a DataFrame."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorloft._api.logged_images import is_image
from tensorloft._api.logged_values import as_text
from tensorloft._core.errors import InvalidInput
from tensorloft._values.table_rows import decode_rows
from tensorloft.proto.v1.runs_pb2 import MediaPoint


def is_table(value: Any) -> bool:
    """Say whether a value of `log` is a DataFrame, or a list of dicts."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, Mapping) for each in value)
    return _is_frame(value)


def as_table(table: Any, columns: Sequence[str] | None = None) -> MediaPoint.Table:
    if isinstance(columns, str):
        raise InvalidInput(f"`columns` is the string {columns!r:.80}; pass a list of names")
    if _is_frame(table):
        columns, table = _frame_rows(table, columns)
    elif isinstance(table, Mapping):
        columns, table = list(table) if columns is None else columns, _transposed(table)
    names = [as_text(str(each)) for each in (() if columns is None else columns)]
    if len(set(names)) < len(names):
        raise InvalidInput(f"two of the columns {names!r:.200} have the same name; rename one")
    rows = [_as_row(row, names) for row in _listed(table, "a table")]
    try:
        text = as_text(json.dumps(rows, ensure_ascii=False, separators=(",", ":"), default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"a table cell cannot be stored: {error}; use text or numbers") from None
    decode_rows(text)
    every_name = dict.fromkeys([*names, *(name for row in rows for name in row)])
    return MediaPoint.Table(columns=every_name, rows_json=text)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "itertuples")


def _frame_rows(frame: Any, columns: Sequence[str] | None) -> tuple[list[str], list[list[Any]]]:
    """The index becomes the first columns, unless it only numbers the rows."""
    names = list(map(_column_name, frame.columns if columns is None else columns))
    index = frame.index
    labels: list[str] = []
    if index.name is not None or index.dtype.kind not in "iu":
        for level, name in enumerate(index.names):
            label = ("index" if index.nlevels == 1 else f"level_{level}") if name is None else name
            is_taken = (label := _column_name(label)) in (*names, *labels)
            labels.append(f"{label} (index)" if is_taken else label)
    frame = frame.set_axis(range(frame.shape[1]), axis=1)
    if labels and len(frame):
        frame = frame.reset_index(names=labels)
    is_float = [dtype.kind == "f" and isinstance(dtype, np.dtype) for dtype in frame.dtypes]
    is_missing = frame.isna().to_numpy(bool) & ~np.array(
        is_float, bool
    )  # A float's NaN is a value.
    rows = np.where(is_missing, np.array(None), frame.astype(object).to_numpy()).tolist()
    return [*labels, *names], rows


def _column_name(name: Any) -> str:
    parts = name if isinstance(name, tuple) else [name]
    return "/".join(filter(None, map(str, parts)))


def _listed(values: Any, subject: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InvalidInput(f"{subject} must be a list, not {values!r:.80}")
    return list(values)


def _transposed(columns: Mapping[Any, Any]) -> list[tuple[Any, ...]]:
    cells = {name: _listed(each, f"the column {name!r:.80}") for name, each in columns.items()}
    lengths = {name: len(each) for name, each in cells.items()}
    if len(set(lengths.values())) > 1:
        raise InvalidInput(f"the columns have the lengths {lengths!r:.200}; make them equal")
    return list(zip(*cells.values(), strict=True))


def _as_row(row: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return {as_text(str(name)): cell for name, cell in row.items()}
    cells = _listed(row, "a row")
    if len(cells) != len(names):
        raise InvalidInput(
            f"a row has {len(cells)} cells and there are {len(names)} column names; pass "
            "`columns=` with a name for each, or pass each row as a dict"
        )
    return dict(zip(names, cells, strict=True))


def _plain(cell: Any) -> Any:
    if is_image(cell):
        raise InvalidInput("a table cannot hold an image; log it with `log_image` and a caption")
    if isinstance(cell, Mapping):
        return dict(cell)
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)
