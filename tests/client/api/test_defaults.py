"""Passing the default that a signature shows does what leaving the argument out does."""

import inspect

import tensorloft


def test_no_default_is_a_number_or_text_with_a_hidden_meaning():
    functions = [tensorloft.connect]
    for kind in tensorloft.Loft, tensorloft.Trial:
        functions += [each for _, each in inspect.getmembers(kind, inspect.isfunction)]
    defaults = [p.default for f in functions for p in inspect.signature(f).parameters.values()]
    kinds = {type(each) for each in defaults if isinstance(each, int | float | str)}
    assert kinds <= {bool, int, float, str}


def test_the_default_wait_is_short_for_a_call_and_long_at_exit(server):
    def waits(**arguments):
        with server.connect(**arguments) as loft:
            return loft._session.options.retry_s, loft._session.options.wait_s

    shown = inspect.signature(tensorloft.connect).parameters["retry_s"].default
    assert waits(retry_s=shown) == (2, 30)
    assert waits(retry_s=5) == (5, 5)
