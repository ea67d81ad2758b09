"""Training jobs in processes of their own. A `conftest.py` imports the fixture."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.forks import ForkServer
from tests.support.needs import ROOT

TORCH = ForkServer(
    "tensorloft._api.loft",
    "ml_dtypes",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    env={"OMP_NUM_THREADS": "1"},
)
JAX = ForkServer(
    "tensorloft._api.loft", "jax", env={"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
)


@pytest.fixture
def run_job(request, server, workspace):
    """Run a module of the `jobs` beside the test, side by side for each list of arguments.

    They connect to the test's workspace. What each prints last is returned, read as JSON.
    """
    package = ".".join(request.path.parent.relative_to(ROOT).parts)
    settings = {
        "no_proxy": "127.0.0.1",
        "TENSORLOFT_ADDRESS": server.address,
        "TENSORLOFT_TOKEN": server.token,
        "TENSORLOFT_WORKSPACE": workspace,
    }

    def run(name, *argument_lists, env=None):
        forks = TORCH if name.startswith(("torch", "dcp")) else JAX
        options = {"cwd": ROOT, "env": {**os.environ, **settings, **(env or {})}, "timeout": 200}

        def one(arguments):
            done = forks.run("-m", f"{package}.jobs.{name}", *arguments, **options)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout.splitlines()[-1])

        with ThreadPoolExecutor(len(argument_lists)) as pool:
            return list(pool.map(one, argument_lists))

    return run
