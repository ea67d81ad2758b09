"""The state that a `Loft` and its trials share."""

import time
import weakref
from contextlib import ExitStack

from tensorloft._transport.background import SaveQueue
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.sender import Sender
from tensorloft.proto.v1.admin_pb2_grpc import AdminServiceStub
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub


class Session:
    """One connection, its stubs, and the writes that are under way on it."""

    def __init__(self, connection: Connection, lane: str) -> None:
        self.connection = connection
        self.lanes = LaneChoice(connection, lane)
        self.saves = SaveQueue()
        self.senders: weakref.WeakSet[Sender] = weakref.WeakSet()
        """A sender with work is kept alive by its thread."""
        self.admin = connection.stub(AdminServiceStub)
        self.programs = connection.stub(ProgramServiceStub)
        self.runs = connection.stub(RunServiceStub)
        self.trees = connection.stub(TreeServiceStub)

    def close(self) -> None:
        """Finish the saves, then the logs, and disconnect whether or not those worked."""
        with ExitStack() as stack:
            stack.callback(self.connection.close)
            self.saves.finish()
            since = time.monotonic()
            for sender in list(self.senders):
                stack.callback(sender.close, since)
