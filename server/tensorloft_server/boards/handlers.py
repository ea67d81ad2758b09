"""`TensorboardService`."""

from collections.abc import Iterator, Sequence
from typing import Final

import grpc

from tensorloft._core.errors import InvalidInput
from tensorloft.proto.v1 import tensorboards_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.access.handlers import timestamp
from tensorloft_server.boards import provider
from tensorloft_server.boards.launch import Launch
from tensorloft_server.boards.listing import BoardFilter, Order, SortKey
from tensorloft_server.boards.records import Board, LogLine
from tensorloft_server.boards.service import Boards
from tensorloft_server.boards.shares import Share
from tensorloft_server.boards.wire import encode_board
from tensorloft_server.runs import embedding_handlers
from tensorloft_server.runtime.feeds import Wait, map_news

_SORT_KEYS: Final = {
    pb.ListTensorboardsRequest.SORT_BY_UNSPECIFIED: SortKey.START_TIME,
    pb.ListTensorboardsRequest.SORT_BY_START_TIME: SortKey.START_TIME,
    pb.ListTensorboardsRequest.SORT_BY_DESCRIPTION: SortKey.DESCRIPTION,
    pb.ListTensorboardsRequest.SORT_BY_ID: SortKey.ID,
}


class BoardHandlers:
    """Decodes the RPCs of `TensorboardService`, whose rules are in `Boards`."""

    def __init__(self, boards: Boards) -> None:
        self._boards = boards

    def LaunchTensorboard(
        self, request: pb.LaunchTensorboardRequest, context: grpc.ServicerContext
    ) -> pb.LaunchTensorboardResponse:
        launch = Launch(
            experiment_ids=request.experiment_ids,
            trial_ids=request.trial_ids,
            pool=request.resource_pool,
            description=request.description,
            idle_timeout_s=request.idle_timeout_s if request.HasField("idle_timeout_s") else None,
            priority=request.priority if request.HasField("priority") else None,
            arguments=request.tensorboard_args,
            request_id=request.request_id,
        )
        board = self._boards.launch(current_caller(), launch, request.wait)
        return pb.LaunchTensorboardResponse(tensorboard=encode_board(board))

    def GetTensorboard(
        self, request: pb.GetTensorboardRequest, context: grpc.ServicerContext
    ) -> pb.GetTensorboardResponse:
        board = self._boards.get(current_caller(), request.tensorboard_id, request.wait)
        return pb.GetTensorboardResponse(
            tensorboard=encode_board(board),
            config=pb.TensorboardConfig(
                idle_timeout_s=board.idle_timeout_s,
                priority=board.priority,
                tensorboard_args=board.arguments,
            ),
            end_time=timestamp(board.ended_us),
        )

    def ListTensorboards(
        self, request: pb.ListTensorboardsRequest, context: grpc.ServicerContext
    ) -> pb.ListTensorboardsResponse:
        if request.sort_by not in _SORT_KEYS:
            raise InvalidInput(f"sort_by is {request.sort_by}; pass one of the values of SortBy")
        wanted = BoardFilter(
            workspace_ids=request.workspace_ids,
            all_workspaces=request.all_workspaces,
            users=request.users,
            user_ids=request.user_ids,
            states=request.states,
            experiment_ids=request.experiment_ids,
            id_prefix=request.id_prefix,
        )
        order = Order(_SORT_KEYS[request.sort_by], request.descending)
        found, token = self._boards.list(
            current_caller(), wanted, order, request.page_size, request.page_token
        )
        return pb.ListTensorboardsResponse(
            tensorboards=map(encode_board, found), next_page_token=token
        )

    def KillTensorboard(
        self, request: pb.KillTensorboardRequest, context: grpc.ServicerContext
    ) -> pb.KillTensorboardResponse:
        board = self._boards.kill(current_caller(), request.tensorboard_id)
        return pb.KillTensorboardResponse(tensorboard=encode_board(board))

    def SetTensorboardPriority(
        self, request: pb.SetTensorboardPriorityRequest, context: grpc.ServicerContext
    ) -> pb.SetTensorboardPriorityResponse:
        caller = current_caller()
        board = self._boards.set_priority(caller, request.tensorboard_id, request.priority)
        return pb.SetTensorboardPriorityResponse(tensorboard=encode_board(board))

    def WatchTensorboards(
        self, request: pb.WatchTensorboardsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.WatchTensorboardsResponse | Wait]:
        changes = self._boards.watch(current_caller(), request.tensorboard_id, request.cursor)
        return map_news(_encode_changes, changes)

    def ReadTensorboardLogs(
        self, request: pb.ReadTensorboardLogsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ReadTensorboardLogsResponse | Wait]:
        batches = self._boards.log_stream(
            current_caller(), request.tensorboard_id, request.follow, request.tail, request.after_id
        )
        return map_news(_encode_lines, batches)

    def CreateTensorboardLink(
        self, request: pb.CreateTensorboardLinkRequest, context: grpc.ServicerContext
    ) -> pb.CreateTensorboardLinkResponse:
        url = self._boards.login_link(current_caller(), request.tensorboard_id)
        return pb.CreateTensorboardLinkResponse(url=url)

    def CreateShareLink(
        self, request: pb.CreateShareLinkRequest, context: grpc.ServicerContext
    ) -> pb.CreateShareLinkResponse:
        expires_in_s = request.expires_in_s if request.HasField("expires_in_s") else None
        share = self._boards.shares.create(
            current_caller(),
            request.tensorboard_id,
            expires_in_s,
            request.request_id,
            request.weights,
        )
        return pb.CreateShareLinkResponse(share_link=_encode_share(share))

    def ListShareLinks(
        self, request: pb.ListShareLinksRequest, context: grpc.ServicerContext
    ) -> pb.ListShareLinksResponse:
        found, token = self._boards.shares.list(
            current_caller(), request.tensorboard_id, request.page_size, request.page_token
        )
        return pb.ListShareLinksResponse(
            share_links=map(_encode_share, found), next_page_token=token
        )

    def RevokeShareLink(
        self, request: pb.RevokeShareLinkRequest, context: grpc.ServicerContext
    ) -> pb.RevokeShareLinkResponse:
        self._boards.shares.revoke(current_caller(), request.tensorboard_id, request.share_link_id)
        return pb.RevokeShareLinkResponse()


def _encode_changes(changes: tuple[Sequence[Board], str]) -> pb.WatchTensorboardsResponse:
    changed, cursor = changes
    return pb.WatchTensorboardsResponse(tensorboards=map(encode_board, changed), cursor=cursor)


def _encode_lines(lines: list[LogLine]) -> pb.ReadTensorboardLogsResponse:
    return pb.ReadTensorboardLogsResponse(lines=map(_encode_line, lines))


def _encode_line(line: LogLine) -> pb.TensorboardLogLine:
    time = timestamp(line.time_us)
    return pb.TensorboardLogLine(
        id=line.id, time=time, level=line.level, source=line.source, text=line.text
    )


def _encode_share(share: Share) -> pb.ShareLink:
    return pb.ShareLink(
        id=share.id,
        tensorboard_id=share.board_id,
        url=share.url,
        username=share.username,
        create_time=timestamp(share.created_us),
        expire_time=timestamp(share.expires_us),
        weights=share.weights,
    )


def services(boards: Boards) -> list[RpcService]:
    descriptor = pb.DESCRIPTOR.services_by_name["TensorboardService"]
    watches = "WatchTensorboards", "ReadTensorboardLogs"
    return [
        RpcService(descriptor, BoardHandlers(boards), watches=watches),
        provider.service(boards),
        embedding_handlers.service(boards.embeddings),
    ]
