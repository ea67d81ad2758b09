"""The real server, made to die or to fail at a chosen step of its writing.

A step is an operation on a blob's file or folder, either side of one on a bucket, a change of
schema, or either side of a database commit. Run as a module, this starts the server again whenever
it is killed, by a fork, which saves the imports.
"""

import errno
import fcntl
import json
import os
import signal
import sqlite3
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

import tensorloft
from tests.support.server import ServerProcess, wait_for

ROOT = Path(__file__).resolve().parents[2]  # `needs.ROOT` would cost each start pytest's import.
FAULTS = {
    "kill": tensorloft.Unavailable,
    "EIO": tensorloft.Unavailable,
    "ENOSPC": tensorloft.StorageFull,
}
"""Each fault, and what a caller then gets."""


class FaultyServer(ServerProcess):
    """A server that can be armed with a fault, and that comes back when it is killed."""

    module = "tests.faults.faulty"

    def __init__(self, data, *arguments):
        # Measuring commits in the background, which would shift the steps that are counted.
        super().__init__(data, "--no-measuring", *arguments, env={"PYTHONPATH": str(ROOT)})
        self._plan, self._trace = _control_files(self.data)

    def arm(self, step=0, fault=""):
        """Count steps anew, and at number `step` do `fault`, which is one of `FAULTS`."""
        with _locked(self._trace) as trace:
            trace.truncate(0)
            self._plan.write_text(json.dumps([step, fault]))

    def disarm(self):
        """Wait until a server answers, and return the steps that were taken since `arm`."""
        with _locked(self._trace) as trace:
            self._plan.unlink()
            steps = trace.read().splitlines()
        if any(each.endswith("kill") for each in steps):
            wait_for(lambda: self._trace.with_suffix(".reborn").exists(), what="the kill")
            self._trace.with_suffix(".reborn").unlink()
            self.await_announcement()
        return steps


def _control_files(data):
    return data.with_name(f"{data.name}-plan.json"), data.with_name(f"{data.name}-trace.txt")


@contextmanager
def _locked(path):
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file


def _install(data):
    plan, trace = _control_files(data)

    def step(name, error_for):
        with _locked(trace) as file:
            if not plan.exists():
                return
            number, fault = json.loads(plan.read_text())
            if len(file.readlines()) + 1 != number:
                fault = ""
            print(name, *filter(None, [fault]), file=file, flush=True)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        if fault:
            raise error_for(fault)

    _watch_database(step)
    if _has("s3://"):
        _watch_bucket(step)
    else:
        _watch_folder(step, data / "blobs")


def _has(scheme):
    return any(each.startswith(scheme) for each in sys.argv)


def _watch_folder(step, folder):
    def error_for(fault):
        return OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))

    def watch(name):
        real = getattr(os, name)

        def watched(target, *arguments, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if type(target) is int else str(target)
            is_reading = name == "open" and not arguments[0] & os.O_WRONLY
            if path.startswith(str(folder)) and not is_reading:
                is_folder = name == "fsync" and stat.S_ISDIR(os.fstat(target).st_mode)
                step(f"{name}{' folder' * is_folder}", error_for)
            return real(target, *arguments, **options)

        setattr(os, name, watched)

    for name in "mkdir", "open", "write", "fsync", "replace", "unlink":
        watch(name)


def _watch_bucket(step):
    """An error here is one that has outlasted the retries. After a request, its reply is lost."""
    from tensorloft_server.storage.s3 import S3Blobs

    def error_for(fault):
        return FAULTS[fault](fault)

    def watch(name):
        real = getattr(S3Blobs, name)

        def watched(self, key, *arguments):
            if key.startswith("packs"):  # Not the marker, which a probe reads at its own times.
                step(name, error_for)
            result = real(self, key, *arguments)
            if name not in ("read", "list"):
                step(f"{name} done", error_for)
            return result

        setattr(S3Blobs, name, watched)

    for name in "begin_parts", "part_url", "finish_parts", "delete", "read", "list":
        watch(name)
    create = S3Blobs.create

    @contextmanager
    def watched_create(*arguments, **options):
        with create(*arguments, **options) as writer:
            yield writer
            step("put", error_for)
        step("put done", error_for)

    S3Blobs.create = watched_create


def _watch_database(step):
    from sqlalchemy.engine.default import DefaultDialect

    def error_for(fault):
        if _has("postgresql://"):
            from psycopg import errors

            return (errors.DiskFull if fault == "ENOSPC" else errors.IoError)(fault)
        error = sqlite3.OperationalError(fault)
        error.sqlite_errorname = "SQLITE_FULL" if fault == "ENOSPC" else "SQLITE_IOERR"
        return error

    commit, execute = DefaultDialect.do_commit, DefaultDialect.do_execute

    def watched_commit(self, connection):
        step("commit", error_for)
        commit(self, connection)
        step("committed", error_for)

    def watched_execute(self, cursor, statement, *arguments):
        if (name := statement.lower().split()[:2]) in (["create", "table"], ["alter", "table"]):
            step(" ".join(name), error_for)
        execute(self, cursor, statement, *arguments)

    DefaultDialect.do_commit, DefaultDialect.do_execute = watched_commit, watched_execute


def _serve_again_and_again():
    import tensorloft_server.serve.main
    from tensorloft._cli.main import main

    if _has("postgresql://"):
        import psycopg  # noqa: F401
    if _has("s3://"):
        import tensorloft_server.storage.s3  # noqa: F401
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
