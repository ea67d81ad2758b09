"""The databases that a suite is run on: SQLite, and a PostgreSQL of its own that syncs."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.harness import Bench, Missing
from benchmarks.servers import Server, running


@dataclass(frozen=True)
class Database:
    """A kind of catalog."""

    suffix: str
    """What the name of a row that was measured on it ends with."""
    new_url: Callable[[], str] | None = None

    @contextmanager
    def server(self, bench: Bench) -> Iterator[tuple[Server, str]]:
        """Yield a server on a new store, and the URL of its catalog."""
        url = self.new_url() if self.new_url else ""
        with bench.server(*(["--database", url] if url else [])) as server:
            yield server, url or f"sqlite:///{server.data / 'catalog.sqlite'}"


def databases(bench: Bench) -> Iterator[Database]:
    """Yield each in turn. Raises `Missing` after the first, unless PostgreSQL is installed."""
    yield Database("")
    with _postgresql(bench.scratch) as new_url:
        yield Database(", on PostgreSQL", new_url)


@contextmanager
def _postgresql(scratch: Path) -> Iterator[Callable[[], str]]:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (initdb := debian[-1] if debian else shutil.which("initdb")):
        raise Missing("PostgreSQL's `initdb` is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    password, numbers = secrets.token_hex(16), itertools.count()
    url = f"postgresql://benchmarks:{password}@127.0.0.1:{port}"

    def execute(statement: str) -> bool:
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            return bool(connection.execute(statement))

    def answers() -> bool:
        with suppress(psycopg.OperationalError):
            return execute("SELECT 1")
        return False

    def new_url() -> str:
        execute(f"CREATE DATABASE {(name := f'store{next(numbers)}')}")
        return f"{url}/{name}"

    # Beside the scratch folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=scratch.parent) as folder:
        options: dict[str, Any] = {"cwd": folder}
        Path(folder, "password").write_text(password, encoding="utf-8")
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            options["user"] = "nobody"
            for path in folder, Path(folder, "password"):
                shutil.chown(path, "nobody")
        flags = "--username=benchmarks", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"
        command = [initdb, "data", *flags, "--encoding=UTF8", "--no-locale"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
        command = [Path(initdb).with_name("postgres"), "-D", "data", "-h", "127.0.0.1"]
        command += "-p", str(port), "-c", "unix_socket_directories="
        with running(command, scratch / "postgresql.log", answers, **options):
            yield new_url
