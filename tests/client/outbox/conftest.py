import pytest

from tests.support.server import ServerProcess


@pytest.fixture(scope="package")
def own_server(tmp_path_factory, private_home):
    with ServerProcess(tmp_path_factory.mktemp("outbox") / "data") as server:
        yield server
    assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def own(own_server):
    """A server that a test may kill or freeze."""
    yield own_server
    if own_server.process.poll() is not None:
        own_server.start()


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLOFT_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture
def name(request):
    """An experiment of this test's own."""
    return request.node.name
