"""Settings of the listeners and the storage."""

from dataclasses import dataclass
from pathlib import Path

import click

from tensorloft._credentials import DEFAULT_PORT, default_data_folder
from tensorloft._settings.option import option

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True, kw_only=True)
class CoreSettings:
    data: Path = option(
        default_data_folder,
        "Folder for connection.json, and by default for the database and the blobs.",
        click.Path(file_okay=False, path_type=Path),
    )
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(DEFAULT_PORT, "gRPC port; 0 picks a free one.", _PORT)
    http_port: int = option(7071, "HTTP port; 0 picks a free one.", _PORT)
    database: str | None = option(None, "postgresql://... or sqlite:///FILE.")
    blobs: str | None = option(None, "s3://BUCKET/PREFIX or a folder.")
    s3_public_url: str | None = option(
        None, "The S3 endpoint as clients reach it, if not as the server does."
    )
    public_url: str | None = option(None, "Base URL of the HTTP port as browsers reach it.")
    advertise_host: str | None = option(None, "Name by which replicas and pods reach this server.")
    tls_cert: Path | None = option(None, "PEM certificate chain for both ports.", _FILE)
    tls_key: Path | None = option(None, "PEM private key of that certificate.", _FILE)
    tls_ca: Path | None = option(
        None, "PEM authority that signed it, for workers and replicas to trust.", _FILE
    )
    log_level: str = option(
        "info", "Least level logged.", click.Choice(["debug", "info", "warning", "error"], False)
    )
