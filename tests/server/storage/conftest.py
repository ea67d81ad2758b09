from contextlib import closing

import pytest

from tensorloft_server.storage.store import open_catalog


@pytest.fixture(params=["sqlite", "postgres"])
def catalog(request, tmp_path):
    """An empty database."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    with closing(open_catalog(tmp_path, url)) as opened:
        yield opened
