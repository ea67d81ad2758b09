import functools
import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tensorloft.proto.v1 import access_pb2, access_pb2_grpc
from tests.support.server import ServerProcess, SharedServer

pytest_plugins = ["tests.support.backends", "tests.support.schedule"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the developer's own login, spool, data folder and settings out of the tests."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORLOFT_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("TENSORLOFT_DATA", str(home / "data"))
        yield


@pytest.fixture(scope="session")
def server(tmp_path_factory, private_home, backend_arguments):
    """One server for every test that only needs a workspace of its own."""
    with SharedServer(tmp_path_factory.mktemp("server") / "data", *backend_arguments) as shared:
        yield shared
    assert "Traceback" not in shared.log(), shared.log()


@pytest.fixture
def start_server(tmp_path):
    """Start a server of the test's own, to restart, damage or configure."""
    started = []

    def start(*arguments, data=None, **options):
        started.append(
            ServerProcess(data or tmp_path / f"data{len(started)}", *arguments, **options)
        )
        return started[-1].start()

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def workspace(server):
    """The name of a new, empty workspace on the shared server."""
    name = f"w-{uuid.uuid4().hex[:12]}"
    with server.connect() as admin:
        access = admin._session.connection.stub(access_pb2_grpc.AccessServiceStub)
        access.CreateWorkspace(access_pb2.CreateWorkspaceRequest(name=name))
    return name


@pytest.fixture
def loft(server, workspace):
    with server.connect(workspace=workspace) as client:
        yield client


@pytest.fixture
def cli(server, workspace):
    """Run `tensorloft ARGUMENTS...` on the same workspace as `loft`."""
    return functools.partial(server.cli, workspace=workspace)
