"""`tensorloft board`."""

import webbrowser
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Final

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.text import printable
from tensorloft._core.units import duration_s

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from google.protobuf.timestamp_pb2 import Timestamp

    from tensorloft import Loft
    from tensorloft.proto.determined.tensorboard.v1.tensorboard_pb2 import Tensorboard

_SHORT_ID: Final = 8
_UUID_LENGTH: Final = 36


@click.group("board")
def board_command() -> None:
    """Launch, list, open and kill TensorBoards.

    BOARD is a board's id, or a prefix of the id that no other board shares.
    """


@board_command.command()
@click.argument("experiments", nargs=-1, metavar="[EXPERIMENT]...")
@click.option("--trial", "-t", "trial_ids", type=int, multiple=True, help="Id of a trial to show.")
@click.option("--pool", default="shared", show_default=True, help="shared, process or kubernetes.")
@click.option(
    "--description",
    default="",
    help="What the board is called.  [default: the names of the experiments and trials]",
)
@click.option(
    "--idle-timeout",
    type=duration_s,
    metavar="DURATION",
    help="End the board after this long unused; 0 means never.  [default: never in the shared "
    "pool, otherwise 5m]",
)
@click.option(
    "--priority", type=int, help="Place in the queue, from 1 (first) to 99.  [default: 42]"
)
@click.option(
    "--arg",
    "arguments",
    multiple=True,
    help="A TensorBoard flag, such as --arg=--samples_per_plugin=images=50; not allowed in the "
    "shared pool.",
)
@click.option("--no-wait", is_flag=True, help="Do not wait until the board answers.")
@click.option("--open", "browse", is_flag=True, help="Open the board in a browser.")
@json_option
@with_loft
def launch(
    loft: "Loft",
    experiments: Sequence[str],
    trial_ids: Sequence[int],
    pool: str,
    description: str,
    idle_timeout: float | None,
    priority: int | None,
    arguments: Sequence[str],
    no_wait: bool,
    browse: bool,
    as_json: bool,
) -> None:
    """Open a board on experiments, by name or id, and print its id and a link."""
    board = loft.boards.launch(
        _experiment_ids(loft, experiments),
        trial_ids,
        pool,
        idle_timeout,
        description=description,
        priority=priority,
        tensorboard_args=arguments,
        wait=False,
    )
    if not no_wait and _state(board) != "running":
        click.echo(f"Waiting for board {board.id} in the {board.resource_pool} pool.", err=True)
        board = loft.boards.wait(board.id)
    if as_json:
        print_json({**_as_json(board), "url": loft.boards.url(board.id)})
    else:
        click.echo(f"{board.id}\n{loft.boards.url(board.id)}")
    if browse:
        webbrowser.open(loft.boards.url(board.id))


@board_command.command("list")
@click.option("--user", "users", multiple=True, help="Only this user's boards.")
@click.option(
    "--state",
    "states",
    multiple=True,
    help="Only boards in this state, such as live, queued, running or terminated.",
)
@click.option(
    "--experiment",
    "experiments",
    multiple=True,
    help="Only boards that show this experiment, by name or id.",
)
@click.option(
    "--all-workspaces", is_flag=True, help="List the boards of every workspace that you can see."
)
@click.option(
    "--sort", default="start-time", show_default=True, help="Sort by start-time, description or id."
)
@click.option("--descending", is_flag=True, help="Reverse the order.")
@click.option("--limit", type=click.IntRange(0), help="List at most this many boards.")
@json_option
@with_loft
def list_boards(
    loft: "Loft", experiments: Sequence[str], sort: str, as_json: bool, **filters: Any
) -> None:
    """List boards, including those that have ended."""
    found = loft.boards.list(
        experiment_ids=_experiment_ids(loft, experiments), sort_by=sort, **filters
    )
    if as_json:
        print_json([_as_json(board) for board in found])
        return
    print_table(
        ["ID", "STATE", "POOL", "OWNER", "STARTED", "DESCRIPTION", "EXIT STATUS"],
        (
            (
                board.id[:_SHORT_ID],
                _state(board),
                board.resource_pool,
                board.username,
                _time(board.start_time),
                board.description,
                board.exit_status,
            )
            for board in found
        ),
        empty="No boards. Start one with `tensorloft board launch EXPERIMENT`.",
    )


@board_command.command()
@click.argument("board")
@json_option
@with_loft
def show(loft: "Loft", board: str, as_json: bool) -> None:
    """Show a board's record."""
    details = loft.boards._details(_full_id(loft, board))
    record, config = details.tensorboard, details.config
    if as_json:
        rest = _as_json(details)
        print_json({**rest.pop("tensorboard"), **rest})
        return
    ended = details.HasField("end_time")
    fields = {
        "id": record.id,
        "description": record.description,
        "state": _state(record),
        "exit status": record.exit_status,
        "owner": record.username,
        "workspace": record.workspace_id,
        "experiments": ", ".join(map(str, record.experiment_ids)),
        "trials": ", ".join(map(str, record.trial_ids)),
        "address": record.service_address,
        "pool": record.resource_pool,
        "worker": record.container.parent,
        "priority": config.priority,
        "idle timeout": f"{config.idle_timeout_s:g} s" if config.idle_timeout_s else "never",
        "arguments": " ".join(config.tensorboard_args),
        "started": _local(record.start_time),
        "ended": _local(details.end_time) if ended else "",
    }
    for name, value in fields.items():
        if value != "":
            click.echo(f"{name:<14}{printable(str(value))}")


@board_command.command("open")
@click.argument("board")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@with_loft
def open_board(loft: "Loft", board: str, no_browser: bool) -> None:
    """Open a board in a browser, and print a single-use login link to it."""
    board_id = _full_id(loft, board)
    click.echo(loft.boards.url(board_id))
    if not no_browser:
        webbrowser.open(loft.boards.url(board_id))


@board_command.command()
@click.argument("board")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the board ends.")
@click.option("--tail", type=click.IntRange(1), help="Begin this many lines from the end.")
@json_option
@with_loft
def logs(loft: "Loft", board: str, follow: bool, tail: int | None, as_json: bool) -> None:
    """Print a board's log."""
    lines = loft.boards.logs(_full_id(loft, board), follow=follow, tail=tail or 0)
    if as_json:
        print_json([_as_json(line) for line in lines])
        return
    for line in lines:
        click.echo(f"{_local(line.time)} {line.level:<7} {line.source}: {printable(line.text)}")


@board_command.command()
@click.argument("board", required=False)
@with_loft
def watch(loft: "Loft", board: str | None) -> None:
    """Print the live boards, or only BOARD, and then print each change of state."""
    for each in loft.boards.watch(board and _full_id(loft, board)):
        words = each.exit_status or each.description
        click.echo(f"{each.id[:_SHORT_ID]}  {_state(each):<11}  {printable(words)}")


@board_command.command()
@click.argument("boards", nargs=-1, required=True, metavar="BOARD...")
@with_loft
def kill(loft: "Loft", boards: Sequence[str]) -> None:
    """End boards. Their records and logs are kept."""
    for board_id in [_full_id(loft, board) for board in boards]:
        board = loft.boards.kill(board_id)
        click.echo(f"{board.id}  {printable(board.exit_status) or _state(board)}")


@board_command.command()
@click.argument("board")
@click.argument("priority", type=int)
@with_loft
def priority(loft: "Loft", board: str, priority: int) -> None:
    """Move a board in its pool's queue: 1 is first and 99 is last."""
    loft.boards.set_priority(_full_id(loft, board), priority)


@board_command.command()
@click.argument("board")
@click.option(
    "--expires-in",
    type=duration_s,
    metavar="DURATION",
    help="How long the link is valid, at most 365d.  [default: 7d]",
)
@click.option(
    "--weights",
    is_flag=True,
    help="Also share checkpoints' statistics and the projector's matrices.",
)
@json_option
@with_loft
def share(loft: "Loft", board: str, expires_in: float | None, weights: bool, as_json: bool) -> None:
    """Print a link that shows this board, and nothing else, without a login."""
    link = loft.boards.share(_full_id(loft, board), expires_in, weights=weights)
    if as_json:
        print_json(_as_json(link))
        return
    click.echo(link.url)
    click.echo(f"Link {link.id} works until {_local(link.expire_time)}.", err=True)


@board_command.command()
@click.argument("board")
@json_option
@with_loft
def shares(loft: "Loft", board: str, as_json: bool) -> None:
    """List a board's share links."""
    links = loft.boards.shares(_full_id(loft, board))
    if as_json:
        print_json([_as_json(link) for link in links])
        return
    rows = [
        (link.id, link.username, _time(link.expire_time), "yes" if link.weights else "no", link.url)
        for link in links
    ]
    print_table(
        ["LINK", "MADE BY", "EXPIRES", "WEIGHTS", "URL"], rows, empty="This board is not shared."
    )


@board_command.command()
@click.argument("board")
@click.argument("link_ids", nargs=-1, metavar="[LINK]...")
@with_loft
def unshare(loft: "Loft", board: str, link_ids: Sequence[str]) -> None:
    """Revoke the given share links of a board, or all of them if you give no LINK."""
    board_id = _full_id(loft, board)
    for link_id in link_ids or [link.id for link in loft.boards.shares(board_id)]:
        loft.boards.unshare(board_id, link_id)
        click.echo(f"Revoked {printable(link_id)}.")


def _full_id(loft: "Loft", text: str) -> str:
    if not text.strip():
        raise InvalidInput("the board's id is empty; see `tensorloft board list`")
    if len(text.strip()) >= _UUID_LENGTH:
        return text
    found = loft.boards.list(id_prefix=text, all_workspaces=True, limit=2)
    if not found:
        raise NotFound(f"tensorboard {text!r} not found; see `tensorloft board list`")
    if len(found) > 1:
        raise InvalidInput(f"the ids of several boards begin with {text!r}; type more of the id")
    return found[0].id


def _experiment_ids(loft: "Loft", experiments: Sequence[str]) -> list[int]:
    """A name wins over an id that is written the same."""
    known = {each.name: each.id for each in loft.experiments()} if experiments else {}
    ids = []
    for text in experiments:
        name = text if text in known else text.strip()
        if name not in known and not (name.isascii() and name.isdigit() and len(name) < 11):
            raise NotFound(
                f"this workspace has no experiment {text!r}; see `tensorloft experiment list`"
            )
        ids.append(known.get(name) or int(name))
    return ids


def _state(board: "Tensorboard") -> str:
    from tensorloft._api.board_arguments import state_name

    return state_name(board.state)


def _time(stamp: "Timestamp") -> datetime:
    return stamp.ToDatetime(UTC)


def _local(stamp: "Timestamp") -> str:
    return _time(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def _as_json(message: "Message") -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
