"""The server's log, with the id of the request that each line belongs to."""

import logging
import secrets
from contextvars import ContextVar
from typing import Final

from tensorloft._settings import Settings

request_id: Final[ContextVar[str]] = ContextVar("request_id", default="")


def begin_request() -> str:
    """Give the present call a new id, and return it."""
    request_id.set(secrets.token_hex(6))
    return request_id.get()


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        suffix = f" [{request_id.get()}]" if request_id.get() else ""
        return (
            f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.message}{suffix}"
        )


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in "tensorloft", "tensorloft_server":
        logging.getLogger(package).setLevel(settings.log_level.upper())
