"""Names of users and workspaces, which match whatever their case and the spaces around them."""

import unicodedata

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import check_name
from tensorloft._core.text import trimmed


def clean_name(name: str, noun: str) -> str:
    """Return `name` as it is stored and shown, or raise `InvalidInput`."""
    return check_name(trimmed(name), noun)


def clean_label(text: str, noun: str) -> str:
    """Like `clean_name`, for text that may be empty."""
    return trimmed(text) and clean_name(text, noun)


def folded(name: str, noun: str) -> str:
    """Return the form in which two names are compared."""
    return unicodedata.normalize("NFC", clean_name(name, noun).casefold())


def stored_request_id(request_id: str) -> str | None:
    if len(request_id) > 128 or not request_id.isprintable():
        raise InvalidInput("request_id must be at most 128 printable characters; send a UUID")
    return request_id or None
