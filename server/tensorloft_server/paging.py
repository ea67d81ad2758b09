"""Page sizes and opaque page tokens, the same for every listing."""

import base64
import json
from typing import Any, Final

from tensorloft._errors import InvalidInput

_DEFAULT_PAGE: Final = 100
_LARGEST_PAGE: Final = 1000


def page_size(requested: int) -> int:
    if requested < 0:
        raise InvalidInput(f"page_size is {requested}; give a positive one, or 0 for the default")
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
    raise InvalidInput("page_token is not from this listing; start again without one")


def _storable(part: int | str) -> bool:
    return -(2**63) <= part < 2**63 if isinstance(part, int) else b"\0" not in part.encode()
