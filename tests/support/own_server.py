"""A `server` for one module. An admin's report of usage reads every workspace, and the server
that all tests share comes to have hundreds."""

import pytest

from tests.support.backends import arguments_for
from tests.support.server import SharedServer


@pytest.fixture(scope="module")
def server(request, tmp_path_factory, private_home):
    arguments = arguments_for(request.config.getoption("backends"), request)
    with SharedServer(tmp_path_factory.mktemp("server") / "data", *arguments) as own:
        yield own
    assert "Traceback" not in own.log(), own.log()
