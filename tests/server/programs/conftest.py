import contextlib

import pytest

from tests.support.server import ServerProcess


@pytest.fixture(scope="package")
def small_server(tmp_path_factory, private_home):
    """A server on a folder, whose programs get little memory and whose environment has a secret.

    It reads no checkpoint unless it is asked, so that a test knows what it has read.
    """
    data = tmp_path_factory.mktemp("programs") / "data"
    limits = "--program-memory-mib", 96, "--program-workers", 2, "--no-measuring"
    with ServerProcess(data, *limits, env={"AWS_SECRET_ACCESS_KEY": "hush"}) as server:
        yield server
    assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def small_loft(small_server):
    with small_server.connect() as loft:
        yield loft


@pytest.fixture
def without_blobs(small_server):
    """Inside this context the server can read no tensor, so whatever it answers it did not read."""

    @contextlib.contextmanager
    def hidden():
        blobs = small_server.data / "blobs"
        files = [each for each in blobs.rglob("*") if each.is_file() and each.name != "store.json"]
        assert files
        for each in files:
            each.rename(f"{each}.hidden")
        try:
            yield
        finally:
            for each in files:
                each.with_name(f"{each.name}.hidden").rename(each)

    return hidden
