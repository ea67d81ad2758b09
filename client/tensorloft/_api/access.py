"""`loft.access`."""

import socket
import time
from collections.abc import Callable
from datetime import datetime
from itertools import islice
from typing import Any, Final

from tensorloft._core.errors import InvalidInput, NotFound, Unauthenticated
from tensorloft._core.names import utf8, whole_number
from tensorloft._transport.connection import Connection, done_if_retried, new_request_id
from tensorloft._transport.paging import PAGE_SIZE, items
from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft.proto.v1.access_pb2_grpc import AccessServiceStub

_POLL_S: Final = 1


class Access:
    """Users, tokens and workspaces, as messages of `tensorloft.proto.v1.access_pb2`.

    Get it as `loft.access`. Names of users and workspaces match in any letter case.
    """

    def __init__(self, connection: Connection) -> None:
        self._stub = connection.stub(AccessServiceStub)

    def server_version(self) -> str:
        """Return the server's release, such as "0.1.0". Needs no token."""
        return self._stub.GetServerVersion(pb.GetServerVersionRequest()).version

    def login(self, username: str, password: str) -> str:
        """Trade a user's name and password for a token to pass to `connect`. Needs no token.

        Raises:
            Unauthenticated: The name or the password is wrong.
            PermissionDenied: The user is disabled.
            QuotaExceeded: Too many logins under this name have failed; the text says how long to
                wait.
        """
        request = pb.LoginRequest(**_texts(username=username, password=password))
        return self._stub.Login(request).token

    def has_single_sign_on(self) -> bool:
        """Return whether `sign_on` works on this server. Needs no token."""
        return self._stub.GetServerVersion(pb.GetServerVersionRequest()).single_sign_on

    def sign_on(self, show: Callable[[str, str], object] = print) -> str:
        """Log in by single sign-on, and return a token to pass to `connect`. Needs no token.

        Args:
            show: Is given a URL and a code. This waits until the person has opened the one, on any
                machine, and typed the other there.

        Raises:
            Conflict: The server has no single sign-on.
            Unauthenticated: The person refused, or ten minutes have passed.
        """
        begun = self._stub.BeginSignOn(pb.BeginSignOnRequest(host=socket.gethostname()))
        show(begun.url, begun.code)
        while not (token := self._stub.PollSignOn(pb.PollSignOnRequest(secret=begun.secret)).token):
            time.sleep(_POLL_S)
        return token

    def logout(self) -> None:
        """Revoke this connection's token, if a login gave it."""
        with done_if_retried(Unauthenticated):
            self._stub.Logout(pb.LogoutRequest())

    def login_link(self, path: str = "/") -> str:
        """Return a URL that logs a browser in as the caller, once, within half an hour.

        Args:
            path: The page of the server that it leads to.

        Raises:
            InvalidInput: The path does not begin with exactly one slash.
        """
        return self._stub.CreateLoginLink(pb.CreateLoginLinkRequest(**_texts(path=path))).url

    def whoami(self) -> pb.User:
        """Return the user whose token this connection has."""
        return self._stub.GetCurrentUser(pb.GetCurrentUserRequest()).user

    def add_user(
        self, name: str, password: str | None = None, *, admin: bool = False, display_name: str = ""
    ) -> pb.User:
        """Make a user, who is an editor if there is one workspace, and otherwise has no role.

        Args:
            name: What they log in as, in any letter case.
            password: At least 8 characters. With None, they can get in only by a token.
            admin: Make them a server admin.
            display_name: The name that people see.

        Raises:
            AlreadyExists: The name is taken.
            PermissionDenied: The caller is not a server admin.
        """
        texts = _texts(name=name, password=password, display_name=display_name)
        request = pb.CreateUserRequest(admin=admin, request_id=new_request_id(), **texts)
        return self._stub.CreateUser(request).user

    def users(self) -> list[pb.User]:
        """Return every user, disabled ones too, oldest first.

        Raises:
            PermissionDenied: The caller is not a server admin.
        """
        return list(items(self._stub.ListUsers, pb.ListUsersRequest(), "users"))

    def update_user(
        self,
        username: str = "",
        *,
        display_name: str | None = None,
        admin: bool | None = None,
        active: bool | None = None,
    ) -> pb.User:
        """Change what is not None, and return the user.

        Args:
            username: Whom; by default the caller.
            display_name: The name that people see.
            admin: Whether they are a server admin.
            active: False disables them and revokes their tokens.

        Raises:
            NotFound: There is no such user.
            PermissionDenied: The caller is not a server admin, and changes more than their own
                display name.
            Conflict: The first admin would be disabled or demoted.
        """
        texts = _texts(username=username, display_name=display_name)
        return self._stub.UpdateUser(pb.UpdateUserRequest(admin=admin, active=active, **texts)).user

    def link_user(self, username: str, subject: str | None) -> pb.User:
        """Set who signs in as a user by single sign-on, and return the user.

        Args:
            subject: The provider's `sub` claim, or None for nobody. A user who loses a subject by
                this loses their logins, and what its groups gave them.

        Raises:
            Conflict: The server has no single sign-on.
            NotFound: There is no such user.
            PermissionDenied: The caller is not a server admin.
        """
        request = pb.LinkUserRequest(**_texts(username=username, subject=subject))
        return self._stub.LinkUser(request).user

    def set_password(self, password: str, *, username: str = "", current: str = "") -> None:
        """Replace a user's password, and end their logins apart from this connection's.

        Args:
            password: The new one.
            username: Whose; by default the caller's.
            current: The old one, if there is one. Server admins need not give it.

        Raises:
            InvalidInput: The new password is empty or too long.
            NotFound: There is no such user.
            PermissionDenied: The caller is not a server admin, and `current` is wrong or the
                password is someone else's.
            QuotaExceeded: Too many wrong passwords have been tried; the text says how long to wait.
        """
        texts = _texts(username=username, password=password, current_password=current)
        self._stub.SetPassword(pb.SetPasswordRequest(**texts))

    def create_token(
        self, description: str = "", *, username: str = "", lifetime_s: float | None = None
    ) -> pb.CreateTokenResponse:
        """Return a new token's record as `.token`, and as `.secret` what cannot be shown again.

        Args:
            description: What it is for, as listings show it.
            username: Whose; by default the caller's.
            lifetime_s: How long it works, up to 100 years. None is until it is revoked, or the
                server's `--oidc-token-days` for someone who uses single sign-on.

        Raises:
            NotFound: There is no such user.
            PermissionDenied: The user is someone else, and the caller is not a server admin.
            Conflict: The user is disabled.
        """
        texts = _texts(username=username, description=description)
        request = pb.CreateTokenRequest(lifetime_s=lifetime_s, request_id=new_request_id(), **texts)
        return self._stub.CreateToken(request)

    def tokens(self, username: str = "", *, everyone: bool = False) -> list[pb.Token]:
        """Return the records of the tokens that still work, logins among them, oldest first.

        Args:
            username: Whose; by default the caller's.
            everyone: Every user's instead.

        Raises:
            NotFound: There is no such user.
            PermissionDenied: They are someone else's, and the caller is not a server admin.
        """
        request = pb.ListTokensRequest(everyone=everyone, **_texts(username=username))
        return list(items(self._stub.ListTokens, request, "tokens"))

    def revoke_token(self, token_id: int) -> None:
        """End a token at once.

        Args:
            token_id: The `.id` of its record.

        Raises:
            NotFound: There is no such token, or it is someone else's and the caller is not a server
                admin.
        """
        if not 0 < token_id < 2**63:
            raise NotFound(f"token {token_id} not found; see `tensorloft token list`")
        with done_if_retried(NotFound):
            self._stub.RevokeToken(pb.RevokeTokenRequest(token_id=token_id))

    def add_workspace(self, name: str) -> pb.Workspace:
        """Make an empty workspace called `name`.

        Raises:
            InvalidInput: The name is empty, too long or a number.
            AlreadyExists: The name is taken.
            PermissionDenied: The caller is not a server admin.
        """
        request = pb.CreateWorkspaceRequest(request_id=new_request_id(), **_texts(name=name))
        return self._stub.CreateWorkspace(request).workspace

    def workspaces(self) -> list[pb.Workspace]:
        """Return the workspaces in which the caller has a role, oldest first."""
        return list(items(self._stub.ListWorkspaces, pb.ListWorkspacesRequest(), "workspaces"))

    def rename_workspace(self, name: str, *, workspace: str | int = "") -> pb.Workspace:
        """Give a workspace another name. Its id stays.

        Args:
            name: The new name.
            workspace: Its name or id; by default the connection's.

        Raises:
            InvalidInput: The name is empty, too long or a number.
            AlreadyExists: The name is taken.
            NotFound: There is no such workspace.
            PermissionDenied: The caller is not an admin of the workspace.
        """
        request = pb.RenameWorkspaceRequest(**_texts(workspace=str(workspace), name=name))
        return self._stub.RenameWorkspace(request).workspace

    def set_quota(self, size_bytes: int | None, *, workspace: str | int = "") -> pb.Workspace:
        """Limit what a workspace may store, and return it.

        Args:
            size_bytes: The limit, or None for none.
            workspace: Its name or id; by default the connection's.

        Raises:
            InvalidInput: The size is not a whole number of 0 or more.
            NotFound: There is no such workspace.
            PermissionDenied: The caller is not a server admin.
        """
        request = pb.SetWorkspaceQuotaRequest(**_texts(workspace=str(workspace)))
        if size_bytes is not None:
            request.quota_bytes = whole_number(size_bytes, "the quota", range(2**63))
        return self._stub.SetWorkspaceQuota(request).workspace

    def members(self, workspace: str | int = "") -> list[pb.Member]:
        """Return the users who have a role in a workspace. Server admins need none.

        Args:
            workspace: Its name or id; by default the connection's.

        Raises:
            NotFound: There is no such workspace.
            PermissionDenied: The caller has no role in it.
        """
        request = pb.ListMembersRequest(**_texts(workspace=str(workspace)))
        return list(items(self._stub.ListMembers, request, "members"))

    def grant(self, username: str, role: str, *, workspace: str | int = "") -> None:
        """Give a user a role in a workspace, in place of any that they had.

        Args:
            role: "viewer", "editor" or "admin".
            workspace: Its name or id; by default the connection's.

        Raises:
            InvalidInput: The role is none of those.
            NotFound: There is no such user or workspace.
            PermissionDenied: The caller is not an admin of the workspace.
        """
        name = f"ROLE_{str(role).strip().upper()}"
        if name not in ("ROLE_VIEWER", "ROLE_EDITOR", "ROLE_ADMIN"):
            raise InvalidInput(f"{role!r} is not a role; choose viewer, editor or admin")
        texts = _texts(workspace=str(workspace), username=username)
        self._stub.SetMember(pb.SetMemberRequest(role=pb.Role.Value(name), **texts))

    def remove_member(self, username: str, *, workspace: str | int = "") -> None:
        """Take away a user's role in a workspace, if they have one.

        Args:
            workspace: Its name or id; by default the connection's.

        Raises:
            NotFound: There is no such user or workspace.
            PermissionDenied: The caller is not an admin of the workspace.
        """
        texts = _texts(workspace=str(workspace), username=username)
        self._stub.RemoveMember(pb.RemoveMemberRequest(**texts))

    def audit(
        self,
        *,
        workspace: str | int = "",
        user: str = "",
        action: str = "",
        target: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
    ) -> list[pb.AuditEntry]:
        """Return the entries of the audit record that match every argument, newest first.

        Args:
            workspace: A name or id. By default a server admin gets every entry, and anyone else
                those of the workspaces of which they are an admin.
            user: Who did it.
            action: Such as "role.grant", or "role" for all of that kind.
            target: How the name of what it was done to begins.
            since: The earliest time. One with no zone is local.
            until: The first time that is too late.
            limit: The most entries to return.

        Raises:
            NotFound: There is no such workspace.
            PermissionDenied: The caller is an admin of nothing, or not of that workspace.
        """
        texts = _texts(workspace=str(workspace), user=user, action=action, target=target)
        request = pb.ListAuditEntriesRequest(**texts)
        for field, moment in (request.start_time, since), (request.end_time, until):
            if isinstance(moment, datetime):
                field.FromDatetime(moment if moment.tzinfo else moment.astimezone())
            elif moment is not None:
                raise InvalidInput(f"since and until must be datetimes, not {moment!r:.80}")
        if limit is not None:
            limit = whole_number(limit, "the limit", range(2**31))
            request.page_size = min(limit, PAGE_SIZE)
        return list(islice(items(self._stub.ListAuditEntries, request, "entries"), limit))


def _texts(**fields: str | None) -> dict[str, Any]:
    """Return string fields for a request, refusing what protobuf cannot carry."""
    for name, text in fields.items():
        if text is not None:
            utf8(text, f"the {name.replace('_', ' ')}")
    return fields
