import functools
import importlib.util
import math
import os
import re
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy import sqrt
from numpy.linalg import norm as length

from tensorloft import ProgramError
from tensorloft.programs import compile_program
from tensorloft_server.programs.machine.interpreter import RunFailed
from tests.server.programs.oracle import assert_same, define, in_python, run_batch, run_one

SCALE = 2.5
WEIGHTS = np.array([1, 2, 3], np.float32)
CONFIG = SimpleNamespace(rate=0.5, names=["w", "b"])
Moments = namedtuple("Moments", "mu nu")


def tree(seed):
    random = np.random.default_rng(seed)
    w = random.normal(size=(4, 3)).astype(np.float32)
    return {
        "w": w,
        "b": random.normal(size=3),
        "half": w.astype(ml_dtypes.bfloat16),
        "ids": random.integers(0, 9, 6, np.int16),
        "layers": [{"k": w[i] * i} for i in range(3)],
        "opt": Moments(w * 2, np.float32(seed)),
        "step": seed,
        "name": f"run-{seed}",
    }


def shifted(x, by=1, *, times=2):
    return (x + by) * times


def loops(t):
    total = 0
    for i in range(1, 12, 2):
        if i == t["step"]:
            continue
        if i > 2 * t["step"] + 3:
            break
        total += i
    else:
        total = -total
    while total > 5:
        total //= 2
    else:
        total += 100
    return total, i


def early_return(t):
    for row in t["w"]:
        for value in row:
            if value > 1:
                return value
    return None


def swaps(t):
    a, (b, c) = t["step"], t["b"][:2]
    a, b = b, a
    d = e = c
    (f,) = [e]
    return a, b, d, f


def updates_keep_the_dtype(t):
    total = t["w"].copy()
    total += t["b"]
    total /= 3
    items = []
    items += [total]
    return items


def imports_inside(t):
    """Docstrings and annotations are skipped."""
    from math import floor

    import numpy.linalg as la

    size: float = la.norm(t["w"])
    return floor(size)


FUNCTIONS = [
    loops,
    early_return,
    swaps,
    updates_keep_the_dtype,
    imports_inside,
    lambda t: (t["step"] / 2, t["step"] // 2, -7 % (t["step"] + 1), 2 ** (70 + t["step"])),
    lambda t: (t["w"] * 0.1, t["w"] * np.float64(0.1), t["ids"] + 1, t["ids"] / 2, ~t["ids"] << 2),
    lambda t: (t["half"] * 2.5, t["half"] + t["half"], t["half"].sum(), t["half"][0, 0] * 3),
    lambda t: (t["w"].astype(ml_dtypes.bfloat16), t["half"].astype("float32"), t["b"].astype(int)),
    lambda t: (t["w"] @ t["b"], t["w"].T @ t["w"], np.einsum("ij,ij->i", t["w"], t["w"])),
    lambda t: (t["w"][1], t["w"][-1, ::-2], t["w"][..., None, 0], t["w"][t["w"] > 0], t["b"][[2]]),
    lambda t: (t["w"].shape, t["w"].shape[0], t["w"].ndim, len(t["layers"]), t["w"].size),
    lambda t: (t["opt"].mu.mean(axis=0, keepdims=True), t["opt"].nu + 1, t["opt"][1]),
    lambda t: t["layers"][t["step"] % 3]["k"].reshape(-1, 1).std(ddof=1),
    lambda t: (0 < t["step"] <= 3, t["step"] and t["name"], not t["step"] or None),
    lambda t: ("w" in t, "z" not in t, t.get("z") is None, t["step"] in (1, 2)),
    lambda t: np.where(t["w"] > 0, sqrt(t["w"]), np.nan) if t["step"] % 2 else math.pi,
    lambda t: (length(t["w"], ord=2), np.linalg.svd(t["w"], compute_uv=False)[0]),
    lambda t: (float(t["b"].max()), int(t["b"][0]), round(t["b"][1], 2), abs(min(t["b"]))),
    lambda t: t["b"] * WEIGHTS * SCALE * CONFIG.rate + WEIGHTS.sum(),
    lambda t: {name: t[name].sum() for name in CONFIG.names},
    lambda t: {key: t[key].size for key in t if key.startswith(("w", "h"))},
    lambda t: [i * v for i, each in enumerate(t["layers"]) for v in each["k"] if v > 0],
    lambda t: (sum(each["k"] for each in t["layers"]), sum([1, 2], 3), max(i for i in range(3))),
    lambda t: (any(1 / x > 0 for x in (1, 0)), all(x > 0 for x in t["b"]), [-t for t in (1, 2)]),
    lambda t: np.stack([a + b for a, b in zip(t["w"], reversed(t["w"]), strict=True)]),
    lambda t: {"layer.0.w": 1, "layer.1.w": 2}[f"layer.{t['step'] % 2:d}.w"],
    lambda t: (shifted(t["b"]), shifted(t["step"], times=3), shifted(by=2, x=1)),
    lambda t: (np.zeros((2, 1), dtype=np.float16), np.float32(t["step"]), np.arange(3) * 1j),
    lambda t: (t["w"].dtype == np.float32, np.issubdtype(t["ids"].dtype, np.floating)),
    lambda t: (np.finfo(t["w"].dtype).eps, t["ids"].dtype.kind, np.log(t["w"]), t["b"] / 0),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_a_program_gives_what_python_gives(function):
    trees = [tree(seed) for seed in range(6)]
    expected = [in_python(function, each) for each in trees]
    assert_same([run_one(function, each) for each in trees], expected)
    assert_same(run_batch(function, trees), expected)


def test_closures_hold_the_values_that_they_have_when_compiled():
    rate = 2

    def countdown(n):
        return 0 if n == 0 else rate + countdown(n - 1)

    assert run_one(countdown, 3) == 6
    rate = 5
    assert run_one(countdown, 3) == 15


def test_each_lambda_of_a_line_is_told_from_the_others():
    first, second, maker, last = lambda x: x + 1, lambda x: x * 10, lambda n: lambda x: x - n, abs
    assert [run_one(each, 5) for each in (first, second, maker(2))] == [6, 50, 3]
    assert "abs(x)" in str(compile_program(last, ["x"]))


def test_a_function_from_python_dash_c_compiles():
    script = (
        "import tensorloft.programs as p\ndef f(x):\n  return x @ x\nprint(p.compile_program(f))"
    )
    done = subprocess.run([sys.executable, "-c", script, "word"], capture_output=True, text=True)
    assert "matmul(x, x)" in done.stdout, done.stderr


def test_a_function_with_no_source_is_refused_with_advice():
    names = {}
    exec("def f(x):\n    return x", names)
    with pytest.raises(ProgramError, match=r"no source for f.*expression string"):
        compile_program(names["f"])


def test_a_function_whose_file_was_edited_is_refused_and_not_miscompiled(tmp_path):
    path = tmp_path / "edited.py"
    path.write_bytes(b"\xef\xbb\xbfdef f(x):\r\n\treturn x + 1\r\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert run_one(module.f, 1) == 2
    path.write_text("def f(x):\n    return x - 1\n")
    with pytest.raises(ProgramError, match="edited since it was loaded"):
        compile_program(module.f)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("print(x)", "cannot call print"),
        ("x = open('file')", "cannot call open"),
        ("x = np.load('file')", "cannot call np.load"),
        ("x = np.random.rand(3)", "cannot call np.random.rand"),
        ("x = np.nothing", "there is no np.nothing"),
        ("x.tofile('file')", "cannot call the method .tofile"),
        ("x = x.__class__", "cannot read the attribute __class__"),
        ("x = np.add(x, x, out=x)", "keyword out"),
        ("x[0] = 1", "can assign only to names"),
        ("x[0] += 1", "can assign only to names"),
        ("x, *rest = x", "can assign only to names"),
        ("x = max(*x)", "cannot contain this expression"),
        ("x = lambda: 1", "cannot contain this expression"),
        ("x = (y := 1)", "cannot contain this expression"),
        ("x = x is x", "only with None"),
        ("x = missing", "missing is not defined"),
        ("x = np", "cannot hold a module"),
        ("x = x.astype(object)", "not a numeric dtype"),
        ("x = f(x, x)", "too many positional"),
        ("import os", "can import only"),
        ("yield x", "cannot contain this expression"),
        ("raise ValueError", "cannot contain this statement"),
        ("with x: pass", "cannot contain this statement"),
        ("def inner(): pass", "cannot contain this statement"),
        ("global y", "cannot contain this statement"),
    ],
)
def test_anything_else_is_an_error_that_points_at_the_line(line, cause):
    function = define(f"def f(x):\n    x = x + 1\n    {line}\n    return x\n")["f"]
    with pytest.raises(ProgramError, match=cause) as caught:
        compile_program(function)
    assert f"line 3, in f\n    {line}\n" in str(caught.value)


def test_an_error_in_a_helper_also_shows_the_call():
    names = define("def g(x):\n    del x\ndef f(x):\n    return 1 + g(x)\n")
    with pytest.raises(ProgramError, match=r"(?s)line 2, in g.*called from.*line 4, in f"):
        compile_program(names["f"])


@pytest.mark.parametrize("function", [functools.partial(shifted, 1), os.getcwd, 3, lambda *x: x])
def test_what_is_no_plain_function_is_refused(function):
    with pytest.raises(ProgramError, match=r"cannot be compiled|cannot take \*args"):
        compile_program(function)


@pytest.mark.parametrize("text", ["", "a +", "a = 1", "a\0", "(" * 500, "a" + "+a" * 5000])
def test_text_that_is_no_expression_is_refused(text):
    with pytest.raises(ProgramError, match=r"not a Python expression|nested too deeply"):
        compile_program(text, ["a"])


def test_an_expression_is_the_same_however_it_was_typed():
    assert str(compile_program("\ufeff  norm(a)\r\n", ["a"])) == str(
        compile_program("np.linalg.norm(a)", ["a"])
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = x; x += 1; return y", "would also change"),
        ("y = x[1:]; x *= 2; return y", "would also change"),
        ("return bump(x) + x", "would also change"),
        ("y = x + 1; np.add(x, x, y); return y", "read-only"),
        ("x = x + 1; np.nan_to_num(x, copy=False); return x", "read-only"),
        ("return x.ctypes", "no attribute 'ctypes'"),
        ("y = y + 1", "y is read before it is set"),
        ("return f(x)", "nested more than"),
    ],
)
def test_what_would_differ_from_python_fails_when_it_runs(body, cause):
    source = f"def bump(v):\n    v += 1\n    return v\ndef f(x):\n    {body}\n"
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        with pytest.raises(RunFailed, match=re.escape(cause)):
            run_one(define(source)["f"], np.ones(3))
    finally:
        sys.setrecursionlimit(limit)
