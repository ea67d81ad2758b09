"""Text as people paste and save it, and as it is shown to them."""

import codecs
import re

from tensorloft._core.errors import InvalidInput


def read_secret(data: bytes, subject: str) -> str:
    """Return the one line in `data`, without what editors and shells put around it."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes.
    try:
        secret = trimmed(data.decode("utf-16" if wide else "utf-8"))
    except UnicodeDecodeError:
        raise InvalidInput(f"{subject} is not UTF-8 text; save it as UTF-8") from None
    if not secret:
        raise InvalidInput(f"{subject} is empty")
    if "\n" in secret or "\r" in secret:
        raise InvalidInput(
            f"{subject} has more than one line; put only the value there, on one line"
        )
    return secret


def trimmed(text: str | None) -> str:
    """Drop what editors and shells leave around a pasted value: a BOM, spaces, a line end."""
    return re.sub("[\ufeff\u200b]", "", text or "").strip()


def unquoted(text: str | None) -> str:
    """Trim, and drop the quotes that `docker run --env-file` and Windows' `set` keep."""
    text = trimmed(text)
    return trimmed(text[1:-1]) if text[:1] in ("'", '"') and text[0] == text[-1] else text


def printable(text: str, keep_lines: bool = False) -> str:
    """Spell out the characters that a terminal would act on."""
    kept = "\n\t" if keep_lines else ""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)
