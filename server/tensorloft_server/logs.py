"""The server's log, with the id of the request that each line belongs to."""

import json
import logging
import re
import secrets
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Final

from aiohttp.http import HttpProcessingError

from tensorloft._settings import Settings

REQUEST_ID_HEADER: Final = "x-request-id"
_USABLE_ID: Final = re.compile(r"[A-Za-z0-9._-]{1,64}")

request_id: Final[ContextVar[str]] = ContextVar("request_id", default="")


def begin_request(offered: str = "") -> str:
    """Give the present call an id, the one that a proxy or the caller offered if it is plain."""
    request_id.set(offered if _USABLE_ID.fullmatch(offered) else secrets.token_hex(6))
    return request_id.get()


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        suffix = f" [{request_id.get()}]" if request_id.get() else ""
        return (
            f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.message}{suffix}"
        )


class _JsonFormatter(logging.Formatter):
    """One object a line. A record adds members of its own with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if request_id.get():
            line["request_id"] = request_id.get()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _without_clients_tracebacks(record: logging.LogRecord) -> bool:
    """What is not HTTP, such as gRPC sent to the wrong port, is the caller's fault and not ours."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg, record.exc_info = f"{record.msg}: it is not well-formed HTTP/1.1", None
        record.levelno, record.levelname = logging.WARNING, "WARNING"
    return True


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("aiohttp.server").addFilter(_without_clients_tracebacks)
    for package in "tensorloft", "tensorloft_server":
        logging.getLogger(package).setLevel(settings.log_level.upper())
