"""The format of programs, the small functions that the server runs on trees, and their compiler.

`Loft.compute` compiles a function for you. Use these names to inspect a program, or to build one by
hand.
"""

from tensorloft.programs._compiler import compile_program
from tensorloft.programs._nodes import (
    Block,
    BranchOp,
    ControlFlowGraph,
    Function,
    FunctionCallOp,
    GotoOp,
    PopOp,
    Primitive,
    PrimOp,
    Program,
    extract_referenced_variables,
    halt_op,
    pc_var,
)
from tensorloft.programs._wire import decode_program, encode_program

__all__ = [
    "Block",
    "BranchOp",
    "ControlFlowGraph",
    "Function",
    "FunctionCallOp",
    "GotoOp",
    "PopOp",
    "PrimOp",
    "Primitive",
    "Program",
    "compile_program",
    "decode_program",
    "encode_program",
    "extract_referenced_variables",
    "halt_op",
    "pc_var",
]
