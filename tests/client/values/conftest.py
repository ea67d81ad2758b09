import pytest

from tests.support.jobs import run_job  # noqa: F401

LANES = ("grpc", "http", "local")


@pytest.fixture
def lanes(server):
    """Those that the shared server has: blobs in a bucket cannot be mapped."""
    return LANES[:2] if any(each.startswith("s3://") for each in server.arguments) else LANES
