"""Workers that are child processes of this server."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Final

from tensorloft._core.errors import InternalError
from tensorloft_server.boards.pools.base import Phase, WorkerSpec, WorkerStatus
from tensorloft_server.boards.worker.contract import READY_LINE
from tensorloft_server.runtime.endpoints import join_address

LOOPBACK: Final = "127.0.0.1"
# The rest of the server's environment holds its secrets, and proxies that would misroute calls.
_INHERITED: Final = ("PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH", "PYTHON", "LC_", "SSL_")
_UNREAD_LINES: Final = 1000
_LINE_BYTES: Final = 8192


class ProcessPool:
    """A `Pool` of child processes.

    `changed` is called, from any thread, when a worker becomes ready or exits.
    """

    name = "process"
    local = True

    def __init__(
        self,
        capacity: int,
        changed: Callable[[], None],
        host: str = LOOPBACK,
        advertised_host: str = LOOPBACK,
    ) -> None:
        self.capacity = capacity
        self._changed = changed
        self._host = host
        self._advertised_host = advertised_host
        self._workers: dict[str, _Process] = {}

    def start(self, spec: WorkerSpec) -> None:
        spec = replace(spec, config=replace(spec.config, ends_with_stdin=True))
        inherited = {key: value for key, value in os.environ.items() if key.startswith(_INHERITED)}
        try:
            process = subprocess.Popen(
                spec.command(sys.executable),
                env={**inherited, **spec.environment(self._host, 0)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the server, which then stops its workers.
            )
        except OSError as error:
            raise InternalError(f"a worker process could not be started ({error})") from None
        self._workers[spec.id] = _Process(process, self._advertised_host, self._changed)

    def observe(self) -> Mapping[str, WorkerStatus]:
        return {worker_id: worker.status for worker_id, worker in self._workers.items()}

    def output(self, worker_id: str) -> Sequence[str]:
        unread = self._workers[worker_id].unread
        return [unread.popleft() for _ in range(len(unread))]

    def stop(self, worker_id: str) -> None:
        if worker := self._workers.pop(worker_id, None):
            worker.stop()

    def close(self) -> None:
        for worker_id in list(self._workers):
            self.stop(worker_id)


class _Process:
    """One worker process, whose status and output a thread follows."""

    def __init__(
        self, process: subprocess.Popen[bytes], host: str, changed: Callable[[], None]
    ) -> None:
        self._process = process
        self.status = WorkerStatus(
            Phase.STARTING, place=f"process {process.pid} on {socket.gethostname()}"
        )
        self.unread: deque[str] = deque(maxlen=_UNREAD_LINES)
        self._reader = threading.Thread(
            target=self._follow, args=(host, changed), name="board worker", daemon=True
        )
        self._reader.start()

    def stop(self) -> None:
        self._process.kill()  # It has nothing to save.
        self._reader.join()

    def _follow(self, host: str, changed: Callable[[], None]) -> None:
        last = ""
        with self._process as process:
            assert process.stdout
            while data := process.stdout.readline(_LINE_BYTES):
                if not (line := data.decode(errors="replace").rstrip()):
                    continue
                self.unread.append(line)
                if self.status.phase is Phase.STARTING and line.startswith(READY_LINE):
                    address = join_address(host, int(line.removeprefix(READY_LINE)))
                    self.status = replace(self.status, phase=Phase.READY, address=address)
                    changed()
                else:
                    last = line
        detail = _exit_reason(process.returncode, last)
        self.status = WorkerStatus(Phase.FAILED, self.status.place, detail=detail)
        changed()


def _exit_reason(status: int, last_line: str) -> str:
    if status == -signal.SIGKILL:
        return (
            "the worker got signal 9 (SIGKILL), either because someone killed it or because the "
            "machine ran out of memory"
        )
    if status < 0:
        return f"the worker got signal {-status} ({signal.strsignal(-status)})"
    return f"the worker exited with code {status}" + (f": {last_line}" if last_line else "")
