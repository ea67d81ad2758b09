"""The rows of a logged table on the wire, for both sides."""

import json
from contextlib import suppress
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._values.hparams import is_deeper

_DEEPEST: Final = 32


def decode_rows(rows_json: str) -> list[dict[str, Any]]:
    """Return the rows of `MediaPoint.Table`, or raise `InvalidInput`."""
    with suppress(ValueError, RecursionError):
        rows = json.loads(rows_json or "[]")
        is_table = isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
        if is_table and not is_deeper(rows, _DEEPEST):
            return list(rows)
    raise InvalidInput(
        f"a table's rows are not a JSON array of objects with at most {_DEEPEST} levels; use "
        "simpler cells"
    )
