"""Tables, JSON and progress. Users' text is shown as text, never as markup or escape codes."""

import json
import math
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click

from tensorloft._core.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def _as_standard_json(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {key: _as_standard_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_standard_json(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


def print_json(value: Any) -> None:
    """Print standard JSON, with "NaN", "Infinity" and "-Infinity" as strings, as protobuf does."""
    click.echo(json.dumps(_as_standard_json(value), indent=2))


def print_undo(*names: str) -> None:
    """Say how to restore what has just been deleted."""
    words = ["--"] * any(name.startswith("-") for name in names) + list(names)
    click.echo(f"To undo: tensorloft trash restore {printable(shlex.join(words))}", err=True)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else printable(str(value))


def print_table(
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    right: Collection[str] = (),
    empty: str = "Nothing to show.",
) -> None:
    """Print one line a row, never cut or wrapped, with the columns in `right` right-aligned."""
    from rich.cells import cell_len

    lines = [list(columns), *([_cell(value) for value in row] for row in rows)]
    if len(lines) == 1:
        click.echo(empty, err=True)
        return
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = []
        for column, width, cell in zip(columns, widths, line, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if column in right else cell + padding)
        click.secho("  ".join(cells).rstrip(), bold=number == 0 or None)
