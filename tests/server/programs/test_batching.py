import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tensorloft.programs import Primitive
from tensorloft_server.programs.machine import columns
from tensorloft_server.programs.machine.interpreter import RunFailed
from tests.server.programs.oracle import assert_same, define, in_python, interpreter_of, run_batch
from tests.support.sweeps import sweep

# Random programs over a vector v, a scalar s and a count n, which decides loops and recursion.
vectors = st.deferred(
    lambda: (
        st.just("v")
        | st.builds("({} {} {})".format, vectors, st.sampled_from("+-*/"), vectors | scalars)
        | st.builds(
            "{}({})".format,
            st.sampled_from(["np.tanh", "abs", "np.sqrt", "-", "np.floor"]),
            vectors,
        )
        | st.builds("{}[::-1]".format, vectors)
        | st.builds("np.where(v > {}, {}, v)".format, scalars, vectors)
    )
)
scalars = st.deferred(
    lambda: (
        st.sampled_from(["s", "n", "0.5", "3", "np.float32(1.5)", "v[n % 2]"])
        | st.builds("({}).{}()".format, vectors, st.sampled_from(["sum", "mean", "std"]))
        | st.builds("({} {} {})".format, scalars, st.sampled_from("+-*"), scalars)
        | st.builds("(v @ {})".format, vectors)
        | st.builds("({} if {} else {})".format, scalars, conditions, scalars)
    )
)
conditions = st.deferred(
    lambda: (
        st.sampled_from(["n % 2", "n > 2", "(v > 0).any()", "np.isfinite(v).all()"])
        | st.builds("{} < {}".format, scalars, scalars)
        | st.builds("({} {} {})".format, conditions, st.sampled_from(["and", "or"]), conditions)
    )
)


def indented(lines):
    return [f"    {line}" for line in lines]


@st.composite
def suites(draw, depth, in_loop=False):
    lines = []
    for _ in range(draw(st.integers(1, 3))):
        kinds = ["v", "s", "leave"] + ["if", "while", "for", "recurse"] * (depth > 0)
        match draw(st.sampled_from(kinds)):
            case "v":
                lines.append(f"v = {draw(vectors)}")
            case "s":
                lines.append(f"s {draw(st.sampled_from(['=', '+=']))} {draw(scalars)}")
            case "leave":
                ways = ["return v, s"] + ["break", "continue"] * in_loop
                lines += [f"if {draw(conditions)}:", f"    {draw(st.sampled_from(ways))}"]
            case "if":
                lines += [f"if {draw(conditions)}:", *indented(draw(suites(depth - 1, in_loop)))]
                lines += ["else:", *indented(draw(suites(depth - 1, in_loop)))]
            case "while":
                lines += [f"k{depth} = n", f"while k{depth} > 0 and {draw(conditions)}:"]
                lines += indented([f"k{depth} -= 2", *draw(suites(depth - 1, True))])
            case "for":
                lines += ["for _ in range(n % 3):", *indented(draw(suites(depth - 1, True)))]
            case "recurse":
                lines += ["if n > 1:", f"    v, s = f({draw(vectors)}, s, n // 3)"]
    return lines


@st.composite
def members(draw):
    dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.int32, ml_dtypes.bfloat16])
    kinds = draw(st.lists(st.tuples(dtypes, st.sampled_from([2, 3, 40])), min_size=1, max_size=2))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    rows = []
    for position in range(draw(st.integers(1, 12))):
        dtype, size = kinds[position % len(kinds)]
        v = (3 * random.normal(size=size)).astype(dtype)
        rows.append((v, v[0], int(random.integers(0, 8))))
    return rows


@sweep(200, suites(2), members())
def test_a_batch_gives_what_python_gives_one_by_one(lines, rows):
    f = define("\n".join(["def f(v, s, n):", *indented([*lines, "return v, s"])]))["f"]
    expected = [in_python(f, *row) for row in rows]
    with warnings.catch_warnings(action="error"):
        assert_same(run_batch(f, *map(list, zip(*rows, strict=True))), expected)


BINARY = {"add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "or_", "xor"}
BINARY |= {"eq", "ne", "lt", "le", "gt", "ge", "np.maximum", "np.minimum"}


@sweep(300, st.data())
def test_an_op_on_stacked_members_gives_the_bits_that_it_gives_on_each(data):
    def operand():
        dtype = data.draw(st.sampled_from(["?", "i1", "u2", "i8", "f2", "f4", "f8"]))
        shape = data.draw(st.sampled_from([(), (1,), (9,), (3, 1), (3, 9)]))
        return list(data.draw(arrays(dtype, (5, *shape))))

    name = data.draw(st.sampled_from(sorted(columns._ELEMENTWISE | columns._REDUCTIONS)))
    operands = [operand()]
    if name in BINARY:
        shared = st.sampled_from([2, 0.1, True, 300, np.float32(3), np.ones(9)]).map(columns.Same)
        operands.insert(data.draw(st.integers(0, 1)), data.draw(st.none() | shared) or operand())
    rows = zip(*(columns.values(each, 5) for each in operands), strict=True)
    with np.errstate(all="ignore"):
        try:
            expected = [columns.EAGER[name](*row) for row in rows]
        except (TypeError, OverflowError):
            with pytest.raises(columns.MemberFailed):
                columns.apply(Primitive(name), operands, 5)
            return
        found = columns.apply(Primitive(name), operands, 5)
    assert isinstance(found, np.ndarray)
    assert_same(list(found), expected)


def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def fibonacci(n):
    if n < 2:
        return 1
    return fibonacci(n - 1) + fibonacci(n - 2)


def is_even(n):
    return True if n == 0 else is_odd(n - 1)


def is_odd(n):
    return False if n == 0 else is_even(n - 1)


@pytest.mark.parametrize("function", [collatz, fibonacci, is_even])
@given(numbers=st.lists(st.integers(1, 11), min_size=1), kind=st.sampled_from([int, np.int32]))
def test_loops_and_recursion_end_for_each_member_in_its_own_time(function, numbers, kind):
    numbers = [kind(each) for each in numbers]
    assert_same(run_batch(function, numbers), [function(each) for each in numbers])


def ops_run(function, values):
    interpreter = interpreter_of(function)
    interpreter.run(range(len(values)), [values])
    return interpreter.ops_run


def test_members_that_agree_run_together():
    assert ops_run(collatz, [27] * 100) == ops_run(collatz, [27])


def test_members_that_part_merge_again():
    def f(x):
        x = x + 1 if x > 0 else x - 1
        for _ in range(50):
            x = x * 2
        return x

    one_arm = 3  # A constant, the subtraction, and the copy to the result.
    assert ops_run(f, [1, -1, 2, -2]) == ops_run(f, [1]) + one_arm


def test_members_on_another_branch_never_raise_or_warn():
    def f(n, v):
        return (10 // n, v[n], np.log(v[0] * n)) if 0 < n < 3 else None

    with warnings.catch_warnings(action="error"):
        found = run_batch(f, [0, 1, 7, 2, -9], [np.ones(3)] * 5)
    assert found == [None, (10, 1.0, 0.0), None, (5, 1.0, np.log(2)), None]


def test_a_failure_names_its_member_even_after_members_have_been_reordered():
    def f(n):
        if n % 2:
            late = n
        for _ in range(n):
            pass
        return late

    assert run_batch(f, [5, 1, 3]) == [5, 1, 3]
    with pytest.raises(RunFailed, match="late is read before it is set") as caught:
        run_batch(f, [5, 1, 4, 3])
    assert caught.value.member == 2
