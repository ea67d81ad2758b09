"""The state that a `Loft` and its trials share."""

import secrets
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.refs import Ref
from tensorloft._transport.connection import Connection
from tensorloft._transport.credentials import Credentials, find_credentials
from tensorloft._transport.deltas import Copies
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.outbox.outbox import Outbox
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.outbox.writer import Patience
from tensorloft._transport.spool.folder import Spool
from tensorloft._values.versions import Version, ref_text
from tensorloft.proto.v1.admin_pb2_grpc import AdminServiceStub
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tensorloft.proto.v1.trash_pb2_grpc import TrashServiceStub
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub

_sessions: Final["weakref.WeakValueDictionary[str, Session]"] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Options:
    """The arguments of `connect`, checked and filled in."""

    credentials: Credentials
    workspace: str | None
    lane: str
    retry_s: float
    wait_s: float
    """How long a flush, or the end of the program, waits for a server that is unreachable."""
    checkpoint_wait_s: float
    """How long to wait for it where giving up could cost a checkpoint."""
    spool: Spool
    offline: bool
    pickle_token: bool

    @property
    def patience(self) -> Patience:
        return Patience(self.wait_s, self.checkpoint_wait_s)


class Session:
    """One connection, its stubs, and the writes that are under way on it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.connection = connection = Connection(
            options.credentials, options.workspace, options.retry_s, options.offline
        )
        self.lanes = LaneChoice(options.lane)
        self.delta_copies = Copies()
        self.admin = connection.stub(AdminServiceStub)
        self.programs = connection.stub(ProgramServiceStub)
        self.runs = connection.stub(RunServiceStub)
        self.trash = connection.stub(TrashServiceStub)
        self.trees = connection.stub(TreeServiceStub)
        self.ranked_save_counts: Counter[object] = Counter()
        """How often each rank has saved a name and step under a save id."""
        self.is_closed = False
        self._outbox = self._new_outbox()
        self._key = secrets.token_hex(16)
        _sessions[self._key] = self

    @property
    def outbox(self) -> Outbox:
        if self.is_closed:
            raise InvalidInput("this connection is closed; call tensorloft.connect() again")
        if self._outbox.is_inherited or self._outbox.is_stopped:
            self._outbox = self._new_outbox()
        return self._outbox

    def ref_to_read(self, ref: str | Version) -> str:
        """Return a ref as text, once this client's background saves of its tree are stored."""
        text = ref_text(ref)
        if not isinstance(ref, Version) and not (wanted := Ref.parse(text)).alias:

            def is_of_tree(save: SaveEntry) -> bool:
                return wanted.name == (save.header.version.name or save.destination.tree_name)

            self.outbox.drain([], 0, saves=is_of_tree)
        return text

    def close(self) -> None:
        self.is_closed = True
        try:
            if not self._outbox.is_inherited:
                self._outbox.close()
        finally:
            self.delta_copies.clear()
            self.connection.close()

    def __reduce__(self) -> tuple[Any, ...]:
        credentials = self.options.credentials
        if credentials.token and not self.options.pickle_token:
            credentials = replace(credentials, token=None, is_token_left_behind=True)
        options = replace(self.options, credentials=credentials)
        return _unpickle, (self._key, options, self.connection.identities)

    def _new_outbox(self) -> Outbox:
        outbox = Outbox(self.connection, self.options.spool, self.options.patience)
        weakref.finalize(self, outbox.abandon).atexit = False
        return outbox


def _unpickle(key: str, options: Options, identities: dict[str, str]) -> Session:
    """Return a new session. Its token is the original's if that is here, or else is looked for."""
    credentials = options.credentials
    if original := _sessions.get(key):
        credentials = original.options.credentials
    elif credentials.is_token_left_behind and credentials.addresses:
        token = find_credentials(credentials.addresses, None, None).token
        credentials = replace(credentials, token=token, is_token_left_behind=not token)
    session = Session(replace(options, credentials=credentials))
    session.connection.identities.update(identities)
    return session
