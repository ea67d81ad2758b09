"""Training jobs as real processes, and what they leave behind."""

import glob
import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

import tensorloft

PRELUDE = """
import os, signal, sys, time
import numpy as np
import tensorloft
NAME = sys.argv[1]
def say(*words): print(*words, flush=True)
"""


@contextmanager
def job(server, name, script, python=sys.executable, **env):
    """Run a script, which finds the server in its environment and the experiment in `NAME`."""
    if server:
        env = {"TENSORLOFT_ADDRESS": server.address, "TENSORLOFT_TOKEN": server.token, **env}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = python, "-c", PRELUDE + textwrap.dedent(script), name
    with subprocess.Popen(command, env={**os.environ, **env}, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run(server, name, script, status=0, **options):
    """Run a script to its end, and return what it printed and what it warned of."""
    with job(server, name, script, **options) as process:
        said, warned = process.communicate(timeout=240)
    assert process.returncode == status, warned
    return said, without_links(warned)


def without_links(warned):
    return re.sub(r"(?m)^Tensorloft: .* is at http.*\n", "", warned)


def hear(process, word):
    line = process.stdout.readline()
    assert line.strip() == word, line or process.stderr.read()


@contextmanager
def away(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def ends_unsent():
    return pytest.raises(tensorloft.Unavailable, match="has not reached the server")


def logged(loft, name, trial="a", tag="loss"):
    """Every step that was stored, repeats too."""
    return loft.scalars(name, trial, tag, raw=True).steps.tolist()


def saved(loft, name, trial="a"):
    return [version.step for version in loft.get_trial(name, trial).versions()]


def spooled_saves(spool):
    return spooled(spool, "*.save")


def spooled(spool, pattern):
    """List the journals' files. `Path.glob` would fail on a journal that goes meanwhile."""
    return sorted(spool / each for each in glob.glob(f"*.journal/{pattern}", root_dir=spool))
