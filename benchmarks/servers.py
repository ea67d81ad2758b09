"""The server that is measured, and a relay that counts the bytes to and from it."""

import ctypes
import http.client
import json
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import tensorloft

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, timeout_s: float = 120) -> T:
    """Return the first true result of `condition`, or raise `TimeoutError`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{what} did not come within {timeout_s:g} s")
        time.sleep(0.02)
    return result


@contextmanager
def running(
    command: list[Any], log: Path, is_ready: Callable[[], object], **options: Any
) -> Iterator[int]:
    """Run a program that writes to `log` until the block ends. Yield its pid once it is ready.

    `options` go to `subprocess.Popen`.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    with process:
        try:
            wait_for(lambda: is_ready() or process.poll() is not None, f"the start of {command}")
            if process.poll() is not None:
                raise RuntimeError(f"{command} did not start:\n{log.read_text(errors='replace')}")
            yield process.pid
        finally:
            process.terminate()


@dataclass(frozen=True)
class Server:
    """A running `tensorloft serve`, and an admin's way into it."""

    data: Path
    pid: int
    address: str
    http: str
    token: str

    def connect(self, **options: Any) -> tensorloft.Loft:
        return tensorloft.connect(self.address, self.token, **{"workspace": "", **options})

    def page(self, path: str) -> str:
        """Fetch a page of the console, on a new connection."""
        with closing(http.client.HTTPConnection(urlsplit(self.http).netloc, timeout=60)) as link:
            link.request("GET", path, headers={"Authorization": f"Bearer {self.token}"})
            return link.getresponse().read().decode()

    def cpu_s(self) -> float:
        """Return the processor time that it has used. `/proc` has that only in steps of 10 ms."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)):
            raise ProcessLookupError("the server has ended")
        return time.clock_gettime(clock.value)


@contextmanager
def serving(data: Path, *arguments: object) -> Iterator[Server]:
    """Serve the store in `data` on free ports. No board's worker runs until a board needs it."""
    options = "--data", data, "--port", 0, "--http-port", 0, "--lazy-shared-worker", *arguments
    command = [sys.executable, "-m", "tensorloft", "serve", *map(str, options)]
    announcement = data / "connection.json"
    with running(command, data.with_suffix(".log"), announcement.exists) as pid:
        found = json.loads(announcement.read_bytes())
        yield Server(data, pid, found["address"], found["http"], found["token"])


@dataclass
class MeteredClient:
    """A client on the `grpc` lane, and the bytes that it has sent and received."""

    loft: tensorloft.Loft
    moved_bytes: int = 0


@contextmanager
def metered(server: Server) -> Iterator[MeteredClient]:
    """Yield a client whose connections all pass through a counting relay."""
    host, _, port = server.address.rpartition(":")
    counting = threading.Lock()

    def relay(near: socket.socket, *_: object) -> None:
        with suppress(OSError), socket.create_connection((host, int(port))) as far:
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                with counting:
                    client.moved_bytes += len(data)
                (far if source is near else near).sendall(data)

    with socketserver.ThreadingTCPServer((host, 0), relay) as listener:
        listener.daemon_threads = True
        address = f"{host}:{listener.server_address[1]}"
        client = MeteredClient(tensorloft.connect(address, server.token, "", lane="grpc"))
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            with client.loft:
                yield client
        finally:
            listener.shutdown()
