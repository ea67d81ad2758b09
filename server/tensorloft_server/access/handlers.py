"""`AccessService`."""

import grpc

from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.access.service import Access


class AccessHandlers:
    def __init__(self, access: Access) -> None:
        self._access = access

    def CreateWorkspace(
        self, request: pb.CreateWorkspaceRequest, context: grpc.ServicerContext
    ) -> pb.CreateWorkspaceResponse:
        made = self._access.create_workspace(current_caller(), request.name)
        return pb.CreateWorkspaceResponse(workspace=pb.Workspace(id=made, name=request.name))


def services(access: Access) -> list[RpcService]:
    return [RpcService(pb.DESCRIPTOR.services_by_name["AccessService"], AccessHandlers(access))]
