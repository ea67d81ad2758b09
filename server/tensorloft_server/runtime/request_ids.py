"""The id of the request that is being served, for the log and for errors."""

import re
import secrets
from contextvars import ContextVar
from typing import Final

REQUEST_ID_HEADER: Final = "x-request-id"
_USABLE_ID: Final = re.compile(r"[A-Za-z0-9._-]{1,64}")
request_id: Final[ContextVar[str]] = ContextVar("request_id", default="")


def begin_request(offered: str = "") -> str:
    """Give the present call an id, the one that a proxy or the caller offered if it is plain."""
    request_id.set(offered if _USABLE_ID.fullmatch(offered) else secrets.token_hex(6))
    return request_id.get()
