"""Calls that send a header, and then bytes."""

from collections.abc import Callable, Iterable
from itertools import chain

from google.protobuf.message import Message

from tensorloft._transport.connection import Connection
from tensorloft._values.blocks import View
from tensorloft._values.framing import framed


def send_stream(
    connection: Connection, method: str, first: Message, chunks: Callable[[], Iterable[View]]
) -> bytes:
    """Call `SERVICE/METHOD`, with `chunks()` anew for each try, and return the reply unparsed."""
    call = connection.stream_unary(f"/tensorloft.v1.{method}")
    reply: bytes = connection.retrying(
        lambda: call(chain([first.SerializeToString()], framed(chunks())))
    )
    return reply
