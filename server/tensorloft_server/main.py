"""The life of `tensorloft serve`, from its first log line to a signal."""

import gc
import logging
import os
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from tensorloft._settings import Settings
from tensorloft_server import datafolder, logs, tls
from tensorloft_server.app import running
from tensorloft_server.welcome import welcome

log = logging.getLogger(__name__)

_FILES: Final = 10_240


def serve(settings: Settings, paths: Sequence[Path], demo: bool) -> None:
    logs.configure(settings)
    _allow_more_files()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _interrupt)
    with suppress(KeyboardInterrupt), running(settings) as server:
        endpoints = server.endpoints
        connection = {
            "address": endpoints.address,
            "http": endpoints.http,
            "token": server.admin_token,
        }
        if endpoints.tls_name:
            connection |= {"ca_file": str(tls.roots_file(settings)), "tls_name": endpoints.tls_name}
        with welcome(connection, settings, paths, demo) as greet:
            # Or each large tree would set off many walks through all that was imported.
            gc.freeze()
            gc.set_threshold(20_000)
            datafolder.announce(settings.data, connection)
            log.info("serving gRPC on %s and HTTP on %s", endpoints.address, endpoints.http)
            greet()
            _wait_for_a_signal()
    log.info("stopped")


def _allow_more_files() -> None:
    """Every connection is a descriptor, and the usual soft limit is only 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _wait_for_a_signal() -> None:
    """`signal.pause` would sleep on if the system gave the signal to another thread."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    while True:
        os.read(reader, 1)


def _interrupt(number: int, _frame: object) -> None:
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_DFL)  # A second signal ends the process at once.
    raise KeyboardInterrupt
