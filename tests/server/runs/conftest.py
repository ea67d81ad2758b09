import pytest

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
