import pytest

from tests.support.server import ServerProcess


@pytest.fixture(scope="package")
def replicas(tmp_path_factory):
    """Two servers that share a database and blobs, and nothing else."""
    folder = tmp_path_factory.mktemp("replicas")
    shared = "--database", f"sqlite:///{folder}/catalog.sqlite", "--blobs", folder / "blobs"
    with ServerProcess(folder / "a", *shared) as one, ServerProcess(folder / "b", *shared) as other:
        yield one, other
