import pytest

import tensorloft
from tensorloft.proto.v1 import access_pb2 as pb
from tests.support.people import new_person


def test_a_workspace_is_found_by_id_and_by_name_in_any_case(server, loft, workspace):
    made = loft.access.add_workspace(f"Visi\u00f3n/{workspace} 100%")
    ada = new_person(server, roles={made.id: "viewer"})
    for spelling in made.id, f" {made.id}\r\n", made.name, made.name.upper():
        with server.connect(token=ada.token, workspace=spelling) as client:
            assert [each.username for each in client.access.members()] == [ada.name]


@pytest.mark.parametrize("unknown", ["no such one", "999999", "9" * 30])
def test_an_unknown_workspace_is_named(server, unknown):
    with (
        server.connect(workspace=unknown) as client,
        pytest.raises(tensorloft.NotFound, match=unknown),
    ):
        client.access.members()


def test_a_name_is_unique_and_never_reads_as_an_id(loft, workspace):
    with pytest.raises(tensorloft.AlreadyExists):
        loft.access.add_workspace(workspace.upper())
    with pytest.raises(tensorloft.AlreadyExists):
        loft.access.rename_workspace("Default")
    with pytest.raises(tensorloft.InvalidInput, match="id"):
        loft.access.add_workspace("2026")
    assert loft.access.rename_workspace(workspace.upper()).name == workspace.upper()


def test_each_role_adds_to_the_one_before(server, loft, workspace):
    ada, guest = new_person(server), new_person(server)
    with server.connect(token=ada.token, workspace=workspace) as client:
        powers = [
            client.experiments,
            lambda: client.trial("sweep", "a").flush(),
            lambda: client.access.grant(guest.name, "viewer"),
            lambda: client.access.add_workspace("theirs"),
        ]
        for allowed, role in enumerate([None, "viewer", " Editor", "ADMIN"]):
            if role:
                loft.access.grant(ada.name, role)
            for power in powers[:allowed]:
                power()
            for power in powers[allowed:]:
                with pytest.raises(tensorloft.PermissionDenied):
                    power()
        assert client.access.workspaces()[-1].role == pb.ROLE_ADMIN
        loft.access.remove_member(ada.name)
        with pytest.raises(tensorloft.PermissionDenied):
            client.experiments()


def test_an_unknown_role_or_user_is_refused(loft):
    with pytest.raises(tensorloft.InvalidInput, match="viewer, editor or admin"):
        loft.access.grant("admin", "owner")
    with pytest.raises(tensorloft.NotFound, match="nobody"):
        loft.access.grant("nobody", "viewer")
