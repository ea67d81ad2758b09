import sys

import pytest

from tests.faults.faulty import FaultyServer
from tests.faults.sweeping import PLANS, Sweep
from tests.support import needs
from tests.support.backends import arguments_for


@pytest.fixture
def new_faulty(tmp_path):
    """Return a server that has not been started."""
    if sys.platform != "linux":
        needs.missing("faults are injected through Linux's /proc")
    made = []

    def make(*arguments, data=None):
        made.append(FaultyServer(data or tmp_path / f"data{len(made)}", *arguments))
        return made[-1]

    yield make
    for each in made:
        each.stop()
        assert "Traceback" not in each.log(), each.log()


@pytest.fixture
def faulty(new_faulty):
    return new_faulty("--upload-idle-s", 0.3).start()


@pytest.fixture(params=PLANS)
def sweep(request, new_faulty, record_property):
    backends, plan = request.param
    server = new_faulty("--upload-idle-s", 0.3, *arguments_for(backends, request))
    s3 = request.getfixturevalue("s3") if "s3" in backends else None
    yield (made := Sweep(server, s3, plan))
    record_property("faults", made.fault_count)


def pytest_terminal_summary(terminalreporter):
    """Show what the long tests have counted."""
    for report in terminalreporter.getreports(""):
        if report.when == "teardown" and "soak" in report.keywords:
            for name, value in report.user_properties:
                terminalreporter.line(f"{report.head_line}: {name}: {value}")
