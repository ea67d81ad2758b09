"""A real `tensorloft serve` process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import tensorloft
from tests.support.forks import ForkServer

COMMAND = (sys.executable, "-m", "tensorloft")
# Both also load what the product imports on first use. Programs bring ml_dtypes, a whole second.
CLIENT_FORKS = ForkServer(
    "tensorloft._cli.*", "tensorloft._api.*", "tensorloft.programs.*", "rich.progress"
)
SERVER_FORKS = ForkServer(
    "tensorloft._cli.*",
    "tensorloft_server.serve.*",
    "tensorloft.programs.*",
    "cryptography.x509",
    "jinja2",
    "sqlalchemy.dialects.sqlite",
    "sqlalchemy.dialects.postgresql",
    # `make floor` runs clients on dependencies that are too old for the server.
    python=os.environ.get("TEST_SERVER_PYTHON", sys.executable),
)


def wait_for(condition, timeout_s=60, what="the condition"):
    """Poll `condition` and return its first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class ServerProcess:
    """Starts on free ports and keeps them over restarts. Its output goes to `log_path`.

    It and its `cli` calls are forks, which skip the imports, unless `command` names a program.
    """

    module = "tensorloft"

    def __init__(self, data, *arguments, env=None, command=None):
        self.data = Path(data)
        self.arguments = [str(each) for each in arguments]
        self.env = env or {}
        self.command = command
        self.log_path = self.data.with_name(self.data.name + ".log")
        self.port = self.http_port = 0
        self.process = None

    def start(self):
        (self.data / "connection.json").unlink(missing_ok=True)
        ports = ["--port", str(self.port), "--http-port", str(self.http_port)]
        arguments = ["serve", "--data", str(self.data), *ports, *self.arguments]
        env = {**os.environ, "TENSORLOFT_LAZY_SHARED_WORKER": "1", **self.env}
        with open(os.devnull) as nothing, self.log_path.open("ab") as log:
            options = {"stdin": nothing, "stdout": log, "stderr": log, "env": env}
            if self.command:
                self.process = subprocess.Popen([*self.command, *arguments], **options)
            else:
                self.process = SERVER_FORKS.start("-m", self.module, *arguments, **options)
        return self.await_announcement()

    def await_announcement(self):
        announcement = self.data / "connection.json"
        wait_for(lambda: announcement.exists() or self.process.poll() is not None, 120, "a server")
        assert self.process.poll() is None, f"the server did not start:\n{self.log()}"
        self.connection = json.loads(announcement.read_text())
        self.address, self.http, self.token = map(self.connection.get, ("address", "http", "token"))
        self.port, self.http_port = (int(x.rpartition(":")[2]) for x in (self.address, self.http))
        return self

    def stop(self, how=signal.SIGTERM):
        """Signal the server, wait for it, and return its exit status."""
        if self.process is None:
            return None
        if self.process.poll() is None:
            self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        return self.start()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def connect(self, **options):
        defaults = {name: self.connection.get(name) for name in ("token", "ca_file", "tls_name")}
        return tensorloft.connect(self.address, **{**defaults, **options})

    def cli(self, *arguments, workspace=None, check=True, input=None, env=None):
        """Run a client command against this server and return the finished process."""
        settings = {
            "TENSORLOFT_ADDRESS": self.address,
            "TENSORLOFT_TOKEN": self.token,
            "TENSORLOFT_WORKSPACE": workspace or "",
            "TENSORLOFT_CA_FILE": self.connection.get("ca_file", ""),
            "TENSORLOFT_TLS_NAME": self.connection.get("tls_name", ""),
        }
        options = {"input": input or "", "env": {**os.environ, **settings, **(env or {})}}
        if self.command:
            command = [*self.command, *map(str, arguments)]
            done = subprocess.run(command, capture_output=True, text=True, **options)
        else:
            done = CLIENT_FORKS.run("-m", "tensorloft", *arguments, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert not check or done.returncode == 0, done.stderr
        return done

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class SharedServer(ServerProcess):
    """A server with the shortcuts of `tests.support.shared_server`."""

    module = "tests.support.shared_server"

    def __init__(self, data, *arguments):
        super().__init__(data, *arguments, env={"PYTHONPATH": str(Path(__file__).parents[2])})
