import pytest

from tests.server.runs import local_store
from tests.support.server import ServerProcess


@pytest.fixture(scope="package", params=["shared", "postgres"])
def either_server(request, tmp_path_factory):
    """The shared server, and then one on PostgreSQL that the tests of this folder share."""
    if request.param == "shared":
        yield request.getfixturevalue("server")
        return
    database = request.getfixturevalue("postgres").new_database()
    with ServerProcess(tmp_path_factory.mktemp("runs") / "data", "--database", database) as server:
        yield server
    assert "Traceback" not in server.log(), server.log()


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    with local_store.opened(tmp_path, url) as opened:
        yield opened
