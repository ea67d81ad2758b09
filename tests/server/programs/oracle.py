"""The oracle of every program: the same function, called by Python on the same values."""

import copy
import itertools
import linecache
import warnings

import numpy as np

from tensorloft.programs import compile_program, decode_program, encode_program
from tensorloft_server.programs.machine.columns import Same
from tensorloft_server.programs.machine.interpreter import Interpreter

_cells = itertools.count()


def define(source):
    """Run `source` as a notebook does a cell, and return its names."""
    filename = f"<cell-{next(_cells)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    names = {"np": np}
    exec(compile(source, filename, "exec"), names)
    return names


def interpreter_of(function):
    return Interpreter(decode_program(encode_program(compile_program(function))).main_function())


def run_batch(function, *batches):
    """Run with a list of values for each parameter, as the server's machine would."""
    return interpreter_of(function).run(range(len(batches[0])), copy.deepcopy(batches))


def run_one(function, *arguments):
    return interpreter_of(function).run([0], [Same(each) for each in copy.deepcopy(arguments)])[0]


def in_python(function, *arguments):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*copy.deepcopy(arguments))


def assert_same(found, expected):
    """Equal in type, dtype, shape and bits, though any NaN is as good as another."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for each, other in zip(found, expected, strict=True):
            assert_same(each, other)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert repr(found.tolist()) == repr(expected.tolist())
    else:
        assert repr(found) == repr(expected)
