"""Passwords and tokens as they arrive in a file or a pipe."""

import codecs

from tensorloft._credentials import trimmed
from tensorloft._errors import InvalidInput


def read_secret(data: bytes, subject: str) -> str:
    """Return the one line in `data`, without what editors and shells put around it."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes.
    try:
        secret = trimmed(data.decode("utf-16" if wide else "utf-8"))
    except UnicodeDecodeError:
        raise InvalidInput(f"{subject} is not UTF-8 text; save it as UTF-8") from None
    if not secret:
        raise InvalidInput(f"{subject} is empty; give one")
    if "\n" in secret or "\r" in secret:
        raise InvalidInput(f"{subject} has more than one line; give it alone")
    return secret
