"""Programs as protos, and the checks that a program passes before it runs."""

from collections.abc import Iterable, Sequence
from typing import Final

from tensorloft._core.errors import InvalidInput, ProgramError
from tensorloft._core.limits import NAME_BYTES, PROGRAM_OPS
from tensorloft.programs import _primitives
from tensorloft.programs._nodes import (
    Block,
    BranchOp,
    ControlFlowGraph,
    Function,
    FunctionCallOp,
    GotoOp,
    Instruction,
    PopOp,
    Primitive,
    PrimOp,
    Program,
    halt_op,
    names,
    pc_var,
    primitive_of,
)
from tensorloft.programs._values import decode_value, encode_value
from tensorloft.proto.v1 import programs_pb2 as pb

# Enough for any program within the limit on ops, and few enough to analyse at once.
_MOST_OPERANDS: Final = 10 * PROGRAM_OPS.maximum


def encode_program(program: Program | Function) -> pb.Program:
    """Encode `program` as a protobuf message, with every function that it can call.

    Raises `ProgramError` for an unfinished block, and `InvalidInput` for a constant that a program
    cannot hold.
    """
    functions = [program.main_function() if isinstance(program, Program) else program]
    positions = {functions[0]: 0}
    message = pb.Program()
    for function in functions:  # It grows as calls are met.
        encoded = message.functions.add(
            name=function.name, vars_in=names(function.vars_in), vars_out=names(function.vars_out)
        )
        for block in function.graph.blocks:
            if block.instructions is None or block.terminator is None:
                raise ProgramError(f"a block of {function.name} lacks instructions or a terminator")
            for op in block.instructions:
                if isinstance(op, FunctionCallOp) and op.function not in positions:
                    positions[op.function] = len(functions)
                    functions.append(op.function)
            encoded.blocks.append(_encode_terminator(block.terminator, function))
            encoded.blocks[-1].instructions.extend(
                _encode_instruction(op, positions) for op in block.instructions
            )
    return message


def _encode_terminator(op: BranchOp | GotoOp, function: Function) -> pb.Block:
    index = function.graph.block_index
    try:
        if isinstance(op, BranchOp):
            branch = pb.BranchOp(
                cond_var=op.cond_var,
                true_block=index(op.true_block),
                false_block=index(op.false_block),
            )
            return pb.Block(branch=branch)
        if op.block is None:
            return pb.Block(halt=pb.HaltOp())
        return pb.Block(goto=pb.GotoOp(block=index(op.block)))
    except KeyError:
        raise ProgramError(f"{function.name} jumps to a block that is not in its graph") from None


def _encode_instruction(op: Instruction, positions: dict[Function, int]) -> pb.Instruction:
    if isinstance(op, PopOp):
        return pb.Instruction(pop=pb.PopOp(vars=names(op.vars)))
    vars_in, vars_out = names(op.vars_in), names(op.vars_out)
    if isinstance(op, FunctionCallOp):
        call = pb.FunctionCallOp(
            function=positions[op.function], vars_in=vars_in, vars_out=vars_out
        )
        return pb.Instruction(call=call)
    primitive = primitive_of(op)
    if not isinstance(primitive, Primitive):
        raise ProgramError(
            f"a PrimOp's function cannot be {primitive!r}; pass a Primitive, or the name of one"
        )
    prim = pb.PrimOp(
        vars_in=vars_in,
        vars_out=vars_out,
        function=primitive.name,
        keywords=primitive.keywords,
        value=encode_value(primitive.value) if primitive.name == "constant" else None,
        line=primitive.line,
    )
    return pb.Instruction(prim=prim)


def decode_program(message: pb.Program) -> Program:
    """Check an untrusted message and return its program, in time linear in its size.

    Raises `ProgramError` if it is malformed, and `LimitExceeded` if it is too large.
    """
    if not message.functions:
        raise ProgramError("the program has no functions; it needs at least a main function")
    _check_size(message)
    functions = [_declare(each) for each in message.functions]
    for function, encoded in zip(functions, message.functions, strict=True):
        try:
            _define(function, encoded, functions)
        except InvalidInput as error:
            raise ProgramError(f"function {encoded.name[:80]!r} is malformed: {error}") from None
    main = functions[0]
    return Program(main.graph, functions, None, main.vars_in, main.vars_out)


def _check_size(message: pb.Program) -> None:
    PROGRAM_OPS.check(len(message.functions), "the program")
    ops = sum(len(function.blocks) for function in message.functions)
    PROGRAM_OPS.check(ops, "the program")
    blocks = [block for function in message.functions for block in function.blocks]
    PROGRAM_OPS.check(ops + sum(len(block.instructions) for block in blocks), "the program")
    operands = sum(len(each.vars_in) + len(each.vars_out) for each in message.functions)
    for block in blocks:
        for op in block.instructions:
            operands += len(op.prim.vars_in) + len(op.call.vars_in) + len(op.pop.vars)
            operands += len(op.prim.vars_out) + len(op.call.vars_out)
    if operands > _MOST_OPERANDS:
        raise ProgramError(
            f"the program has {operands:,} operands, where at most {_MOST_OPERANDS:,} are allowed"
        )


def _declare(message: pb.ProgramFunction) -> Function:
    graph = ControlFlowGraph([Block() for _ in message.blocks])
    return Function(graph, message.vars_in[:], message.vars_out[:], name=message.name[:80])


def _define(function: Function, message: pb.ProgramFunction, functions: list[Function]) -> None:
    blocks = function.graph.blocks
    if not blocks or not message.vars_out:
        raise InvalidInput("it needs a block, and a name in vars_out")
    written = set(_checked(message.vars_in))
    if len(written) != len(message.vars_in):
        raise InvalidInput("it repeats a name in vars_in")
    read = set(message.vars_out)
    for block, encoded in zip(blocks, message.blocks, strict=True):
        block.instructions = [_decode_instruction(op, functions) for op in encoded.instructions]
        block.terminator = _decode_terminator(encoded, blocks)
        for op in block.instructions:
            if isinstance(op, PopOp):
                read.update(names(op.vars))
            else:
                read.update(names(op.vars_in))
                written.update(_checked(names(op.vars_out)))
        if isinstance(block.terminator, BranchOp):
            read.add(block.terminator.cond_var)
    if unset := read - written:
        raise InvalidInput(f"it reads {min(unset)[:80]!r}, which nothing sets")


def _checked(variables: Iterable[str]) -> Iterable[str]:
    for name in variables:
        NAME_BYTES.check(len(name.encode()), "a variable's name")
        if name in ("", pc_var):
            raise InvalidInput(f"a variable cannot be named {name!r}")
        yield name


def _decode_terminator(message: pb.Block, blocks: Sequence[Block]) -> BranchOp | GotoOp:
    def target(position: int) -> Block | None:
        if position > len(blocks):
            raise InvalidInput(f"it jumps to block {position} of only {len(blocks)}")
        return blocks[position] if position < len(blocks) else None

    match message.WhichOneof("terminator"):
        case "branch":
            branch = message.branch
            return BranchOp(branch.cond_var, target(branch.true_block), target(branch.false_block))
        case "goto":
            return GotoOp(target(message.goto.block))
        case "halt":
            return halt_op()
    raise InvalidInput("a block has no terminator")


def _decode_instruction(message: pb.Instruction, functions: list[Function]) -> Instruction:
    match message.WhichOneof("op"):
        case "prim":
            return _decode_prim(message.prim)
        case "call":
            return _decode_call(message.call, functions)
        case "pop":
            return PopOp(message.pop.vars[:])
    raise InvalidInput("an instruction is empty")


def _decode_call(message: pb.FunctionCallOp, functions: list[Function]) -> FunctionCallOp:
    if message.function >= len(functions):
        raise InvalidInput(f"it calls function {message.function} of only {len(functions)}")
    callee = functions[message.function]
    if (len(message.vars_in), len(message.vars_out)) != (len(callee.vars_in), len(callee.vars_out)):
        raise InvalidInput(
            f"a call of {callee.name!r} must have {len(callee.vars_in)} vars_in and "
            f"{len(callee.vars_out)} vars_out"
        )
    return FunctionCallOp(callee, message.vars_in[:], message.vars_out[:])


def _decode_prim(message: pb.PrimOp) -> PrimOp:
    name, keywords = message.function, tuple(message.keywords)
    if name not in _primitives.NAMES:
        raise InvalidInput(f"there is no primitive {name[:80]!r}")
    if len(message.vars_out) != 1:
        raise InvalidInput(f"the primitive {name} sets one variable, not {len(message.vars_out)}")
    if unknown := set(keywords) - _primitives.KEYWORDS:
        raise InvalidInput(f"no primitive takes the keyword {min(unknown)[:80]!r}")
    if len(set(keywords)) != len(keywords) or len(keywords) > len(message.vars_in):
        raise InvalidInput(f"each keyword of {name} needs its own entry in vars_in")
    if message.HasField("value") != (name == "constant"):
        raise InvalidInput('the primitive "constant" has a value, and no other does')
    value = decode_value(message.value) if name == "constant" else None
    primitive = Primitive(name, keywords, value, message.line)
    return PrimOp(message.vars_in[:], message.vars_out[:], primitive)
