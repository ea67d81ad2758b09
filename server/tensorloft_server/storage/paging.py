"""Page sizes and opaque page tokens, the same for every listing."""

import base64
import json
from collections.abc import Sequence
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.storage.catalog import AnyRow

_DEFAULT_PAGE: Final = 100
_LARGEST_PAGE: Final = 1000


def page_size(requested: int) -> int:
    if requested < 0:
        raise InvalidInput(
            f"page_size is {requested}; pass a positive number, or 0 for the default"
        )
    return min(requested or _DEFAULT_PAGE, _LARGEST_PAGE)


def page_token(*last_key: int | str) -> str:
    """Return the token of the page after the row with this sort key."""
    return base64.urlsafe_b64encode(json.dumps(last_key).encode()).decode()


def after_key(token: str, *kinds: type[int] | type[str]) -> tuple[Any, ...] | None:
    """Return the sort key in `token`, whose parts are of `kinds`, or None for the first page."""
    if not token:
        return None
    try:
        key = tuple(json.loads(base64.urlsafe_b64decode(token)))
        if tuple(map(type, key)) == kinds and all(map(_storable, key)):
            return key
    except (ValueError, TypeError, RecursionError):
        pass
    raise InvalidInput(
        "page_token does not belong to this listing; start again without a page_token"
    )


def page_by_id(
    connection: sa.Connection, query: sa.Select[Any], key: sa.Column[int], size: int, token: str
) -> tuple[Sequence[AnyRow], str]:
    """Return one page of `query` in the order of `key`, and the next page's token or ""."""
    most = page_size(size)
    if after := after_key(token, int):
        query = query.where(key > sa.literal(after[0], sa.BigInteger))
    rows = connection.execute(query.order_by(key).limit(most + 1)).all()
    return rows[:most], page_token(rows[most - 1]._mapping[key]) if len(rows) > most else ""


def _storable(part: int | str) -> bool:
    return -(2**63) <= part < 2**63 if isinstance(part, int) else b"\0" not in part.encode()
