from contextlib import closing

import pytest

from tensorloft._core.settings import Settings
from tensorloft_server.domains import Domains
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tests.server.access.team import Team
from tests.support.people import new_person
from tests.support.server import ServerProcess


@pytest.fixture(scope="package")
def replicas(tmp_path_factory):
    """Two servers that share a database and blobs, and nothing else."""
    folder = tmp_path_factory.mktemp("replicas")
    shared = "--database", f"sqlite:///{folder}/catalog.sqlite", "--blobs", folder / "blobs"
    with ServerProcess(folder / "a", *shared) as one, ServerProcess(folder / "b", *shared) as other:
        yield one, other


@pytest.fixture(scope="package")
def domains(tmp_path_factory):
    """The parts of a server that is never started, to ask what it would serve."""
    data = tmp_path_factory.mktemp("idle")
    settings = Settings(
        data=data, oidc_issuer="http://127.0.0.1:1", oidc_client_id="loft", oidc_required_group="*"
    )
    store = open_store(open_catalog(data, None), open_blobs(data, None))
    yield Domains(Runtime(settings, store, Endpoints(settings, 0, 0)))
    store.catalog.close()


@pytest.fixture(scope="package")
def outsider(server):
    """An admin of a workspace of their own, which has their name."""
    person = new_person(server)
    with server.connect() as admin:
        admin.access.add_workspace(person.name)
        admin.access.grant(person.name, "admin", workspace=person.name)
    return person


@pytest.fixture
def own_team(server):
    with closing(Team(server)) as made:
        yield made


@pytest.fixture(scope="module")
def shared_team(server):
    """For the tests whose calls change nothing, as a team takes longer to make than to test."""
    with closing(Team(server)) as made:
        yield made
