"""The server that most tests share: the real one, less two costs that each test would pay again.

Its sandboxes, one for each workspace, are forks that skip a second of imports, and its password
hashes are cheap. A test of how either is made starts a server of its own.
"""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace

from tests.support.forks import ForkServer

SANDBOX_FORKS = ForkServer("tensorloft_server.programs.machine.*")


class ForkedSandbox:
    """What `subprocess.Popen` is to a sandbox. The socket arrives as its standard output."""

    def __init__(self, command, pass_fds, env, cwd, **_):
        *_, module, _, memory_bytes = command
        theirs, self._lifeline = os.pipe()
        with open(theirs) as stdin, open(pass_fds[0], closefd=False) as link:
            streams = {"stdin": stdin, "stdout": link, "stderr": sys.stderr}
            arguments = "-m", module, 1, memory_bytes
            self._fork = SANDBOX_FORKS.start(*arguments, **streams, env=env, cwd=cwd)

    def __getattr__(self, name):
        return getattr(self._fork, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._lifeline)
        self._fork.wait()


def serve():
    import argon2

    from tensorloft._cli.main import main
    from tensorloft_server.programs import sandboxes

    argon2.PasswordHasher = functools.partial(argon2.PasswordHasher, time_cost=1, memory_cost=64)
    sandboxes.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedSandbox})
    main()


if __name__ == "__main__":
    serve()
