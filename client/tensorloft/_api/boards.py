"""`loft.boards`."""

from __future__ import annotations

import builtins
import shlex
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from tensorloft._api import board_arguments
from tensorloft._api.board_arguments import checked
from tensorloft._core.errors import Conflict, InvalidInput, Unavailable
from tensorloft._transport.connection import Connection, new_request_id
from tensorloft._transport.paging import PAGE_SIZE, items
from tensorloft.proto.determined.task.v1.task_pb2 import STATE_RUNNING, STATE_TERMINATED
from tensorloft.proto.determined.tensorboard.v1.tensorboard_pb2 import Tensorboard
from tensorloft.proto.v1 import tensorboards_pb2 as pb
from tensorloft.proto.v1.tensorboards_pb2_grpc import TensorboardServiceStub

T = TypeVar("T")


class Boards:
    """Launches, lists and stops TensorBoards. Get it as `loft.boards`.

    Methods return `determined.tensorboard.v1.Tensorboard` records. A `board_id` is the full `.id`
    of a record. A method raises `NotFound` unless the caller has a role in that board's workspace.
    """

    def __init__(self, connection: Connection) -> None:
        self._stub = connection.stub(TensorboardServiceStub)

    def launch(
        self,
        experiment_ids: Iterable[int] = (),
        trial_ids: Iterable[int] = (),
        pool: str = "shared",
        idle_timeout_s: float | None = None,
        *,
        description: str = "",
        priority: int | None = None,
        tensorboard_args: Iterable[str] | str = (),
        wait: bool = True,
    ) -> Tensorboard:
        """Launch a board that shows whole experiments, single trials, or both.

        Args:
            experiment_ids: The board shows all trials of these experiments, including trials that
                are created later.
            trial_ids: Further trials to show.
            pool: "shared", "process" or "kubernetes".
            idle_timeout_s: The board ends after this long without a request. None uses the pool's
                default, and 0 turns the timeout off.
            description: The default is the names of the experiments and trials that are shown.
            priority: The board's place in the queue when the pool is full, from 1 (first) to 99.
                The default is 42.
            tensorboard_args: Flags for TensorBoard: `--samples_per_plugin` and `--window_title`.
                The shared pool does not accept them.
            wait: Return once the board answers, however long it is queued.

        Raises:
            InvalidInput: There is nothing to show, or the pool or an argument is not allowed.
            NotFound: An experiment or a trial is not in this workspace.
            PermissionDenied: The caller is not an editor of the workspace.
            QuotaExceeded: The caller has as many live boards as the server allows.
            Conflict: The board ended before it answered. The message gives the cause.
        """
        with checked("the launch"):
            if isinstance(tensorboard_args, str):
                tensorboard_args = shlex.split(tensorboard_args)
            request = pb.LaunchTensorboardRequest(
                experiment_ids=board_arguments.ids(experiment_ids, "experiment"),
                trial_ids=board_arguments.ids(trial_ids, "trial"),
                resource_pool=pool,
                description=description,
                idle_timeout_s=idle_timeout_s,
                priority=priority,
                tensorboard_args=tensorboard_args,
                request_id=new_request_id(),
            )
        board = self._stub.LaunchTensorboard(request).tensorboard
        return self.wait(board.id) if wait and board.state != STATE_RUNNING else board

    def wait(self, board_id: str) -> Tensorboard:
        """Wait until the board answers, with no time limit, and return its record.

        Raises:
            Conflict: The board has ended. The message gives the cause.
        """
        request = pb.GetTensorboardRequest(tensorboard_id=_id(board_id), wait=True)
        while (board := self._stub.GetTensorboard(request).tensorboard).state != STATE_RUNNING:
            if board.state == STATE_TERMINATED:
                raise Conflict(f"board {board.id} has ended ({board.exit_status})")
        return board

    def get(self, board_id: str) -> Tensorboard:
        """Return a board's current record, whether it is live or has ended."""
        return self._details(board_id).tensorboard

    def list(
        self,
        *,
        users: Iterable[str] = (),
        states: Iterable[str | int] = (),
        experiment_ids: Iterable[int] = (),
        workspace_ids: Iterable[int] = (),
        all_workspaces: bool = False,
        id_prefix: str = "",
        sort_by: str = "start_time",
        descending: bool = False,
        limit: int | None = None,
    ) -> builtins.list[Tensorboard]:
        """Return the boards that match every filter, including boards that have ended.

        A board matches a filter if it matches any of the filter's values.

        Args:
            users: Names of owners.
            states: Names such as "running", the enum's numbers, or "live" for every board that has
                not ended.
            experiment_ids: The board shows that experiment, or some of its trials.
            workspace_ids: Search these workspaces instead of this connection's workspace.
            all_workspaces: Every workspace in which the caller has a role.
            id_prefix: What the board's id begins with.
            sort_by: "start_time", "description" or "id".
            descending: Reverse that order.
            limit: Return at most this many boards. None returns all of them.

        Raises:
            InvalidInput: A state or the sort key is unknown, or the limit is negative.
            PermissionDenied: The caller has no role in a workspace that is asked for.
        """
        with checked("the listing"):
            if limit is not None and limit < 0:
                raise InvalidInput(f"the limit is {limit}; pass 0 or more, or None for no limit")
            request = pb.ListTensorboardsRequest(
                users=board_arguments.as_list(users),
                states=board_arguments.states(states),
                experiment_ids=board_arguments.ids(experiment_ids, "experiment"),
                workspace_ids=board_arguments.ids(workspace_ids, "workspace"),
                all_workspaces=all_workspaces,
                id_prefix=id_prefix,
                sort_by=board_arguments.sort_key(sort_by),
                descending=descending,
                page_size=min(limit or PAGE_SIZE, PAGE_SIZE),
            )
        return list(islice(items(self._stub.ListTensorboards, request, "tensorboards"), limit))

    def kill(self, board_id: str) -> Tensorboard:
        """End a board, if it has not ended yet, and return its record.

        The record and the log are kept. A board that had ended because it was idle can no longer be
        woken.

        Raises:
            PermissionDenied: The caller is neither the board's owner nor an admin of its workspace.
        """
        request = pb.KillTensorboardRequest(tensorboard_id=_id(board_id))
        return self._stub.KillTensorboard(request).tensorboard

    def set_priority(self, board_id: str, priority: int) -> Tensorboard:
        """Move a board in its pool's queue, and return its record.

        Args:
            priority: From 1 (first) to 99 (last).

        Raises:
            InvalidInput: The priority is outside that range.
            PermissionDenied: The caller is neither the board's owner nor an admin of its workspace.
            Conflict: The board has ended.
        """
        with checked("the priority"):
            request = pb.SetTensorboardPriorityRequest(
                tensorboard_id=_id(board_id), priority=priority
            )
        return self._stub.SetTensorboardPriority(request).tensorboard

    def url(self, board_id: str) -> str:
        """Return a short-lived link that logs a browser in as you, once, and opens the board."""
        return self._stub.CreateTensorboardLink(
            pb.CreateTensorboardLinkRequest(tensorboard_id=_id(board_id))
        ).url

    def logs(
        self, board_id: str, *, follow: bool = False, tail: int = 0
    ) -> Iterator[pb.TensorboardLogLine]:
        """Yield the lines of a board's log, oldest first.

        Args:
            follow: Wait for further lines until the board ends.
            tail: Begin this many lines from the end. With 0, begin at the first line.

        Raises:
            InvalidInput: `tail` is negative.
        """
        with checked("the tail"):
            request = pb.ReadTensorboardLogsRequest(
                tensorboard_id=_id(board_id), follow=follow, tail=tail
            )

        def lines() -> Iterator[pb.TensorboardLogLine]:
            for response in _reconnecting(lambda: self._stub.ReadTensorboardLogs(request)):
                if response.lines:
                    request.after_id, request.tail = response.lines[-1].id, 0
                yield from response.lines

        return lines()

    def watch(self, board_id: str | None = None) -> Iterator[Tensorboard]:
        """Yield the workspace's live boards, and then yield a board whenever its state changes.

        Every change after this call returns is delivered, even if the connection is lost and
        restored.

        Args:
            board_id: Watch only this board, and stop when it has ended. With None, the iterator
                never ends.
        """
        request = pb.WatchTensorboardsRequest(tensorboard_id=_id(board_id) if board_id else "")
        responses = _reconnecting(lambda: self._stub.WatchTensorboards(request))

        def boards(response: pb.WatchTensorboardsResponse) -> Iterator[Tensorboard]:
            while True:
                request.cursor = response.cursor
                for board in response.tensorboards:
                    yield board
                    if board_id and board.state == STATE_TERMINATED:
                        return
                response = next(responses)

        return boards(next(responses))

    def share(
        self, board_id: str, expires_in_s: float | None = None, *, weights: bool = False
    ) -> pb.ShareLink:
        """Create a link (`.url`) that lets anyone who has it see this board, and nothing else.

        Args:
            expires_in_s: How long the link is valid: seven days by default, and at most a year.
            weights: Also show checkpoints' norms and histograms, and the projector, whose matrices
                the link's holders can then download.

        Raises:
            InvalidInput: `expires_in_s` is not positive, or is over a year.
            PermissionDenied: The caller is neither the board's owner nor an admin of its workspace.
            Conflict: The board has ended for a reason other than being idle.
        """
        with checked("the link"):
            request = pb.CreateShareLinkRequest(
                tensorboard_id=_id(board_id),
                expires_in_s=expires_in_s,
                request_id=new_request_id(),
                weights=weights,
            )
        return self._stub.CreateShareLink(request).share_link

    def shares(self, board_id: str) -> builtins.list[pb.ShareLink]:
        """Return the board's unexpired share links, oldest first.

        Raises:
            PermissionDenied: The caller is neither the board's owner nor an admin of its workspace.
        """
        request = pb.ListShareLinksRequest(tensorboard_id=_id(board_id))
        return list(items(self._stub.ListShareLinks, request, "share_links"))

    def unshare(self, board_id: str, share_id: str) -> None:
        """Revoke one of the board's share links.

        Args:
            share_id: The `.id` of the link.

        Raises:
            NotFound: The board has no such link.
            PermissionDenied: The caller is neither the board's owner nor an admin of its workspace.
        """
        self._stub.RevokeShareLink(
            pb.RevokeShareLinkRequest(tensorboard_id=_id(board_id), share_link_id=_id(share_id))
        )

    def _details(self, board_id: str) -> pb.GetTensorboardResponse:
        return self._stub.GetTensorboard(pb.GetTensorboardRequest(tensorboard_id=_id(board_id)))


def _id(value: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(
            f"an id must be a string, not {type(value).__name__}; pass the record's `.id`"
        )
    return value.encode(errors="replace").decode()


def _reconnecting(call: Callable[[], Iterable[T]]) -> Iterator[T]:
    """Yield a stream's responses, calling again when one that had begun breaks."""
    while True:
        begun = False
        try:
            for response in call():
                begun = True
                yield response
            return
        except Unavailable:
            if not begun:
                raise
