import json
import os
import subprocess
import sys

import pytest

from tests.support.needs import ROOT

LANES = ("grpc", "http", "local")


@pytest.fixture
def lanes(server):
    """Those that the shared server has: blobs in a bucket cannot be mapped."""
    return LANES[:2] if any(each.startswith("s3://") for each in server.arguments) else LANES


@pytest.fixture
def run_job(server, workspace, tmp_path):
    """Run a module of `jobs` once for each list of arguments, side by side, in new processes.

    They connect to the test's workspace. What each prints is returned, read as JSON.
    """
    settings = {
        "JAX_PLATFORMS": "cpu",
        "no_proxy": "127.0.0.1",
        "TENSORLOFT_ADDRESS": server.address,
        "TENSORLOFT_TOKEN": server.token,
        "TENSORLOFT_WORKSPACE": workspace,
    }

    def run(name, *argument_lists, env=None):
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", f"tests.client.values.jobs.{name}", *map(str, arguments)],
                cwd=ROOT,
                env={**os.environ, **settings, **(env or {})},
                stdout=subprocess.PIPE,
            )
            for arguments in argument_lists
        ]
        try:
            outputs = [process.communicate(timeout=200)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.wait() for process in processes] == [0] * len(processes)
        return [json.loads(output.splitlines()[-1]) for output in outputs]

    return run
