import functools

import pytest

from tests.client.outbox import jobs


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLOFT_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture
def run(server, workspace):
    """Run a script to its end, with `NAME` the experiment "e" in the workspace of `loft`."""
    return functools.partial(jobs.run, server, "e", TENSORLOFT_WORKSPACE=workspace)


@pytest.fixture
def job(server, workspace):
    return functools.partial(jobs.job, server, "e", TENSORLOFT_WORKSPACE=workspace)
