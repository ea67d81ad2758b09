"""A pytest plugin that decides which tests `make test-slow` runs, and keeps every core busy."""

import gc
import re

import pytest

# Workers take whole files, in order. One of these, taken last, would leave the other cores idle.
LONG = (
    "tests/deploy/",
    "tests/faults/",
    "tests/client/integrations/",
    "tests/test_",
    "tests/server/web/test_browser.py",
    "tests/client/outbox/",
)
SLOW_PATHS = (
    # Deployment, packaging, and other programs.
    "tests/deploy/",
    "tests/server/boards/test_browser.py",
    "tests/server/determined/test_det.py",
    "tests/server/web/test_browser.py",
    # Sweeps: every fault, call, route, limit, released store and example.
    "tests/faults/",
    "tests/client/formats/test_damage.py",
    "tests/promises/test_stored_data.py",
    "tests/server/access/test_every_",
    "tests/server/contents/test_compaction_faults.py",
    "tests/test_docs.py::test_the_examples_run",
    "tests/test_limits.py",
    # Whole training jobs in other frameworks.
    "tests/client/integrations/",
    "tests/client/trackers/",
    "tests/client/values/test_round_trips.py::test_training_resumed",
    "tests/server/programs/test_findings_in_training.py",
    "tests/server/serve/test_paths.py::test_the_demo",
)
SLOW_FIXTURES = {"chromium", "postgres", "s3"}
# A test that chooses its engines by a parameter asks for their fixtures only as it runs.
SLOW_PARAMETER = re.compile(r"\[.*\b(postgres|postgresql|s3)\b")


def is_slow(item):
    """Say whether a test is in a slow file, or needs a browser, PostgreSQL or a bucket."""
    return (
        item.nodeid.startswith(SLOW_PATHS)
        or not SLOW_FIXTURES.isdisjoint(item.fixturenames)
        or bool(SLOW_PARAMETER.search(item.name))
    )


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
    items.sort(key=lambda item: not item.nodeid.startswith(LONG))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector its walks through JAX, PyTorch and all else that was imported."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
