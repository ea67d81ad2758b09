"""The life of `tensorloft serve`, from its first log line to a signal."""

import logging
import os
import signal
from collections.abc import Sequence
from contextlib import suppress

from tensorloft._core.settings import Settings
from tensorloft._core.settings.paths import ServedPath
from tensorloft_server.runtime import tls
from tensorloft_server.serve import datafolder, logs, process
from tensorloft_server.serve.app import running
from tensorloft_server.serve.startup_tasks import run_startup_tasks

log = logging.getLogger(__name__)


def serve(settings: Settings, paths: Sequence[ServedPath], demo: bool) -> None:
    logs.configure(settings)
    process.raise_open_file_limit()
    process.limit_malloc_arenas()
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
        with run_startup_tasks(connection, settings, paths, demo) as print_links:
            process.tune_garbage_collector()
            datafolder.announce(settings.data, connection)
            log.info("serving gRPC on %s and HTTP on %s", endpoints.address, endpoints.http)
            print_links()
            _wait_for_a_signal()
    log.info("stopped")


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
