import pytest

from tests.support.people import new_person


@pytest.fixture
def sweep(loft):
    """An experiment with the trials "a" and "b"."""
    for name in "a", "b":
        with loft.trial("sweep", name) as trial:
            trial.log({"loss": 0.5}, step=1)
    return loft.experiment("sweep")


@pytest.fixture
def ada(server, workspace):
    return new_person(server, "Passw0rdX", roles={workspace: "editor"})
