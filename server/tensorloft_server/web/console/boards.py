"""Pages of boards."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput, QuotaExceeded, wire_error
from tensorloft._core.units import duration_s
from tensorloft_server.boards.launch import Launch
from tensorloft_server.boards.listing import BoardFilter, Order
from tensorloft_server.boards.records import LIVE_STATES, State
from tensorloft_server.web.console.page_requests import PAGE_ROWS, PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_SHOWN: Final[Mapping[str, BoardFilter]] = {
    "live": BoardFilter(states=LIVE_STATES),
    "asleep": BoardFilter(asleep=True),
    "ended": BoardFilter(states=(State.TERMINATING, State.TERMINATED), asleep=False),
}
_LOG_LINES: Final = 200


@routes.get("/w/{workspace}/boards")
@view
def _list(page: PageRequest) -> web.Response:
    wanted = replace(
        _SHOWN.get(page.query("show"), BoardFilter()),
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
        request_id=page.request_id,
    )
    try:
        board = page.domains.boards.launch(page.caller, wanted)
        while wanted.request_id and not board.live:  # This form's earlier board has ended since.
            board = page.domains.boards.launch(page.caller, replace(wanted, request_id=board.id))
    except (InvalidInput, QuotaExceeded) as error:
        if not (wanted.experiment_ids or wanted.trial_ids):
            raise InvalidInput(
                "nothing is selected; go back and select the experiments or trials to show"
            ) from None
        errors = {"pool" if isinstance(error, QuotaExceeded) else "description": error}
        return page.render("launch", wire_error(error).http_status, wanted=wanted, errors=errors)
    return page.redirect(board.service_address)


@routes.get("/w/{workspace}/boards/{board_id}")
@view
def _show(page: PageRequest) -> web.Response:
    boards, caller = page.domains.boards, page.caller
    board = boards.get(caller, page.request.match_info["board_id"])
    if board.workspace_id != caller.workspace_id:
        return page.in_workspace(board.workspace_id)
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


@routes.get("/w/{workspace}/boards/{board_id}/kill")
@view
def _confirm_killing(page: PageRequest) -> web.Response:
    boards = page.domains.boards
    board = boards.get(page.caller, page.request.match_info["board_id"])
    shares, _ = boards.shares.list(page.caller, board.id, PAGE_ROWS)
    return page.render("kill_board", board=board, share_count=len(shares))


@routes.post("/w/{workspace}/boards/{board_id}/kill")
@view
def _kill(page: PageRequest) -> web.Response:
    page.domains.boards.kill(page.caller, page.request.match_info["board_id"])
    return page.redirect(page.came_from("boards"))


@routes.post("/w/{workspace}/boards/{board_id}/shares")
@view
def _share(page: PageRequest) -> web.Response:
    share = page.domains.boards.shares.create(
        page.caller,
        page.request.match_info["board_id"],
        duration_s(page.form.get("expires_in", "7d")),
        page.request_id,
        weights=bool(page.form.get("weights")),
    )
    return page.redirect(f"boards/{share.board_id}")


@routes.get("/w/{workspace}/boards/{board_id}/shares/{share_id}/revoke")
@view
def _confirm_unsharing(page: PageRequest) -> web.Response:
    boards = page.domains.boards
    board = boards.get(page.caller, page.request.match_info["board_id"])
    boards.shares.list(page.caller, board.id, 1)  # It refuses whoever could not revoke one.
    return page.render("revoke_share", board=board)


@routes.post("/w/{workspace}/boards/{board_id}/shares/{share_id}/revoke")
@view
def _unshare(page: PageRequest) -> web.Response:
    boards, parts = page.domains.boards, page.request.match_info
    board = boards.get(page.caller, parts["board_id"])
    boards.shares.revoke(page.caller, board.id, parts["share_id"])
    return page.redirect(f"boards/{board.id}")
