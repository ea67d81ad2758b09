"""Settings of the listeners and the storage."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click

from tensorloft._core.discovery import DEFAULT_PORT, default_data_folder
from tensorloft._core.settings.option import option

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


# `--help` shows the names of these functions as the kinds of value.
def hostname(text: str) -> str:
    host = text.lower().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", host):
        raise ValueError(
            f"{text!r} is not a host name or an IP address; leave out the scheme and the port"
        )
    return host


def origin(text: str) -> str:
    cleaned = text.lower().rstrip("/")
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", cleaned):
        raise ValueError(f"{text!r} is not a base URL; write https://HOST or http://HOST:PORT")
    return cleaned


def base_url(text: str) -> str:
    parts = re.fullmatch(r"([^/]*//[^/]*)((?:/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*)/*", text)
    if not parts:
        raise ValueError(f"{text!r} is not a base URL; write https://HOST or http://HOST:PORT/PATH")
    return origin(parts[1]) + parts[2]


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) <= 86_400:
            return value
    raise ValueError(f"{text!r} is not a number of seconds from 0 to 86400")


@dataclass(frozen=True, kw_only=True)
class CoreSettings:
    """The options of `serve` for ports, storage, TLS, the log and shutdown."""

    data: Path = option(
        default_data_folder,
        "Folder for connection.json, and by default for the database and the blobs.",
        click.Path(file_okay=False, path_type=Path),
    )
    host: str = option("127.0.0.1", "Address to listen on.", hostname)
    port: int = option(DEFAULT_PORT, "gRPC port; 0 picks a free one.", _PORT)
    http_port: int = option(7071, "HTTP port; 0 picks a free one.", _PORT)
    database: str | None = option(None, "The database, as postgresql://... or sqlite:///FILE.")
    blobs: str | None = option(None, "The blob store, as s3://BUCKET/PREFIX or a folder.")
    s3_public_url: str | None = option(
        None,
        "The S3 endpoint for clients, if it differs from the endpoint that the server uses.",
        origin,
    )
    public_url: str | None = option(
        None, "Base URL of the HTTP port as browsers reach it.", base_url
    )
    advertise_host: str | None = option(
        None, "Name by which replicas and pods reach this server.", hostname
    )
    tls_cert: Path | None = option(None, "PEM certificate chain for both ports.", _FILE)
    tls_key: Path | None = option(None, "PEM private key of that certificate.", _FILE)
    tls_ca: Path | None = option(
        None,
        "PEM file of the authority that signed the certificate, for workers and replicas to trust.",
        _FILE,
    )
    log_level: str = option(
        "info",
        "Lowest level that is logged.",
        click.Choice(["debug", "info", "warning", "error"], False),
    )
    log_format: str = option(
        "text", "Format of the log's lines.", click.Choice(["text", "json"], False)
    )
    drain_s: float = option(
        0.0,
        "Seconds to keep serving after SIGTERM, while reporting that the server is not ready.",
        seconds,
    )
    grace_s: float = option(
        10.0, "Seconds that running calls get to finish after --drain-s.", seconds
    )
    stall_timeout_s: float = option(
        300.0,
        "Seconds that a caller may go without sending or receiving a message; 0 means no limit.",
        seconds,
    )
