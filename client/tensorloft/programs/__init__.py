"""Small functions over trees, run by the server: their format, and the compiler to it.

`Loft.compute` does the compiling itself. These names are for looking at a program, or for building
one by hand.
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
