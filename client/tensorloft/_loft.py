"""`connect`, and the object that it returns."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from tensorloft._access.methods import AccessMethods
from tensorloft._admin.methods import AdminMethods
from tensorloft._boards.methods import BoardMethods
from tensorloft._connection import Connection
from tensorloft._credentials import find_credentials, trimmed
from tensorloft._formats.methods import FileMethods
from tensorloft._questions.methods import QuestionMethods
from tensorloft._runs.methods import RunMethods
from tensorloft._trees.background import SaveQueue
from tensorloft._trees.lanes.choice import LaneChoice
from tensorloft._trees.methods import TreeMethods


class Loft(
    FileMethods, QuestionMethods, TreeMethods, RunMethods, BoardMethods, AccessMethods, AdminMethods
):
    """One workspace of one server, from `connect`. Threads may share it."""

    def __init__(self, connection: Connection, lane: str) -> None:
        self._connection = connection
        self._lanes = LaneChoice(connection, lane)
        self._saves = SaveQueue()
        self._on_close = []

    def close(self) -> None:
        """Finish the saves and logs that are under way, then disconnect."""
        with ExitStack() as stack:
            stack.callback(self._connection.close)
            while self._on_close:
                stack.callback(self._on_close.pop(0))
            stack.callback(self._saves.finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        workspace = self._connection.workspace
        return f"<Loft {self._connection.address}{f' {workspace!r}' if workspace else ''}>"


def connect(
    address: str | Sequence[str] | None = None,
    token: str | None = None,
    workspace: str | int | None = None,
    lane: str = "auto",
    *,
    ca_file: str | os.PathLike[str] | None = None,
    tls_name: str | None = None,
    retry_s: float = 2.0,
) -> Loft:
    """Return a client. Nothing is sent until its first call.

    Args:
        address: `host:port`, or `grpcs://host:port` for TLS; several, as a list or with commas,
            are replicas to fail over between. The default is `TENSORLOFT_ADDRESS`, then a saved
            login, then the server that runs on the default data folder.
        token: The default is `TENSORLOFT_TOKEN`, then the token saved for that address.
        workspace: A name or id. The default is `TENSORLOFT_WORKSPACE`, then workspace 1.
        lane: How tensors' bytes arrive: "grpc", "http", "local", or "auto" for the fastest of
            them that works.
        ca_file: PEM certificates to trust instead of the system's; implies TLS. The default is
            `TENSORLOFT_CA_FILE`.
        tls_name: The name to expect on the certificate, where the address is a tunnel or an IP
            address; implies TLS. The default is `TENSORLOFT_TLS_NAME`.
        retry_s: How long a call keeps trying a server that is down or busy.
    """
    chosen = trimmed(
        os.environ.get("TENSORLOFT_WORKSPACE") if workspace is None else str(workspace)
    )
    credentials = find_credentials(address, token, ca_file, tls_name)
    return Loft(Connection(credentials, chosen or None, retry_s), lane)
