"""Real PostgreSQL and S3 servers, on loopback, that a test can stop and start again."""

import base64
import http.client
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
import uuid
from pathlib import Path

import psycopg

from tests.support import needs
from tests.support.server import wait_for
from tests.support.strict_s3 import StrictFront


def free_port():
    """For a program that cannot be given port 0."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(url, token=None, tls=None, **headers):
    """Return the status and the body of a GET; the status is None if nothing answers."""
    if token:
        headers["Authorization"] = f"Bearer {token}"
    direct = urllib.request.OpenerDirector()  # No proxy, no redirect, and no raising on a status.
    direct.add_handler(
        urllib.request.HTTPSHandler(context=tls)
        if url.startswith("https:")
        else urllib.request.HTTPHandler()
    )
    try:
        with direct.open(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""


class Service:
    """A program with a folder of its own. Subclasses give `command` and `answers`."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        # Not pytest's folder, which another user cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="tensorloft-test-"))
        self.port = free_port()
        self.options = {}
        self.process = None

    def start(self):
        log_path = self.folder / "log"
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                **self.options,
            )
        wait_for(lambda: self.process.poll() is not None or self.answers(), 120, self.command[0])
        assert self.process.poll() is None, log_path.read_text()
        return self

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Service):
    stop_signal = signal.SIGINT  # Ends its sessions without waiting for them.

    def __init__(self, user="tests", password=None):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        initdb = Path(debian[-1] if debian else needs.program("initdb"))
        super().__init__()
        password = password or secrets.token_hex(8)
        self.url = f"postgresql://{user}:{password}@127.0.0.1:{self.port}"
        self._login = {"host": "127.0.0.1", "port": self.port, "user": user, "password": password}
        (self.folder / "password").write_text(password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.options = {"user": "nobody"}
            for path in self.folder, self.folder / "password":
                shutil.chown(path, "nobody")
        flags = ["--no-sync", "--encoding=UTF8", "--no-locale", "--auth=scram-sha-256"]
        subprocess.run(
            [initdb, "data", "--username", user, "--pwfile=password", *flags],
            cwd=self.folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self.options,
        )
        self.command = [
            *(initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", self.port),
            *("-c", "unix_socket_directories=", "-c", "fsync=off", "-c", "max_connections=200"),
        ]

    def answers(self):
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def execute(self, statement):
        with psycopg.connect(**self._login, dbname="postgres", autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self, name=None):
        """Return the URL of an empty database that sorts text as people do, as most are set to."""
        name = name or f"d{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE en")
        return f"{self.url}/{name}"


class S3(Service):
    """MinIO with one bucket, behind Amazon's rules. `environment` leads to it, and nowhere else."""

    bucket = "tests"
    kms_key = "the-key"

    def __init__(self, strict=True):
        """Without `strict`, nothing stands in front of MinIO to slow it."""
        program = needs.program("minio")
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        (self.folder / "data" / self.bucket).mkdir(parents=True)
        self._front, self._own_port = None, free_port() if strict else self.port
        address = f"127.0.0.1:{self._own_port}"
        self.command = [program, "server", "data", "--quiet", "--address", address]
        self.options["env"] = {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_KMS_SECRET_KEY": f"{self.kms_key}:{base64.b64encode(os.urandom(32)).decode()}",
        }

    def start(self):
        if self._own_port != self.port:
            self._front = StrictFront(self.port, self._own_port)
        return super().start()

    def stop(self):
        if self._front:
            self._front.server_close()
        super().stop()

    def answers(self):
        return fetch(f"{self.endpoint}/minio/health/cluster")[0] == 200

    def new_prefix(self):
        return f"s3://{self.bucket}/{uuid.uuid4().hex}"

    def unfinished_uploads(self):
        """Return MinIO's folder for each. Over S3 it lists only those of a key that is named."""
        return set((self.folder / "data/.minio.sys/multipart").glob("*/*"))
