"""Pages of boards."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.units import duration_s
from tensorloft_server.boards.launch import Launch
from tensorloft_server.boards.listing import BoardFilter, Order
from tensorloft_server.boards.records import LIVE_STATES, State
from tensorloft_server.web.console.page_requests import PAGE_ROWS, PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_STATES: Final[Mapping[str, tuple[State, ...]]] = {
    "ended": (State.TERMINATING, State.TERMINATED),
    "live": LIVE_STATES,
}
_LOG_LINES: Final = 200


@routes.get("/w/{workspace}/boards")
@view
def _list(page: PageRequest) -> web.Response:
    wanted = BoardFilter(
        states=_STATES.get(page.query("show"), ()),
        user_ids=[page.caller.user_id] if page.query("mine") else [],
    )
    boards = page.domains.boards
    rows = page.paged(partial(boards.list, page.caller, wanted, Order(descending=True)))
    return page.render("boards", rows=rows, may_manage=partial(boards.may_manage, page.caller))


@routes.post("/w/{workspace}/boards")
@view
def _launch(page: PageRequest) -> web.Response:
    form = page.form
    wanted = Launch(
        experiment_ids=[whole_number(each) for each in form.getall("experiment", [])],
        trial_ids=[whole_number(each) for each in form.getall("trial", [])],
        pool=form.get("pool", ""),
        description=form.get("description", ""),
        request_id=form.get("request_id", ""),
    )
    return page.redirect(page.domains.boards.launch(page.caller, wanted).service_address)


@routes.get("/w/{workspace}/boards/{board_id}")
@view
def _show(page: PageRequest) -> web.Response:
    boards, caller = page.domains.boards, page.caller
    board = boards.get(caller, page.request.match_info["board_id"])
    if board.workspace_id != caller.workspace_id:
        return page.redirect(f"/w/{board.workspace_id}/boards/{board.id}")
    may_manage = boards.may_manage(caller, board)
    trials = page.domains.runs.trials_of(board.workspace_id, board.experiment_ids, board.trial_ids)
    return page.render(
        "board",
        board=board,
        may_manage=may_manage,
        experiments={trial.experiment_id: trial.experiment_name for trial in trials},
        trial_count=len(trials),
        lines=[line for batch in boards.logs(caller, board.id, tail=_LOG_LINES) for line in batch],
        shares=boards.shares.list(caller, board.id, PAGE_ROWS)[0] if may_manage else [],
    )


@routes.post("/w/{workspace}/boards/{board_id}/kill")
@view
def _kill(page: PageRequest) -> web.Response:
    page.domains.boards.kill(page.caller, page.request.match_info["board_id"])
    return page.redirect("boards")


@routes.post("/w/{workspace}/boards/{board_id}/shares")
@view
def _share(page: PageRequest) -> web.Response:
    share = page.domains.boards.shares.create(
        page.caller,
        page.request.match_info["board_id"],
        duration_s(page.form.get("expires_in", "7d")),
        page.form.get("request_id", ""),
    )
    return page.redirect(f"boards/{share.board_id}")


@routes.post("/w/{workspace}/boards/{board_id}/shares/{share_id}/revoke")
@view
def _unshare(page: PageRequest) -> web.Response:
    boards, parts = page.domains.boards, page.request.match_info
    board = boards.get(page.caller, parts["board_id"])
    boards.shares.revoke(page.caller, board.id, parts["share_id"])
    return page.redirect(f"boards/{board.id}")
