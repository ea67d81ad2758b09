"""What the server tells a worker when it starts it, and with each request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, Self

MODULE: Final = "tensorloft_server.boards.worker"
CONFIG_VARIABLE: Final = "TENSORLOFT_WORKER"
SECRET_HEADER: Final = "Tensorloft-Worker-Secret"
TICKET_HEADER: Final = "Tensorloft-Ticket"
REFUSED_STATUS: Final = 401
"""The answer to a request without the secret. TensorBoard itself never gives it."""
LONGEST_LINE_BYTES: Final = 64 << 10
"""Room in a URL for the longest tag, percent-encoded."""
READY_LINE: Final = "TensorBoard is ready on port "
"""Printed, with the port, once the worker answers. It does not listen before that."""


class _Json:
    """Lets a dataclass travel as JSON, in a variable or a header."""

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class WorkerConfig(_Json):
    """What a worker is started with.

    None of this reads any data: the right to do that comes with each request.
    """

    secret: str = field(repr=False)
    """What a request must carry to be answered. Good for this worker alone."""
    arguments: Sequence[str] = ()
    identity_pem: str = field(default="", repr=False)
    """With TLS, the worker's own key and certificate."""
    roots_pem: str = ""
    """With TLS, what vouches for the server."""
    host: str = "127.0.0.1"
    port: int = 0
    ends_with_stdin: bool = False
    """Exit when standard input closes, as it does however the server dies."""


@dataclass(frozen=True)
class Ticket(_Json):
    """One request's right to one board's data."""

    board_id: str
    credential: str = field(repr=False)
    provider_address: str
    """The gRPC port of the replica that proxied the request."""
    provider_name: str = ""
    """With TLS, a name on that replica's certificate."""
