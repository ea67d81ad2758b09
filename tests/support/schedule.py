"""A pytest plugin that keeps every core busy with tests until the run ends."""

import gc

import pytest

# Workers take whole files, in order. One of these, taken last, would leave the other cores idle.
LONG = (
    "tests/deploy/",
    "tests/faults/",
    "tests/test_",
    "tests/server/web/test_browser.py",
)


def pytest_collection_modifyitems(items):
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
