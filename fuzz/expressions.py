"""The text of `compute`. Whatever compiles must be a program that the server accepts."""

import warnings

from tensorloft import InvalidInput
from tensorloft.programs import compile_program, decode_program, encode_program


def seeds() -> list[bytes]:
    return [
        b"(a + b) / 2 if 0 < a.ndim <= 3 and not b is None else -a ** 2",
        b"{k: np.linalg.norm(v[1:, ::2], axis=0) for k, v in a.items() if 'w' in k}",
        b"[max(x, 1e-3j) for x in (a, b)], {'n': len(a)}, a.astype(np.float32).T @ b[..., None]",
        b"sum(abs(x).mean() for x in range(3)) or math.pi",
    ]


def check(data: bytes) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            program = compile_program(data.decode(errors="surrogateescape"), ["a", "b"])
        message = encode_program(program)
    except InvalidInput:
        return
    decode_program(message)
