"""`loft.access`."""

from typing import Any

from tensorloft._core.errors import InvalidInput, NotFound, Unauthenticated
from tensorloft._core.names import utf8
from tensorloft._transport.connection import Connection, done_if_retried, new_request_id
from tensorloft._transport.paging import items
from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub


class Access:
    """Users, tokens and workspaces, as messages of `tensorloft.proto.v1.access_pb2`.

    An empty `username` means the caller, and an empty `workspace` the connection's. A workspace
    is given by name or id.
    """

    def __init__(self, connection: Connection) -> None:
        self._stub = connection.stub(AccessServiceStub)

    def server_version(self) -> str:
        """Needs no token."""
        return self._stub.GetServerVersion(pb.GetServerVersionRequest()).version

    def login(self, username: str, password: str) -> str:
        """Return a token to pass to `connect`. Needs no token."""
        request = pb.LoginRequest(**_texts(username=username, password=password))
        return self._stub.Login(request).token

    def logout(self) -> None:
        """Revoke this connection's token, if a login gave it."""
        with done_if_retried(Unauthenticated):
            self._stub.Logout(pb.LogoutRequest())

    def login_link(self, path: str = "/") -> str:
        """Return a URL that logs a browser in, once, and leads to `path`."""
        return self._stub.CreateLoginLink(pb.CreateLoginLinkRequest(**_texts(path=path))).url

    def whoami(self) -> pb.User:
        return self._stub.GetCurrentUser(pb.GetCurrentUserRequest()).user

    def add_user(
        self, name: str, password: str | None = None, *, admin: bool = False, display_name: str = ""
    ) -> pb.User:
        """Make a user, who is an editor of workspace 1. With no password they need a token."""
        texts = _texts(name=name, password=password, display_name=display_name)
        request = pb.CreateUserRequest(admin=admin, request_id=new_request_id(), **texts)
        return self._stub.CreateUser(request).user

    def users(self) -> list[pb.User]:
        return list(items(self._stub.ListUsers, pb.ListUsersRequest(), "users"))

    def update_user(
        self,
        username: str = "",
        *,
        display_name: str | None = None,
        admin: bool | None = None,
        active: bool | None = None,
    ) -> pb.User:
        """Change what is not None. Disabling a user revokes their tokens."""
        texts = _texts(username=username, display_name=display_name)
        return self._stub.UpdateUser(pb.UpdateUserRequest(admin=admin, active=active, **texts)).user

    def set_password(self, password: str, *, username: str = "", current: str = "") -> None:
        """Replace a password and end its other logins. Only server admins may omit `current`."""
        texts = _texts(username=username, password=password, current_password=current)
        self._stub.SetPassword(pb.SetPasswordRequest(**texts))

    def create_token(
        self, description: str = "", *, username: str = "", lifetime_s: float | None = None
    ) -> pb.CreateTokenResponse:
        """Return the token's record as `.token`, and as `.secret` what cannot be shown again."""
        texts = _texts(username=username, description=description)
        request = pb.CreateTokenRequest(lifetime_s=lifetime_s, request_id=new_request_id(), **texts)
        return self._stub.CreateToken(request)

    def tokens(self, username: str = "", *, everyone: bool = False) -> list[pb.Token]:
        request = pb.ListTokensRequest(everyone=everyone, **_texts(username=username))
        return list(items(self._stub.ListTokens, request, "tokens"))

    def revoke_token(self, token_id: int) -> None:
        if not 0 < token_id < 2**63:
            raise NotFound(f"token {token_id} not found; see `tensorloft token list`")
        with done_if_retried(NotFound):
            self._stub.RevokeToken(pb.RevokeTokenRequest(token_id=token_id))

    def add_workspace(self, name: str) -> pb.Workspace:
        request = pb.CreateWorkspaceRequest(request_id=new_request_id(), **_texts(name=name))
        return self._stub.CreateWorkspace(request).workspace

    def workspaces(self) -> list[pb.Workspace]:
        """Return those in which the caller has a role."""
        return list(items(self._stub.ListWorkspaces, pb.ListWorkspacesRequest(), "workspaces"))

    def rename_workspace(self, name: str, *, workspace: str | int = "") -> pb.Workspace:
        request = pb.RenameWorkspaceRequest(**_texts(workspace=str(workspace), name=name))
        return self._stub.RenameWorkspace(request).workspace

    def members(self, workspace: str | int = "") -> list[pb.Member]:
        request = pb.ListMembersRequest(**_texts(workspace=str(workspace)))
        return list(items(self._stub.ListMembers, request, "members"))

    def grant(self, username: str, role: str, *, workspace: str | int = "") -> None:
        """Make a user a "viewer", an "editor" or an "admin", in place of what they were."""
        name = f"ROLE_{str(role).strip().upper()}"
        if name not in ("ROLE_VIEWER", "ROLE_EDITOR", "ROLE_ADMIN"):
            raise InvalidInput(f"{role!r} is not a role; choose viewer, editor or admin")
        texts = _texts(workspace=str(workspace), username=username)
        self._stub.SetMember(pb.SetMemberRequest(role=pb.Role.Value(name), **texts))

    def remove_member(self, username: str, *, workspace: str | int = "") -> None:
        texts = _texts(workspace=str(workspace), username=username)
        self._stub.RemoveMember(pb.RemoveMemberRequest(**texts))


def _texts(**fields: str | None) -> dict[str, Any]:
    """Return string fields for a request, refusing what protobuf cannot carry."""
    for name, text in fields.items():
        if text is not None:
            utf8(text, f"the {name.replace('_', ' ')}")
    return fields
