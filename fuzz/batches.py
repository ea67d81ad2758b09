"""Batches of logged points, as they reach the server."""

from contextlib import suppress

from google.protobuf.message import DecodeError

from tensorloft import InvalidInput
from tensorloft._values.hparams import encode_hparams
from tensorloft.proto.v1.runs_pb2 import LogRequest
from tensorloft_server.runs.wire import decode_batch


def seeds() -> list[bytes]:
    request = LogRequest(
        scalars=[{"tag": "loss", "steps": [1, 2], "values": [0.5, 1], "wall_times": [3, 4]}],
        media=[
            {"tag": "note", "step": 1, "text": "é"},
            {"tag": "picture", "image": {"width": 1, "height": 1, "encoded": b"\x89PNG\r\n\x1a\n"}},
            {"tag": "weights", "histogram": {"edges": [0, 1, 2], "counts": [3, 4]}},
        ],
        hparams=encode_hparams({"lr": 0.1, "name": "adam", "warm": True, "sizes": [1, None]}),
    )
    return [request.SerializeToString(deterministic=True)]


def check(data: bytes) -> None:
    with suppress(DecodeError, InvalidInput):
        decode_batch(LogRequest.FromString(data))
