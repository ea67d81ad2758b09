"""The processes that programs run in: starting them, bounding their number, and ending them."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from tensorloft._core.errors import ProgramError, Unavailable
from tensorloft._core.limits import MIB
from tensorloft._core.settings import Settings
from tensorloft_server.programs.machine.link import Link

IDLE_S: Final = 60
_POLL_S: Final = 0.05
_QUEUE_S: Final = 10
_START_S: Final = 30
# What Python may need to start at all. The rest of the environment can hold passwords and keys.
_INHERITED: Final = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX")
_ONE_THREAD: Final = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class _Sandbox:
    """One process that runs programs."""

    def __init__(self, workspace_id: int, memory_bytes: int) -> None:
        self.workspace_id = workspace_id
        self.idle_since: float | None = None
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(_POLL_S)
        with theirs:
            for end in self.socket, theirs:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
            module = "tensorloft_server.programs.machine"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(memory_bytes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={
                    **{name: os.environ[name] for name in _INHERITED if name in os.environ},
                    **_ONE_THREAD,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                    "PYTHONWARNINGS": "ignore",
                },
                start_new_session=True,  # Ctrl-C is for the server, which then ends this.
            )

    def end(self) -> None:
        with self.process, self.socket:
            self.process.kill()


class Sandboxes:
    """A sandbox whose run ended cleanly waits a while for another run of the same workspace."""

    def __init__(self, settings: Settings) -> None:
        self._most = settings.program_workers
        self._timeout_s = settings.program_timeout_s
        self._memory_bytes = settings.program_memory_mib * MIB
        self._all: list[_Sandbox] = []
        self._changed = threading.Condition()

    @contextmanager
    def borrow(self, workspace_id: int, check: Callable[[], None]) -> Iterator[Link]:
        """Yield the link to a sandbox, which is killed if the block raises.

        `check` is called often, and ends the run by raising.
        """
        sandbox = self._take(workspace_id, check)
        # The sandbox keeps its own time. This is for one that never gets as far as that.
        give_up_at = time.monotonic() + self._timeout_s + _START_S

        def watch() -> None:
            check()
            if time.monotonic() > give_up_at:
                raise self._stopped(-signal.SIGALRM)

        try:
            yield Link(sandbox.socket, watch)
        except BaseException as error:
            self._discard(sandbox)
            if isinstance(error, ConnectionError):
                raise self._stopped(sandbox.process.returncode) from None
            raise
        with self._changed:
            sandbox.idle_since = time.monotonic()
            self._changed.notify()

    def end_idle(self, idle_s: float = IDLE_S) -> None:
        with self._changed:
            for sandbox in self._all[:]:
                if sandbox.idle_since and time.monotonic() - sandbox.idle_since >= idle_s:
                    self._discard(sandbox)

    def _take(self, workspace_id: int, check: Callable[[], None]) -> _Sandbox:
        give_up_at = time.monotonic() + _QUEUE_S
        with self._changed:
            while True:
                # One that timed out under a caller who has stopped reading no longer counts.
                alive = [each for each in self._all if each.process.poll() is None]
                idle = [each for each in alive if each.idle_since]
                for sandbox in idle:
                    if sandbox.workspace_id == workspace_id:
                        sandbox.idle_since = None
                        return sandbox
                if len(alive) < self._most:
                    self._all.append(self._start(workspace_id))
                    return self._all[-1]
                if idle:
                    self._discard(idle[0])
                    continue
                if time.monotonic() > give_up_at:
                    raise Unavailable(
                        f"the server is already running {self._most} programs; try again, or raise "
                        "the server's --program-workers"
                    )
                self._changed.wait(_POLL_S)
                check()

    def _start(self, workspace_id: int) -> _Sandbox:
        try:
            return _Sandbox(workspace_id, self._memory_bytes)
        except OSError as error:
            raise Unavailable(
                f"the server cannot start a process for the program ({error.strerror}); try again"
            ) from None

    def _discard(self, sandbox: _Sandbox) -> None:
        sandbox.end()
        with self._changed:
            self._all.remove(sandbox)
            self._changed.notify()

    def _stopped(self, status: int | None) -> ProgramError:
        if status == -signal.SIGALRM:
            return ProgramError(
                f"the program was stopped at the server's time limit of {self._timeout_s:g} s; "
                "look for an endless loop, or raise the server's --program-timeout-s"
            )
        return ProgramError(
            f"the program's process ended abruptly (status {status}), perhaps because it ran out "
            "of memory; process less data at a time"
        )
