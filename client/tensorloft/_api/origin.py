"""Where a launch runs: its host, its command and its git commit."""

import functools
import os
import re
import shlex
import socket
import subprocess
import sys
from typing import Final

from tensorloft._api.logged_values import as_text
from tensorloft._core.masking import mask_secrets
from tensorloft.proto.v1.runs_pb2 import AttemptOrigin

_COMMAND_CHARACTERS: Final = 2000
_GIT_TIMEOUT_S: Final = 5


def describe_origin(capture: bool) -> AttemptOrigin:
    origin = AttemptOrigin(host=as_text(socket.gethostname()))
    if capture:
        command = shlex.join(mask_secrets(sys.orig_argv))
        origin.command = as_text(command[:_COMMAND_CHARACTERS])
        if found := _git_state(os.getcwd()):
            origin.git_commit, origin.git_dirty = found
    return origin


@functools.cache
def _git_state(folder: str) -> tuple[str, bool] | None:
    """Return the commit, and whether a tracked file differs from it, as when first asked."""
    command = "git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"
    try:
        status = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (commit := re.search(rb"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE)):
        return None
    return commit[1].decode(), any(not line.startswith(b"#") for line in status.splitlines())
