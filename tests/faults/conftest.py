import sys

import pytest

from tests.faults.faulty import FaultyServer
from tests.support import needs


@pytest.fixture
def new_faulty(tmp_path):
    """Return a server that has not been started."""
    if sys.platform != "linux":
        needs.missing("faults are injected through Linux's /proc")
    made = []

    def make(*arguments):
        made.append(FaultyServer(tmp_path / f"data{len(made)}", *arguments))
        return made[-1]

    yield make
    for each in made:
        each.stop()
        assert "Traceback" not in each.log(), each.log()


@pytest.fixture
def faulty(new_faulty):
    return new_faulty("--upload-idle-s", 0.3).start()
