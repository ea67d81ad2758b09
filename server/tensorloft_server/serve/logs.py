"""The server's log, with the id of the request that each line belongs to."""

import json
import logging
from datetime import UTC, datetime

from aiohttp.http import HttpProcessingError

from tensorloft._core.settings import Settings
from tensorloft_server.runtime.request_ids import request_id


class _TextFormatter(logging.Formatter):
    """One line a record, ending in the request's id if there is one."""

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
        record.msg, record.exc_info = f"{record.msg}: the request is not well-formed HTTP/1.1", None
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
