"""The sandbox: a process with no credentials, which runs the jobs that its socket brings.

Its limits are kept by the kernel, so they hold even inside one endless call of NumPy or Python.
"""

import contextlib
import fcntl
import gc
import json
import os
import resource
import select
import signal
import socket
import sys
from pathlib import Path

import numpy as np

from tensorloft._core.errors import InvalidInput, ProgramError
from tensorloft.programs._requests import decode_call
from tensorloft.proto.v1.programs_pb2 import RunProgramRequest
from tensorloft_server.programs.machine.inputs import Inputs
from tensorloft_server.programs.machine.interpreter import MOST_NESTED_CALLS
from tensorloft_server.programs.machine.job import Job
from tensorloft_server.programs.machine.link import Kind, Link
from tensorloft_server.programs.machine.results import Results


def main() -> None:
    descriptor, memory_bytes = map(int, sys.argv[1:])
    _end_with_the_server()
    _limit_memory(memory_bytes)
    sys.setrecursionlimit(3 * MOST_NESTED_CALLS)
    gc.freeze()
    link = Link(socket.socket(fileno=descriptor))
    with contextlib.suppress(ConnectionError):
        while True:
            job = json.loads(link.receive()[1])
            signal.setitimer(signal.ITIMER_REAL, job["timeout_s"])
            link.send(*_run(link, job["version_ids"], memory_bytes))
            gc.collect()
            signal.setitimer(signal.ITIMER_REAL, 0)


def _end_with_the_server() -> None:
    """Have SIGIO, which ends a process, sent when the server's end of standard input closes."""
    for number in signal.SIGIO, signal.SIGALRM:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:  # It closed already, and may have left a job behind.
        sys.exit()


def _limit_memory(memory_bytes: int) -> None:
    """Allow `memory_bytes` on top of the interpreter and its libraries."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform != "linux":  # Other systems do not enforce the limit.
        return
    square = np.ones((256, 256))
    square @ square  # BLAS takes its buffers on first use, and aborts if it cannot have them.
    pages = int(Path("/proc/self/statm").read_bytes().split()[0])
    most_bytes = pages * resource.getpagesize() + memory_bytes
    inherited = resource.getrlimit(resource.RLIMIT_AS)[1]
    if inherited != resource.RLIM_INFINITY:
        most_bytes = min(most_bytes, inherited)
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))


def _run(link: Link, version_ids: dict[str, int], memory_bytes: int) -> tuple[Kind, bytes]:
    request = RunProgramRequest.FromString(link.receive()[1])
    try:
        inputs, results = (
            Inputs(link, version_ids, memory_bytes),
            Results(link, bool(request.save_as)),
        )
        manifest = Job(decode_call(request), inputs, results).run(request.map_leaves)
        return Kind.DONE, manifest.SerializeToString()
    except ProgramError as error:
        problem = str(error)
    except InvalidInput as error:
        problem = f"the program's result cannot be returned: {error}"
    except MemoryError:
        problem = (
            f"the program was stopped at the server's limit of {memory_bytes >> 20:,} MiB of "
            "memory; process less data at a time, for example with map_leaves, or raise the "
            "server's --program-memory-mib"
        )
    return Kind.FAILED, problem[:4096].encode(errors="replace")


if __name__ == "__main__":
    main()
