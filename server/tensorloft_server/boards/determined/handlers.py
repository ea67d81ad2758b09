"""`determined.api.v1.Determined`."""

from collections.abc import Iterator

import grpc

from tensorloft.proto.determined.api.v1 import api_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.access.service import Access
from tensorloft_server.boards.determined.service import Determined
from tensorloft_server.boards.service import Boards
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.feeds import Wait


class DeterminedHandlers:
    """Passes Determined's RPCs to `Determined`, with their caller."""

    def __init__(self, determined: Determined) -> None:
        self._determined = determined

    def GetTensorboards(
        self, request: pb.GetTensorboardsRequest, context: grpc.ServicerContext
    ) -> pb.GetTensorboardsResponse:
        return self._determined.tensorboards(current_caller(), request)

    def GetTensorboard(
        self, request: pb.GetTensorboardRequest, context: grpc.ServicerContext
    ) -> pb.GetTensorboardResponse:
        return self._determined.tensorboard(current_caller(), request)

    def LaunchTensorboard(
        self, request: pb.LaunchTensorboardRequest, context: grpc.ServicerContext
    ) -> pb.LaunchTensorboardResponse:
        return self._determined.launch(current_caller(), request)

    def KillTensorboard(
        self, request: pb.KillTensorboardRequest, context: grpc.ServicerContext
    ) -> pb.KillTensorboardResponse:
        return self._determined.kill(current_caller(), request)

    def SetTensorboardPriority(
        self, request: pb.SetTensorboardPriorityRequest, context: grpc.ServicerContext
    ) -> pb.SetTensorboardPriorityResponse:
        return self._determined.set_priority(current_caller(), request)

    def Login(self, request: pb.LoginRequest, context: grpc.ServicerContext) -> pb.LoginResponse:
        return self._determined.login(request)

    def Logout(self, request: pb.LogoutRequest, context: grpc.ServicerContext) -> pb.LogoutResponse:
        return self._determined.logout(current_caller(), request)

    def CurrentUser(
        self, request: pb.CurrentUserRequest, context: grpc.ServicerContext
    ) -> pb.CurrentUserResponse:
        return pb.CurrentUserResponse(
            user=self._determined.me(current_caller(), pb.GetMeRequest()).user
        )

    def GetMe(self, request: pb.GetMeRequest, context: grpc.ServicerContext) -> pb.GetMeResponse:
        return self._determined.me(current_caller(), request)

    def GetMaster(
        self, request: pb.GetMasterRequest, context: grpc.ServicerContext
    ) -> pb.GetMasterResponse:
        return self._determined.master()

    def GetTask(
        self, request: pb.GetTaskRequest, context: grpc.ServicerContext
    ) -> pb.GetTaskResponse:
        return self._determined.task(current_caller(), request)

    def TaskLogs(
        self, request: pb.TaskLogsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.TaskLogsResponse | Wait]:
        return self._determined.task_log_stream(current_caller(), request)

    def GetWorkspaces(
        self, request: pb.GetWorkspacesRequest, context: grpc.ServicerContext
    ) -> pb.GetWorkspacesResponse:
        return self._determined.workspaces(current_caller(), request)

    def GetWorkspace(
        self, request: pb.GetWorkspaceRequest, context: grpc.ServicerContext
    ) -> pb.GetWorkspaceResponse:
        return self._determined.workspace(current_caller(), request)


def services(runtime: Runtime, access: Access, runs: Runs, boards: Boards) -> list[RpcService]:
    determined = Determined(runtime, access, runs, boards)
    return [
        RpcService(
            pb.DESCRIPTOR.services_by_name["Determined"],
            DeterminedHandlers(determined),
            public=("Login", "GetMaster"),
            watches=("TaskLogs",),
            authenticate=determined.authenticate,
        )
    ]
