import importlib.metadata
import json
import re
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorloft import InvalidInput, LimitExceeded, ProgramError, programs
from tensorloft.programs import _primitives, compile_program, decode_program, encode_program
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft_server.programs.machine import primitives
from tests.client.programs import tfp_oracle
from tests.support import needs

names = st.text("abcé", min_size=1, max_size=2)
patterns = st.recursive(names, lambda inner: st.lists(inner, max_size=3), max_leaves=6)
ops = st.tuples(st.sampled_from(["prim", "call"]), patterns, patterns) | st.tuples(
    st.just("pop"), patterns
)
terminators = st.tuples(st.just("branch"), names) | st.sampled_from([("goto",), ("halt",)])
unset = st.just(("other", "none"))
refused = st.sampled_from([("function",), ("program",), ("other", "string"), ("other", "set")])


def several(kind, members):
    return st.lists(members, max_size=4).map(lambda items: (kind, *items))


blocks = st.tuples(st.just("block"), several("list", ops), terminators)
unfinished = st.tuples(st.just("block"), unset, terminators) | st.tuples(
    st.just("block"), several("list", ops), unset
)
nodes = st.recursive(
    ops | terminators | blocks | several("graph", blocks) | unfinished | refused | unset,
    lambda inner: several("list", inner) | several("tuple", inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def ask_tfp():
    try:
        assert importlib.metadata.version("tensorflow-probability").startswith("0.25.")
    except importlib.metadata.PackageNotFoundError:
        needs.missing("tensorflow-probability 0.25 is not installed (use --no-deps)")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", tfp_oracle.__file__], **pipes) as process:

        def ask(description):
            print(json.dumps(description), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@settings(max_examples=400)
@given(nodes)
@example(("prim", ["a", ["b"]], "c"))
@example(("call", "a", ["b"]))
@example(("pop", ["a"]))
@example(("branch", "a"))
@example(("goto",))
@example(("halt",))
@example(("graph", ("block", ("list", ("pop", "a")), ("branch", "b"))))
@example(("list",))
@example(("function",))
@example(("program",))
def test_referenced_variables_are_those_that_tfp_finds(ask_tfp, description):
    assert tfp_oracle.referenced(programs, description) == ask_tfp(description)


def test_a_goto_refers_to_the_program_counter_and_a_branch_does_not():
    block = programs.Block([programs.PrimOp(["a", ("b",)], "c", "add")], programs.halt_op())
    assert programs.extract_referenced_variables(block) == {"a", "b", "c", "__program_counter__"}
    assert programs.extract_referenced_variables(programs.BranchOp("c", block, block)) == {"c"}


def test_the_server_implements_exactly_the_primitives_that_the_compiler_knows():
    assert {"constant", *primitives.LAZY, *primitives.EAGER} == _primitives.NAMES


def fibonacci(n):
    return 1 if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_a_program_is_the_same_after_a_round_trip():
    program = compile_program(fibonacci)
    again = decode_program(encode_program(program))
    assert str(again) == str(program)
    assert "= call fibonacci(" in str(program)


def test_no_source_is_in_what_is_sent():
    sent = encode_program(compile_program(fibonacci)).SerializeToString()
    assert b"n < 2" not in sent
    assert b"test_format" not in sent


def first_prim(message):
    return next(op.prim for op in message.functions[0].blocks[1].instructions if op.prim.vars_in)


def first_call(message):
    blocks = message.functions[0].blocks
    return next(op.call for each in blocks for op in each.instructions if op.HasField("call"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.ClearField("functions"), "no functions"),
        (lambda m: m.functions[0].ClearField("blocks"), "needs a block"),
        (lambda m: m.functions[0].vars_in.append("n"), "repeats a name"),
        (lambda m: m.functions[0].blocks[0].ClearField("goto"), "no terminator"),
        (lambda m: setattr(m.functions[0].blocks[0].goto, "block", 99), "block 99"),
        (lambda m: m.functions[0].blocks[0].instructions.add(), "is empty"),
        (lambda m: setattr(first_prim(m), "function", "np.load"), "no primitive 'np.load'"),
        (lambda m: first_prim(m).keywords.append("out"), "keyword 'out'"),
        (lambda m: first_prim(m).vars_in.append("ghost"), "'ghost', which nothing sets"),
        (lambda m: first_prim(m).vars_out.append("second"), "sets one variable"),
        (lambda m: first_prim(m).vars_out.__setitem__(0, programs.pc_var), "cannot be named"),
        (lambda m: setattr(first_call(m), "function", 7), "function 7"),
        (lambda m: first_call(m).vars_in.append("n"), "must have 1 vars_in"),
        (
            lambda m: setattr(m.functions[0].blocks[1].instructions[0].prim.value, "ref", "other"),
            "cannot be a ref",
        ),
        (
            lambda m: setattr(m.functions[0].blocks[1].instructions[0].prim.value, "dtype", "O"),
            "unknown dtype",
        ),
    ],
)
def test_a_malformed_program_is_refused_with_the_cause(damage, cause):
    message = encode_program(compile_program(fibonacci))
    damage(message)
    with pytest.raises(ProgramError, match=cause):
        decode_program(message)


def test_ten_thousand_ops_are_the_most():
    def with_ops(count):
        block = pb.Block(instructions=[{"pop": {}}] * (count - 1), halt={})
        return pb.Program(functions=[{"vars_in": ["x"], "vars_out": ["x"], "blocks": [block]}])

    assert len(decode_program(with_ops(10_000)).graph.block(0).instructions) == 9_999
    with pytest.raises(LimitExceeded, match="ops in a program"):
        decode_program(with_ops(10_001))
    with pytest.raises(InvalidInput, match="ops in a program"):
        compile_program(f"[{'x + x, ' * 10_000}]", ["x"])


def test_the_manual_lists_every_function_and_method():
    words = set(re.findall(r"\w+", (needs.ROOT / "docs/programs.md").read_text(encoding="utf-8")))
    listed = _primitives.NAMES - {*_primitives.OPERATORS, *_primitives.UPDATES}
    assert {name.rpartition(".")[2] for name in listed} - words <= {*_primitives.PLAIN_DTYPES}
