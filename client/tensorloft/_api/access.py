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
    """Manages the server's users, tokens and workspaces. Get it as `loft.access`.

    Methods return messages of `tensorloft.proto.v1.access_pb2`. Names of users and workspaces are
    not case-sensitive.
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
            QuotaExceeded: Too many logins under this name have failed. The message says how long to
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
            show: Called with a URL and a code. `sign_on` then waits until the person has opened the
                URL, on any machine, and typed the code there.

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
        """Revoke this connection's token, if the token came from a login."""
        with done_if_retried(Unauthenticated):
            self._stub.Logout(pb.LogoutRequest())

    def login_link(self, path: str = "/") -> str:
        """Return a single-use URL that logs a browser in as the caller, valid for 30 minutes.

        Args:
            path: The page of the server that opens after the login.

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
        """Create a user and return the record.

        If the server has only one workspace, the user becomes an editor there. Otherwise the user
        has no role yet.

        Args:
            name: The name to log in with. It is not case-sensitive.
            password: At least 8 characters. With None, the user can authenticate only with a token.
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
        """Change the fields whose arguments are not None, and return the user.

        Args:
            username: The user to change. The default is the caller.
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
        """Link a user to a single sign-on identity, and return the user.

        Args:
            subject: The provider's `sub` claim, or None to unlink the user. If this replaces or
                removes a subject, the user's logins end, and the user loses the access that came
                from that subject's groups.

        Raises:
            Conflict: The server has no single sign-on.
            NotFound: There is no such user.
            PermissionDenied: The caller is not a server admin.
        """
        request = pb.LinkUserRequest(**_texts(username=username, subject=subject))
        return self._stub.LinkUser(request).user

    def set_password(self, password: str, *, username: str = "", current: str = "") -> None:
        """Replace a user's password, and end all their logins except this connection's.

        Args:
            password: The new password.
            username: The user whose password changes. The default is the caller.
            current: The old password, if there is one. Server admins can leave it out.

        Raises:
            InvalidInput: The new password has fewer than 8 characters.
            NotFound: There is no such user.
            PermissionDenied: The caller is not a server admin, and `current` is wrong or the
                password is someone else's.
            QuotaExceeded: Too many wrong passwords have been tried. The message says how long to
                wait.
        """
        texts = _texts(username=username, password=password, current_password=current)
        self._stub.SetPassword(pb.SetPasswordRequest(**texts))

    def create_token(
        self, description: str = "", *, username: str = "", lifetime_s: float | None = None
    ) -> pb.CreateTokenResponse:
        """Create a token, and return its record as `.token` and its secret as `.secret`.

        The secret cannot be shown again.

        Args:
            description: What the token is for. Listings show this text.
            username: The user who owns the token. The default is the caller.
            lifetime_s: How long the token is valid, up to 100 years. With None it is valid until it
                is revoked, or for the server's `--oidc-token-days` if the user logs in by single
                sign-on.

        Raises:
            NotFound: There is no such user.
            PermissionDenied: The user is someone else, and the caller is not a server admin.
            Conflict: The user is disabled.
        """
        texts = _texts(username=username, description=description)
        request = pb.CreateTokenRequest(lifetime_s=lifetime_s, request_id=new_request_id(), **texts)
        return self._stub.CreateToken(request)

    def tokens(self, username: str = "", *, everyone: bool = False) -> list[pb.Token]:
        """Return the records of the valid tokens, including logins, oldest first.

        Args:
            username: The user whose tokens to list. The default is the caller.
            everyone: List the tokens of every user instead.

        Raises:
            NotFound: There is no such user.
            PermissionDenied: The tokens are someone else's, and the caller is not a server admin.
        """
        request = pb.ListTokensRequest(everyone=everyone, **_texts(username=username))
        return list(items(self._stub.ListTokens, request, "tokens"))

    def revoke_token(self, token_id: int) -> None:
        """Revoke a token. It stops working at once.

        Args:
            token_id: The `.id` of the token's record.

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
        """Rename a workspace. Its id does not change.

        Args:
            name: The new name.
            workspace: The workspace's name or id. The default is the connection's workspace.

        Raises:
            InvalidInput: The name is empty, too long or a number.
            AlreadyExists: The name is taken.
            NotFound: There is no such workspace.
            PermissionDenied: The caller is not an admin of the workspace.
        """
        request = pb.RenameWorkspaceRequest(**_texts(workspace=str(workspace), name=name))
        return self._stub.RenameWorkspace(request).workspace

    def set_quota(self, size_bytes: int | None, *, workspace: str | int = "") -> pb.Workspace:
        """Limit how much a workspace may store, and return the workspace.

        Args:
            size_bytes: The quota, or None to remove the quota.
            workspace: The workspace's name or id. The default is the connection's workspace.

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
        """Return the users who have a role in a workspace. Server admins do not need a role.

        Args:
            workspace: The workspace's name or id. The default is the connection's workspace.

        Raises:
            NotFound: There is no such workspace.
            PermissionDenied: The caller has no role in it.
        """
        request = pb.ListMembersRequest(**_texts(workspace=str(workspace)))
        return list(items(self._stub.ListMembers, request, "members"))

    def grant(self, username: str, role: str, *, workspace: str | int = "") -> None:
        """Give a user a role in a workspace, replacing any role that they had there.

        Args:
            role: "viewer", "editor" or "admin".
            workspace: The workspace's name or id. The default is the connection's workspace.

        Raises:
            InvalidInput: `role` is not one of these three.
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
            workspace: The workspace's name or id. The default is the connection's workspace.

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
            workspace: A name or id. By default a server admin gets every entry, and other users get
                the entries of the workspaces that they administer.
            user: The user who performed the action.
            action: An action such as "role.grant", or a group of actions such as "role".
            target: A prefix of the name of the object that was acted on.
            since: Return entries from this time on. A time without a zone is local time.
            until: Return only entries from before this time.
            limit: The maximum number of entries to return.

        Raises:
            NotFound: There is no such workspace.
            PermissionDenied: The caller is not an admin of any workspace, or not of `workspace`.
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
