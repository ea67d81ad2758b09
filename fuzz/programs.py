"""Programs as they reach the server. One that is accepted must encode to one that is accepted."""

import numpy as np
from google.protobuf.message import DecodeError

from tensorloft import InvalidInput
from tensorloft.programs import compile_program, decode_program, encode_program
from tensorloft.proto.v1.programs_pb2 import Program


def _halvings(n):
    return 0 if n < 1 else 1 + _halvings(n // 2)


def _largest(tree):
    best = None
    for key in tree:
        if best is None or np.max(tree[key], axis=0) > best:
            best = (_halvings(tree[key][1:, ...].size), "é", 2.5j, np.float32)
    return best


def seeds() -> list[bytes]:
    programs = [compile_program(_largest), compile_program("a['w'] * 2 - b", ["a", "b"])]
    return [encode_program(program).SerializeToString() for program in programs]


def check(data: bytes) -> None:
    try:
        program = decode_program(Program.FromString(data))
    except (DecodeError, InvalidInput):
        return
    decode_program(encode_program(program))
