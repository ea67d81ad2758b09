"""Python processes that start at once, as forks of one that has already done their imports.

A fork is a real process, with its own id, environment, signals and exit status. A test of what
gets imported, or of a variable that is read on import, needs a plain `subprocess` instead.
"""

import atexit
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path


class Fork:
    """A running fork, with the methods of `subprocess.Popen` that wait and signal."""

    def __init__(self, arguments, link):
        self.args = arguments
        self.returncode = None
        self._lock = threading.Lock()
        self._link = link.makefile("rb", buffering=0)
        self.pid = self._read_number()

    def _read_number(self):
        line = self._link.readline()
        assert line, "the fork server has ended; its traceback is in the captured stderr"
        return int(line)

    def wait(self, timeout=None):
        with self._lock:
            if self.returncode is None:
                with selectors.DefaultSelector() as selector:
                    selector.register(self._link, selectors.EVENT_READ)
                    if not selector.select(timeout):
                        raise subprocess.TimeoutExpired(self.args, timeout)
                self.returncode = self._read_number()
                self._link.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """A Python that imports `modules` on its first use, and is then forked for each process.

    `package.*` stands for each module of a package. None may start a thread when it is imported.
    `env` has the variables that they read on import, which every fork gets too.
    """

    def __init__(self, *modules, python=sys.executable, env=None):
        self._command = python, "-P", Path(__file__).with_name("fork_server.py")
        self._modules = modules
        self._env = env or {}
        self._lock = threading.Lock()
        self._control = None

    def start(self, *arguments, stdin, stdout, stderr, env=None, cwd=None):
        """Start `python ARGUMENTS...`, which is `-m MODULE ...` or `SCRIPT ...`, on three files."""
        env = os.environ if env is None else env
        request = {
            "arguments": list(map(str, arguments)),
            "env": {name: str(value) for name, value in {**self._env, **env}.items()},
            "cwd": os.path.abspath(cwd or "."),
        }
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                descriptors = [each.fileno() for each in (theirs, stdin, stdout, stderr)]
                socket.send_fds(self._connect(), [b"."], descriptors)
            ours.sendall(json.dumps(request).encode() + b"\n")
            return Fork(request["arguments"], ours)

    def run(self, *arguments, input="", timeout=None, **options):
        """Do as `subprocess.run` with `capture_output` and `text`."""
        with (
            tempfile.TemporaryFile("w+") as stdin,
            tempfile.TemporaryFile("a+") as stdout,
            tempfile.TemporaryFile("a+") as stderr,
        ):
            stdin.write(input)
            stdin.seek(0)
            fork = self.start(*arguments, stdin=stdin, stdout=stdout, stderr=stderr, **options)
            try:
                status = fork.wait(timeout)
            finally:
                fork.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(fork.args, status, stdout.read(), stderr.read())

    def _connect(self):
        with self._lock:
            if self._control is None:
                self._control, theirs = socket.socketpair()
                with theirs:
                    process = subprocess.Popen(
                        [*self._command, str(theirs.fileno()), *self._modules],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        # The command sets this before importing gRPC; a fork would be too late.
                        env={"GRPC_VERBOSITY": "NONE", **os.environ, **self._env},
                    )
                atexit.register(process.wait)
                atexit.register(process.kill)
            return self._control
