import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import tensorloft
from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub
from tests.support.people import new_person
from tests.support.server import wait_for


def whoami(server, token):
    with server.connect(token=token) as client:
        return client.access.whoami().name


def test_version_and_login_need_no_token(server):
    ada = new_person(server, "correct horse")
    with tensorloft.connect(server.address) as stranger:
        assert stranger.access.server_version() == tensorloft.__version__
        with pytest.raises(tensorloft.Unauthenticated, match="no token"):
            stranger.access.whoami()
        assert whoami(server, stranger.access.login(ada.name, ada.password)) == ada.name


def test_a_new_user_is_an_editor_only_while_there_is_one_workspace(start_server):
    server = start_server()
    with server.connect() as loft:
        assert not loft.access.add_user("early").admin
        loft.access.add_workspace("vision")
        assert "no role yet" in server.cli("user", "add", "late").stderr
        assert [(m.username, m.role) for m in loft.access.members(1)] == [("early", pb.ROLE_EDITOR)]
        assert loft.access.members("vision") == []


def test_names_match_whatever_their_case_spacing_and_composition(server, loft):
    assert loft.access.add_user("\ufeff Zo\u00eb K ", " two words\r\n").name == "Zo\u00eb K"
    assert whoami(server, loft.access.login("ZOE\u0308 k ", "two words")) == "Zo\u00eb K"
    with pytest.raises(tensorloft.AlreadyExists):
        loft.access.add_user("zo\u00eb k")
    with pytest.raises(tensorloft.Unauthenticated):
        loft.access.login("Zo\u00eb K", "Two words")


def test_a_failed_login_does_not_tell_whether_the_user_exists(server, loft):
    texts = set()
    for name in new_person(server, "right password").name, new_person(server).name, "nobody at all":
        with pytest.raises(tensorloft.Unauthenticated) as refusal:
            loft.access.login(name, "")
        texts.add(str(refusal.value))
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("name", "password"),
    [
        ("", None),
        ("a\0b", None),
        ("n" * 513, "x"),
        ("\ud800", None),
        ("fine", " "),
        ("fine", " seven77 "),
        ("fine", "p" * 1025),
    ],
    ids=range(7),
)
def test_a_bad_name_or_password_makes_no_user(loft, name, password):
    before = len(loft.access.users())
    with pytest.raises(tensorloft.InvalidInput):
        loft.access.add_user(name, password)
    assert len(loft.access.users()) == before


def test_retries_make_one_user_one_workspace_and_one_token(server, loft, workspace):
    stub = loft._session.connection.stub(AccessServiceStub)
    user = pb.CreateUserRequest(name=workspace, request_id="a")
    assert stub.CreateUser(user) == stub.CreateUser(user)
    made = pb.CreateWorkspaceRequest(name=f"{workspace}-2", request_id="b")
    assert stub.CreateWorkspace(made) == stub.CreateWorkspace(made)
    token = pb.CreateTokenRequest(username=workspace, request_id="c")
    lost, kept = stub.CreateToken(token), stub.CreateToken(token)
    assert loft.access.tokens(workspace) == [kept.token]
    with pytest.raises(tensorloft.Unauthenticated):
        whoami(server, lost.secret)


def test_users_are_listed_page_by_page(server, loft):
    for _ in range(3):
        new_person(server)
    stub, request, ids = (
        loft._session.connection.stub(AccessServiceStub),
        pb.ListUsersRequest(page_size=2),
        [],
    )
    while (page := stub.ListUsers(request)).next_page_token:
        assert len(page.users) == 2
        ids += [user.id for user in page.users]
        request.page_token = page.next_page_token
    assert [*ids, *(user.id for user in page.users)] == [user.id for user in loft.access.users()]


def test_disabling_a_user_ends_their_tokens_for_good(server, loft):
    ada = new_person(server, "secret password")
    loft.access.update_user(ada.name, active=False)
    with pytest.raises(tensorloft.PermissionDenied, match="not active"):
        loft.access.login(ada.name, ada.password)
    with pytest.raises(tensorloft.Conflict, match="disabled"):
        loft.access.create_token(username=ada.name)
    loft.access.update_user(ada.name, active=True)
    with pytest.raises(tensorloft.Unauthenticated):
        whoami(server, ada.token)
    assert whoami(server, loft.access.login(ada.name, ada.password)) == ada.name


@pytest.mark.parametrize("change", [{"active": False}, {"admin": False}])
def test_the_first_admin_cannot_be_locked_out(loft, change):
    with pytest.raises(tensorloft.Conflict):
        loft.access.update_user("admin", **change)


def test_a_user_may_rename_but_not_promote_themselves(server):
    with server.connect(token=new_person(server).token) as client:
        assert client.access.update_user(display_name="Ada").display_name == "Ada"
        with pytest.raises(tensorloft.PermissionDenied):
            client.access.update_user(admin=True)


def test_a_new_password_needs_the_old_one_and_ends_other_logins(server, loft):
    ada = new_person(server, "old password")
    here, elsewhere = (loft.access.login(ada.name, "old password") for _ in range(2))
    with server.connect(token=here) as client:
        with pytest.raises(tensorloft.PermissionDenied, match="current password"):
            client.access.set_password("new password", current="guess")
        client.access.set_password("new password", current="old password")
    assert whoami(server, here) == whoami(server, ada.token) == ada.name
    with pytest.raises(tensorloft.Unauthenticated):
        whoami(server, elsewhere)
    with pytest.raises(tensorloft.Unauthenticated):
        loft.access.login(ada.name, "old password")
    assert loft.access.login(ada.name, "new password")


def test_guesses_sent_together_to_two_replicas_are_slowed_as_one(replicas):
    ada, bystander = (new_person(replicas[0], "right password") for _ in range(2))

    def attempt(number, name=ada.name, password="wrong"):
        with replicas[number % 2].connect() as client:
            try:
                return client.access.login(name, password)
            except tensorloft.TensorloftError as error:
                return error

    with ThreadPoolExecutor(20) as threads:
        outcomes = list(threads.map(attempt, range(20)))
    checked = sum(isinstance(each, tensorloft.Unauthenticated) for each in outcomes)
    refused = [each for each in outcomes if isinstance(each, tensorloft.QuotaExceeded)]
    # Each replica alone would allow 5. Past those, the waits are 1, 2, 4 and 8 seconds.
    assert 5 <= checked < 10
    assert checked + len(refused) == 20
    assert re.search(r"try again in \d+ s", str(refused[0]))
    assert isinstance(attempt(0, bystander.name, "right password"), str)
    assert wait_for(lambda: isinstance(attempt(1, password="right password"), str))
    assert isinstance(attempt(0), tensorloft.Unauthenticated)


def test_many_right_logins_at_once_all_succeed(server, loft):
    ada = new_person(server, "right password")
    with ThreadPoolExecutor(8) as threads:
        tokens = set(threads.map(lambda _: loft.access.login(ada.name, "right password"), range(8)))
    assert len(tokens) == 8


def test_no_secret_is_stored_or_logged(start_server):
    server = start_server("--log-level", "debug")
    ada = new_person(server, "tr0ub4dor&3")
    with server.connect() as client:
        login = client.access.login(ada.name, ada.password)
        code = re.search("code=([^&]+)", client.access.login_link())[1]
        with suppress(tensorloft.Unauthenticated):
            client.access.login(ada.password, "typed in the wrong field")
    with closing(sqlite3.connect(server.data / "catalog.sqlite")) as database:
        stored = "\n".join(database.iterdump())
    assert "$argon2id$" in stored
    for secret in ada.password, ada.token, login, code, server.token:
        assert secret not in stored + server.log()
        assert secret.encode().hex().upper() not in stored


def test_the_admin_has_no_password_unless_a_file_gives_a_first_one(server, start_server, tmp_path):
    with server.connect() as client:
        assert not client.access.whoami().has_password
    (tmp_path / "password").write_bytes("\ufefffrom a file \r\n".encode())
    own = start_server("--admin-password-file", tmp_path / "password")
    with own.connect() as client:
        assert client.access.login("admin", "from a file")
        client.access.set_password("chosen later")
    (tmp_path / "password").write_text("short")  # It is no longer used, so it stops no start.
    with own.restart().connect() as client:
        assert client.access.login("admin", "chosen later")
