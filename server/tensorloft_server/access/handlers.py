"""`AccessService`."""

from urllib.parse import unquote

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from tensorloft._core.errors import InvalidInput
from tensorloft._core.version import VERSION
from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft_server.access.audit_log import AuditEntry, AuditFilter
from tensorloft_server.access.caller import Role
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.access.service import Access
from tensorloft_server.access.tokens import Token
from tensorloft_server.access.users import User
from tensorloft_server.access.workspaces import Member, Workspace


class AccessHandlers:
    """Decodes the RPCs of `AccessService`, whose rules are in `Access`."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._users = access.users
        self._tokens = access.tokens
        self._workspaces = access.workspaces

    def GetServerVersion(
        self, request: pb.GetServerVersionRequest, context: grpc.ServicerContext
    ) -> pb.GetServerVersionResponse:
        return pb.GetServerVersionResponse(
            version=VERSION,
            store_id=self._access.store_id,
            single_sign_on=bool(self._access.sign_on),
        )

    def Login(self, request: pb.LoginRequest, context: grpc.ServicerContext) -> pb.LoginResponse:
        login = self._access.login(request.username, request.password, "tensorloft login")
        return pb.LoginResponse(
            token=login.token,
            user=_encode_user(login.user),
            expire_time=timestamp(login.expires_us),
        )

    def BeginSignOn(
        self, request: pb.BeginSignOnRequest, context: grpc.ServicerContext
    ) -> pb.BeginSignOnResponse:
        sign_on = self._access.require_sign_on()
        address = unquote(context.peer()).partition(":")[2].rpartition(":")[0]  # ipv4:HOST:PORT
        code, secret = sign_on.terminals.begin(request.host, address)
        return pb.BeginSignOnResponse(url=sign_on.terminal_url, code=code, secret=secret)

    def PollSignOn(
        self, request: pb.PollSignOnRequest, context: grpc.ServicerContext
    ) -> pb.PollSignOnResponse:
        login = self._access.require_sign_on().login_terminal(request.secret)
        return pb.PollSignOnResponse(token=login.token if login else "")

    def Logout(self, request: pb.LogoutRequest, context: grpc.ServicerContext) -> pb.LogoutResponse:
        self._access.logout(current_caller())
        return pb.LogoutResponse()

    def GetCurrentUser(
        self, request: pb.GetCurrentUserRequest, context: grpc.ServicerContext
    ) -> pb.GetCurrentUserResponse:
        return pb.GetCurrentUserResponse(user=_encode_user(self._users.me(current_caller())))

    def CreateLoginLink(
        self, request: pb.CreateLoginLinkRequest, context: grpc.ServicerContext
    ) -> pb.CreateLoginLinkResponse:
        url = self._access.login_link(current_caller(), request.path or "/")
        return pb.CreateLoginLinkResponse(url=url)

    def CreateUser(
        self, request: pb.CreateUserRequest, context: grpc.ServicerContext
    ) -> pb.CreateUserResponse:
        user = self._users.create(
            current_caller(),
            request.name,
            password=request.password if request.HasField("password") else None,
            display_name=request.display_name,
            is_admin=request.admin,
            request_id=request.request_id,
        )
        return pb.CreateUserResponse(user=_encode_user(user))

    def ListUsers(
        self, request: pb.ListUsersRequest, context: grpc.ServicerContext
    ) -> pb.ListUsersResponse:
        users, token = self._users.page(current_caller(), request.page_size, request.page_token)
        return pb.ListUsersResponse(users=map(_encode_user, users), next_page_token=token)

    def UpdateUser(
        self, request: pb.UpdateUserRequest, context: grpc.ServicerContext
    ) -> pb.UpdateUserResponse:
        user = self._users.update(
            current_caller(),
            request.username,
            display_name=request.display_name if request.HasField("display_name") else None,
            is_admin=request.admin if request.HasField("admin") else None,
            active=request.active if request.HasField("active") else None,
        )
        return pb.UpdateUserResponse(user=_encode_user(user))

    def LinkUser(
        self, request: pb.LinkUserRequest, context: grpc.ServicerContext
    ) -> pb.LinkUserResponse:
        user = self._access.link_user(current_caller(), request.username, request.subject)
        return pb.LinkUserResponse(user=_encode_user(user))

    def SetPassword(
        self, request: pb.SetPasswordRequest, context: grpc.ServicerContext
    ) -> pb.SetPasswordResponse:
        self._users.set_password(
            current_caller(), request.username, request.password, request.current_password
        )
        return pb.SetPasswordResponse()

    def CreateToken(
        self, request: pb.CreateTokenRequest, context: grpc.ServicerContext
    ) -> pb.CreateTokenResponse:
        lifetime_s = request.lifetime_s if request.HasField("lifetime_s") else None
        issued = self._tokens.create(
            current_caller(), request.username, request.description, lifetime_s, request.request_id
        )
        return pb.CreateTokenResponse(token=_encode_token(issued.token), secret=issued.secret)

    def ListTokens(
        self, request: pb.ListTokensRequest, context: grpc.ServicerContext
    ) -> pb.ListTokensResponse:
        tokens, token = self._tokens.page(
            current_caller(),
            request.username,
            request.page_size,
            request.page_token,
            request.everyone,
        )
        return pb.ListTokensResponse(tokens=map(_encode_token, tokens), next_page_token=token)

    def RevokeToken(
        self, request: pb.RevokeTokenRequest, context: grpc.ServicerContext
    ) -> pb.RevokeTokenResponse:
        self._tokens.revoke(current_caller(), request.token_id)
        return pb.RevokeTokenResponse()

    def CreateWorkspace(
        self, request: pb.CreateWorkspaceRequest, context: grpc.ServicerContext
    ) -> pb.CreateWorkspaceResponse:
        made = self._workspaces.create(current_caller(), request.name, request.request_id)
        return pb.CreateWorkspaceResponse(workspace=_encode_workspace(made))

    def ListWorkspaces(
        self, request: pb.ListWorkspacesRequest, context: grpc.ServicerContext
    ) -> pb.ListWorkspacesResponse:
        found, token = self._workspaces.page(
            current_caller(), request.page_size, request.page_token
        )
        return pb.ListWorkspacesResponse(
            workspaces=map(_encode_workspace, found), next_page_token=token
        )

    def RenameWorkspace(
        self, request: pb.RenameWorkspaceRequest, context: grpc.ServicerContext
    ) -> pb.RenameWorkspaceResponse:
        renamed = self._workspaces.rename(current_caller(), request.workspace, request.name)
        return pb.RenameWorkspaceResponse(workspace=_encode_workspace(renamed))

    def SetWorkspaceQuota(
        self, request: pb.SetWorkspaceQuotaRequest, context: grpc.ServicerContext
    ) -> pb.SetWorkspaceQuotaResponse:
        size_bytes = request.quota_bytes if request.HasField("quota_bytes") else None
        limited = self._workspaces.set_quota(current_caller(), request.workspace, size_bytes)
        return pb.SetWorkspaceQuotaResponse(workspace=_encode_workspace(limited))

    def SetMember(
        self, request: pb.SetMemberRequest, context: grpc.ServicerContext
    ) -> pb.SetMemberResponse:
        role = _decode_role(request.role)
        self._workspaces.set_role(current_caller(), request.workspace, request.username, role)
        return pb.SetMemberResponse()

    def RemoveMember(
        self, request: pb.RemoveMemberRequest, context: grpc.ServicerContext
    ) -> pb.RemoveMemberResponse:
        self._workspaces.set_role(current_caller(), request.workspace, request.username, None)
        return pb.RemoveMemberResponse()

    def ListMembers(
        self, request: pb.ListMembersRequest, context: grpc.ServicerContext
    ) -> pb.ListMembersResponse:
        members, token = self._workspaces.members(
            current_caller(), request.workspace, request.page_size, request.page_token
        )
        return pb.ListMembersResponse(members=map(_encode_member, members), next_page_token=token)

    def ListAuditEntries(
        self, request: pb.ListAuditEntriesRequest, context: grpc.ServicerContext
    ) -> pb.ListAuditEntriesResponse:
        wanted = AuditFilter(
            request.workspace,
            request.user,
            request.action,
            request.target,
            _decode_time(request.start_time) if request.HasField("start_time") else None,
            _decode_time(request.end_time) if request.HasField("end_time") else None,
        )
        entries, token = self._access.audit.page(
            current_caller(), wanted, request.page_size, request.page_token
        )
        return pb.ListAuditEntriesResponse(
            entries=map(_encode_entry, entries), next_page_token=token
        )


def services(access: Access) -> list[RpcService]:
    descriptor = pb.DESCRIPTOR.services_by_name["AccessService"]
    public = "GetServerVersion", "Login", "BeginSignOn", "PollSignOn"
    return [RpcService(descriptor, AccessHandlers(access), public=public)]


def timestamp(time_us: int | None) -> Timestamp | None:
    if time_us is None:
        return None
    return Timestamp(seconds=time_us // 10**6, nanos=time_us % 10**6 * 1000)


def _decode_time(time: Timestamp) -> int:
    if abs(time.seconds) > 10**12:
        raise InvalidInput(f"the time {time.seconds} is out of range; pass seconds since 1970")
    return time.seconds * 10**6 + time.nanos // 1000


def _decode_role(number: int) -> Role:
    if number not in list(Role):
        raise InvalidInput("the role is missing or unknown; choose viewer, editor or admin")
    return Role(number)


def _encode_user(user: User) -> pb.User:
    return pb.User(
        id=user.id,
        name=user.name,
        display_name=user.display_name,
        admin=user.is_admin,
        active=user.active,
        has_password=user.has_password,
        create_time=timestamp(user.created_us),
        subject=user.subject,
    )


def _encode_token(token: Token) -> pb.Token:
    return pb.Token(
        id=token.id,
        username=token.username,
        kind=pb.TokenKind.ValueType(token.kind),
        description=token.description,
        create_time=timestamp(token.created_us),
        expire_time=timestamp(token.expires_us),
    )


def _encode_workspace(workspace: Workspace) -> pb.Workspace:
    return pb.Workspace(
        id=workspace.id,
        name=workspace.name,
        role=pb.Role.ValueType(workspace.role),
        create_time=timestamp(workspace.created_us),
        quota_bytes=workspace.quota_bytes,
    )


def _encode_member(member: Member) -> pb.Member:
    return pb.Member(
        user_id=member.user_id,
        username=member.username,
        display_name=member.display_name,
        role=pb.Role.ValueType(member.role),
    )


def _encode_entry(entry: AuditEntry) -> pb.AuditEntry:
    return pb.AuditEntry(
        id=entry.id,
        time=timestamp(entry.time_us),
        user=entry.username,
        action=entry.action,
        target=entry.target,
        workspace=entry.workspace,
        details=entry.details,
    )
