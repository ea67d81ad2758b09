"""Property tests that run a sample in `make test`, and many more examples in `make soak`."""

import pytest
from hypothesis import given, settings

_SAMPLE = 40


def sweep(examples, *strategies):
    """Decorate a test that takes no fixtures, as `given(*strategies)` would."""

    def decorate(test):
        @pytest.mark.parametrize("count", [_SAMPLE, pytest.param(examples, marks=pytest.mark.soak)])
        def run(count):
            settings(max_examples=count)(given(*strategies)(test))()

        return run

    return decorate
