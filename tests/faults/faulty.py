"""The real server, made to die or to fail at a chosen step of its writing.

A step is an operation on a blob's file or folder, a change of schema, or either side of a database
commit. Run as a module, this starts the server again whenever it is killed, by a fork, which saves
the imports.
"""

import errno
import json
import os
import signal
import sqlite3
import stat
import sys
import threading
from pathlib import Path

from tests.support.server import ServerProcess, wait_for

ROOT = Path(__file__).resolve().parents[2]  # `needs.ROOT` would cost each start pytest's import.


class FaultyServer(ServerProcess):
    """A server that can be armed with a fault, and that comes back when it is killed."""

    module = "tests.faults.faulty"

    def __init__(self, data, *arguments):
        super().__init__(data, *arguments, env={"PYTHONPATH": str(ROOT)})
        self._plan, self._trace = _control_files(self.data)

    def arm(self, step=0, fault=""):
        """Count steps anew, and at number `step` do `fault`: "kill", or an errno's name."""
        self._trace.write_text("")
        scratch = self._plan.with_suffix(".new")
        scratch.write_text(json.dumps([step, fault]))
        scratch.replace(self._plan)

    def disarm(self):
        """Wait until a server answers, and return the steps that were taken since `arm`."""
        self._plan.unlink()
        steps = self._trace.read_text().splitlines()
        if steps and steps[-1].endswith("kill"):
            wait_for(lambda: self._trace.with_suffix(".reborn").exists(), what="the kill")
            self._trace.with_suffix(".reborn").unlink()
            self.await_announcement()
        return steps


def _control_files(data):
    return data.with_name(f"{data.name}-plan.json"), data.with_name(f"{data.name}-trace.txt")


def _install(data):
    from sqlalchemy.engine.default import DefaultDialect

    plan, trace = _control_files(data)
    lock = threading.Lock()

    def step(name, *, database=False):
        with lock:
            try:
                number, fault = json.loads(plan.read_text())
            except FileNotFoundError:
                return
            if len(trace.read_text().splitlines()) + 1 != number:
                fault = ""
            with trace.open("a") as file:
                print(name, *filter(None, [fault]), file=file)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        if fault and database:
            error = sqlite3.OperationalError(fault)
            error.sqlite_errorname = "SQLITE_FULL" if fault == "ENOSPC" else "SQLITE_IOERR"
            raise error
        if fault:
            raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))

    def watch(name):
        real = getattr(os, name)

        def watched(target, *arguments, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if type(target) is int else str(target)
            is_reading = name == "open" and not arguments[0] & os.O_WRONLY
            if path.startswith(str(data / "blobs")) and not is_reading:
                is_folder = name == "fsync" and stat.S_ISDIR(os.fstat(target).st_mode)
                step(f"{name}{' folder' * is_folder}")
            return real(target, *arguments, **options)

        setattr(os, name, watched)

    for name in "mkdir", "open", "write", "fsync", "replace", "unlink":
        watch(name)
    commit, execute = DefaultDialect.do_commit, DefaultDialect.do_execute

    def watched_commit(self, connection):
        step("commit", database=True)
        commit(self, connection)
        step("committed", database=True)

    def watched_execute(self, cursor, statement, *arguments):
        if statement.lstrip().startswith("CREATE TABLE"):
            step("create table", database=True)
        execute(self, cursor, statement, *arguments)

    DefaultDialect.do_commit, DefaultDialect.do_execute = watched_commit, watched_execute


def _serve_again_and_again():
    import tensorloft_server.serve.main  # noqa: F401
    from tensorloft._cli.main import main

    data = Path(sys.argv[sys.argv.index("--data") + 1])
    while child := os.fork():
        signal.signal(signal.SIGTERM, lambda *_, child=child: os.kill(child, signal.SIGTERM))
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)
        (data / "connection.json").unlink(missing_ok=True)
        _control_files(data)[1].with_suffix(".reborn").touch()
    _install(data)
    main()


if __name__ == "__main__":
    _serve_again_and_again()
