import pytest

from tensorloft._transport.lanes.choice import LANES


@pytest.fixture(params=LANES)
def lane(request, backend_arguments):
    if request.param == "local" and any("s3://" in str(each) for each in backend_arguments):
        pytest.skip("blobs in S3 are not files to map")
    return request.param


@pytest.fixture
def loft(server, workspace, lane):
    """Every test of trees runs on every lane."""
    with server.connect(workspace=workspace, lane=lane) as client:
        yield client


@pytest.fixture
def one_lane(server, workspace):
    """For what does not load."""
    with server.connect(workspace=workspace) as client:
        yield client
