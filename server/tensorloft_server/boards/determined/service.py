"""Determined's calls in terms of our own domains, for gRPC and the JSON gateway alike."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Final

from tensorloft._core.errors import InvalidInput, NotFound, PermissionDenied, Unauthenticated
from tensorloft.proto.determined.api.v1 import api_pb2 as pb
from tensorloft.proto.determined.user.v1 import user_pb2
from tensorloft.proto.determined.workspace.v1 import workspace_pb2
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.service import Access
from tensorloft_server.access.users import User
from tensorloft_server.access.workspaces import Workspace
from tensorloft_server.boards.determined import tasks
from tensorloft_server.boards.determined.config import decode_config, encode_config
from tensorloft_server.boards.listing import BoardFilter, Order, SortKey
from tensorloft_server.boards.records import SHARED_POOL
from tensorloft_server.boards.service import Boards
from tensorloft_server.boards.wire import encode_board
from tensorloft_server.runs.service import Experiment, Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.feeds import Wait, polled
from tensorloft_server.storage.schema import now_us

# `det` warns on every command if the server names any release but its own.
_RELEASE: Final = "0.38.1"
# `det` asks for the whole list at once, so ended boards must leave it.
_LISTED_AFTER_END_US: Final = 24 * 3600 * 10**6
_SORT_KEYS: Final[Mapping[int, SortKey]] = {
    pb.GetTensorboardsRequest.SORT_BY_DESCRIPTION: SortKey.DESCRIPTION,
    pb.GetTensorboardsRequest.SORT_BY_START_TIME: SortKey.START_TIME,
    pb.GetTensorboardsRequest.SORT_BY_WORKSPACE_ID: SortKey.WORKSPACE,
}


class Determined:
    """Answers Determined's requests from the access, runs and boards domains.

    Messages in and out. Failures that scripts may match on are worded as Determined's are.
    """

    def __init__(self, runtime: Runtime, access: Access, runs: Runs, boards: Boards) -> None:
        self._runtime = runtime
        self._access = access
        self._runs = runs
        self._boards = boards

    def authenticate(self, token: str | None) -> Caller:
        try:
            return self._access.authenticate(token)
        except Unauthenticated:
            raise Unauthenticated("invalid credentials" if token else "token missing") from None

    def master(self) -> pb.GetMasterResponse:
        return pb.GetMasterResponse(
            version=_RELEASE,
            master_id=self._runtime.replica_id,
            cluster_id=self._runtime.store.id,
            cluster_name="Tensorloft",
        )

    def login(self, request: pb.LoginRequest) -> pb.LoginResponse:
        try:
            login = self._access.login(request.username, request.password, "det", request.is_hashed)
        except (Unauthenticated, InvalidInput):
            raise Unauthenticated("invalid credentials") from None
        except PermissionDenied:
            raise PermissionDenied("user is not active") from None
        return pb.LoginResponse(token=login.token, user=_encode_user(login.user))

    def logout(self, caller: Caller, request: pb.LogoutRequest) -> pb.LogoutResponse:
        self._access.logout(caller)
        return pb.LogoutResponse()

    def me(self, caller: Caller, request: pb.GetMeRequest) -> pb.GetMeResponse:
        return pb.GetMeResponse(user=_encode_user(self._access.users.me(caller)))

    def tensorboards(
        self, caller: Caller, request: pb.GetTensorboardsRequest
    ) -> pb.GetTensorboardsResponse:
        chosen = request.workspace_id
        wanted = BoardFilter(
            workspace_ids=[self._workspace(caller, chosen).id] if chosen else [],
            all_workspaces=True,
            users=request.users,
            user_ids=request.user_ids,
            ended_after_us=now_us() - _LISTED_AFTER_END_US,
        )
        page = _pagination(request.offset, request.limit, self._boards.count(caller, wanted))
        key = _SORT_KEYS.get(request.sort_by, SortKey.ID)
        order = Order(key, descending=request.order_by == pb.ORDER_BY_DESC)
        found = self._boards.slice(caller, wanted, order, page.start_index, request.limit or None)
        return pb.GetTensorboardsResponse(tensorboards=map(encode_board, found), pagination=page)

    def tensorboard(
        self, caller: Caller, request: pb.GetTensorboardRequest
    ) -> pb.GetTensorboardResponse:
        with _not_found_as("tensorboard", request.tensorboard_id):
            board = self._boards.get(caller, request.tensorboard_id)
        return pb.GetTensorboardResponse(
            tensorboard=encode_board(board), config=encode_config(board)
        )

    def launch(
        self, caller: Caller, request: pb.LaunchTensorboardRequest
    ) -> pb.LaunchTensorboardResponse:
        if not (request.experiment_ids or request.trial_ids or request.HasField("filters")):
            raise InvalidInput("must set experiment, trial ids, or filters")
        if request.template_name:
            raise NotFound(f"template '{request.template_name}' not found")
        if request.workspace_id:
            caller = replace(caller, workspace_id=self._workspace(caller, request.workspace_id).id)
        experiments, trials = [], []
        if request.HasField("filters"):
            experiments = self._filtered(caller, request.filters)
        else:
            for each in dict.fromkeys(request.experiment_ids):
                with _not_found_as("experiment", each):
                    experiments.append(self._runs.experiment(caller, each))
        for each in dict.fromkeys(request.trial_ids):
            with _not_found_as("trial", each):
                trials.append(self._runs.trial(caller, each))
        if not request.workspace_id:
            caller = replace(caller, workspace_id=(experiments or trials)[0].workspace_id)
        narrowed = {trial.experiment_id for trial in trials}
        whole = [each.id for each in experiments if each.id not in narrowed]
        board = self._boards.launch(caller, decode_config(request.config, whole, request.trial_ids))
        return pb.LaunchTensorboardResponse(
            tensorboard=encode_board(board), config=encode_config(board)
        )

    def kill(
        self, caller: Caller, request: pb.KillTensorboardRequest
    ) -> pb.KillTensorboardResponse:
        with _not_found_as("tensorboard", request.tensorboard_id):
            board = self._boards.kill(caller, request.tensorboard_id)
        return pb.KillTensorboardResponse(tensorboard=encode_board(board))

    def set_priority(
        self, caller: Caller, request: pb.SetTensorboardPriorityRequest
    ) -> pb.SetTensorboardPriorityResponse:
        with _not_found_as("tensorboard", request.tensorboard_id):
            board = self._boards.set_priority(caller, request.tensorboard_id, request.priority)
        return pb.SetTensorboardPriorityResponse(tensorboard=encode_board(board))

    def task(self, caller: Caller, request: pb.GetTaskRequest) -> pb.GetTaskResponse:
        with _not_found_as("task", request.task_id):
            board = self._boards.get(caller, request.task_id)
        return pb.GetTaskResponse(task=tasks.encode_task(board))

    def task_logs(
        self, caller: Caller, request: pb.TaskLogsRequest, wanted: Callable[[], bool]
    ) -> Iterator[pb.TaskLogsResponse]:
        """Check the request now, and return lines that block while `wanted()` if it follows."""
        return polled(self.task_log_stream(caller, request), self._runtime.stopping, wanted)

    def task_log_stream(
        self, caller: Caller, request: pb.TaskLogsRequest
    ) -> Iterator[pb.TaskLogsResponse | Wait]:
        """Check the request now, and return its lines, with waits between them if it follows."""
        tasks.check_log_request(request)
        with _not_found_as("task", request.task_id):
            board = self._boards.get(caller, request.task_id)
        batches = self._boards.log_stream(caller, board.id, request.follow)
        return tasks.selected_lines(board, batches, request)

    def workspaces(
        self, caller: Caller, request: pb.GetWorkspacesRequest
    ) -> pb.GetWorkspacesResponse:
        impossible = (
            request.archived.value or request.pinned.value or request.users or request.user_ids
        )
        found = [
            each
            for each in ([] if impossible else self._access.workspaces.visible(caller))
            if request.name.casefold() in ("", each.name.casefold())
            and request.name_case_sensitive in ("", each.name)
        ]
        if request.sort_by == request.SORT_BY_NAME:
            found.sort(key=lambda each: each.name)
        if request.order_by == pb.ORDER_BY_DESC:
            found.reverse()
        page = _pagination(request.offset, request.limit, len(found))
        shown = self._encode_workspaces(found[page.start_index : page.end_index])
        return pb.GetWorkspacesResponse(workspaces=shown, pagination=page)

    def workspace(self, caller: Caller, request: pb.GetWorkspaceRequest) -> pb.GetWorkspaceResponse:
        [found] = self._encode_workspaces([self._workspace(caller, request.id)])
        return pb.GetWorkspaceResponse(workspace=found)

    def _workspace(self, caller: Caller, workspace_id: int) -> Workspace:
        try:
            return self._access.workspaces.get(caller, str(workspace_id))
        except (NotFound, PermissionDenied):
            raise NotFound(f"workspace '{workspace_id}' not found") from None

    def _filtered(self, caller: Caller, filters: pb.BulkExperimentFilters) -> list[Experiment]:
        for field, _ in filters.ListFields():
            if field.name not in ("name", "archived", "excluded_experiment_ids"):
                raise InvalidInput(
                    f"Tensorloft cannot filter experiments by {field.name}; filter them by name"
                )
        page, token = self._runs.list_experiments(caller)
        while token:
            more, token = self._runs.list_experiments(caller, page_token=token)
            page += more
        part, excluded = filters.name.casefold(), set(filters.excluded_experiment_ids)
        found = [each for each in page if part in each.name.casefold() and each.id not in excluded]
        if not found or filters.archived.value:
            raise InvalidInput("no experiments found")
        return found

    def _encode_workspaces(self, found: list[Workspace]) -> list[workspace_pb2.Workspace]:
        counts = self._runs.experiment_counts()
        return [
            workspace_pb2.Workspace(
                id=each.id,
                name=each.name,
                num_experiments=counts.get(each.id, 0),
                default_aux_pool=SHARED_POOL,
            )
            for each in found
        ]


@contextmanager
def _not_found_as(noun: str, key: str | int) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise NotFound(f"{noun} '{key}' not found") from None


def _pagination(offset: int, limit: int, total: int) -> pb.Pagination:
    if limit < 0:
        raise InvalidInput(f"limit is {limit}; pass a positive number, or 0 for no limit")
    start = offset if offset >= 0 else total + offset
    if not 0 <= start <= total:
        raise InvalidInput("offset out of bounds")
    end = min(start + limit, total) if limit else total
    return pb.Pagination(offset=offset, limit=limit, start_index=start, end_index=end, total=total)


def _encode_user(user: User) -> user_pb2.User:
    return user_pb2.User(
        id=user.id,
        username=user.name,
        admin=user.is_admin,
        active=user.active,
        display_name=user.display_name,
    )
