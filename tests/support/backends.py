"""The databases and blob stores that a server can be started on."""

import pytest


@pytest.fixture(scope="session")
def backend_arguments():
    """Arguments of `serve` for the shared `server`."""
    return []
