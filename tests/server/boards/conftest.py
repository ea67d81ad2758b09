import uuid
from dataclasses import dataclass

import pytest

import tensorloft
from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub
from tests.server.boards.visits import log_experiment


@dataclass
class Member:
    name: str
    token: str
    token_id: int
    loft: tensorloft.Loft


@pytest.fixture
def experiment(loft):
    """Trials "a" and "b", each with the curve `LOSS` under "loss"."""
    return log_experiment(loft)


@pytest.fixture
def board(loft, experiment):
    return loft.boards.launch([experiment.id])


@pytest.fixture
def access(loft):
    return loft._session.connection.stub(AccessServiceStub)


@pytest.fixture
def member(server, workspace, access):
    """Make a user with a role in the test's workspace, or with None no role there."""
    made = []

    def make(role):
        name = f"u-{uuid.uuid4().hex[:12]}"
        access.CreateUser(pb.CreateUserRequest(name=name, display_name=f"Dr {name}"))
        access.SetMember(pb.SetMemberRequest(workspace="1", username=name, role="ROLE_EDITOR"))
        if role:
            role = f"ROLE_{role.upper()}"
            access.SetMember(pb.SetMemberRequest(workspace=workspace, username=name, role=role))
        issued = access.CreateToken(pb.CreateTokenRequest(username=name))
        loft = server.connect(token=issued.secret, workspace=workspace if role else None)
        made.append(Member(name, issued.secret, issued.token.id, loft))
        return made[-1]

    yield make
    for each in made:
        each.loft.close()
