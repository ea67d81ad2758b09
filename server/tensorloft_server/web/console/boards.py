"""Pages of boards."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.units import duration_s
from tensorloft_server.boards.launch import Launch
from tensorloft_server.boards.listing import BoardFilter, Order
from tensorloft_server.boards.records import LIVE_STATES, State
from tensorloft_server.web.console.visits import PAGE_ROWS, Visit, view, whole_number

routes: Final = web.RouteTableDef()

_STATES: Final[Mapping[str, tuple[State, ...]]] = {
    "ended": (State.TERMINATING, State.TERMINATED),
    "live": LIVE_STATES,
}
_LOG_LINES: Final = 200


@routes.get("/w/{workspace}/boards")
@view
def _list(visit: Visit) -> web.Response:
    wanted = BoardFilter(
        states=_STATES.get(visit.query("show"), ()),
        user_ids=[visit.caller.user_id] if visit.query("mine") else [],
    )
    boards = visit.domains.boards
    rows = visit.paged(partial(boards.list, visit.caller, wanted, Order(descending=True)))
    return visit.render("boards", rows=rows, may_manage=partial(boards.may_manage, visit.caller))


@routes.post("/w/{workspace}/boards")
@view
def _launch(visit: Visit) -> web.Response:
    form = visit.form
    wanted = Launch(
        experiment_ids=[whole_number(each) for each in form.getall("experiment", [])],
        trial_ids=[whole_number(each) for each in form.getall("trial", [])],
        pool=form.get("pool", ""),
        description=form.get("description", ""),
        request_id=form.get("request_id", ""),
    )
    return visit.redirect(visit.domains.boards.launch(visit.caller, wanted).service_address)


@routes.get("/w/{workspace}/boards/{board_id}")
@view
def _show(visit: Visit) -> web.Response:
    boards, caller = visit.domains.boards, visit.caller
    board = boards.get(caller, visit.request.match_info["board_id"])
    if board.workspace_id != caller.workspace_id:
        return visit.redirect(f"/w/{board.workspace_id}/boards/{board.id}")
    may_manage = boards.may_manage(caller, board)
    trials = visit.domains.runs.trials_of(board.workspace_id, board.experiment_ids, board.trial_ids)
    return visit.render(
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
def _kill(visit: Visit) -> web.Response:
    visit.domains.boards.kill(visit.caller, visit.request.match_info["board_id"])
    return visit.redirect("boards")


@routes.post("/w/{workspace}/boards/{board_id}/shares")
@view
def _share(visit: Visit) -> web.Response:
    share = visit.domains.boards.shares.create(
        visit.caller,
        visit.request.match_info["board_id"],
        duration_s(visit.form.get("expires_in", "7d")),
        visit.form.get("request_id", ""),
    )
    return visit.redirect(f"boards/{share.board_id}")


@routes.post("/w/{workspace}/boards/{board_id}/shares/{share_id}/revoke")
@view
def _unshare(visit: Visit) -> web.Response:
    boards, parts = visit.domains.boards, visit.request.match_info
    board = boards.get(visit.caller, parts["board_id"])
    boards.shares.revoke(visit.caller, board.id, parts["share_id"])
    return visit.redirect(f"boards/{board.id}")
