"""`tensorloft user`, `token`, `workspace` and `audit`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Final

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.login import password_stdin_option, piped_secret
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.errors import InvalidInput
from tensorloft._core.text import printable, trimmed
from tensorloft._core.units import duration_s, human_bytes, size_bytes

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from tensorloft import Loft

_HEADINGS: Final = {"create_time": "created", "expire_time": "expires", "quota_bytes": "quota"}
_ROLES: Final = click.Choice(["viewer", "editor", "admin"], case_sensitive=False)


@click.group("user")
def user_command() -> None:
    """Manage users.

    You must be a server admin, except to change your own password or display name.
    """


@user_command.command("add")
@click.argument("name")
@click.option("--admin", is_flag=True, help="Make the user a server admin.")
@password_stdin_option
@click.option(
    "--no-password", is_flag=True, help="Create a user who can authenticate only with a token."
)
@click.option("--display-name", default="", help="The name that people see.")
@with_loft
def add_user(
    loft: "Loft", name: str, admin: bool, password_stdin: bool, no_password: bool, display_name: str
) -> None:
    """Add a user.

    If the server has only one workspace, the user becomes an editor there. Otherwise the user has
    no role yet.

    On a terminal this command asks for a password. In a script, the user gets no password unless
    you pass --password-stdin.
    """
    if password_stdin and no_password:
        raise click.UsageError("pass --password-stdin or --no-password, but not both")
    wanted = password_stdin or (sys.stdin.isatty() and not no_password)
    password = _new_password(loft, password_stdin) if wanted else None
    user = loft.access.add_user(name, password, admin=admin, display_name=display_name)
    _echo(f"Added {'admin' if user.admin else 'user'} {user.name}.")
    if not admin and len(loft.access.workspaces()) > 1:
        click.echo("They have no role yet: see `tensorloft workspace grant`.", err=True)
    if password is None:
        click.echo(
            "They have no password: see `tensorloft user password` and `tensorloft token create`.",
            err=True,
        )


@user_command.command("list")
@json_option
@with_loft
def list_users(loft: "Loft", as_json: bool) -> None:
    """List users."""
    columns = "id", "name", "display_name", "admin", "active", "has_password", "create_time"
    users = loft.access.users()
    linked = ["subject"] if any(user.subject for user in users) else []
    _print_listing(users, [*columns, *linked], as_json, "No users.")


@user_command.command("edit")
@click.argument("name")
@click.option("--display-name", help="The name that people see.")
@click.option("--admin/--no-admin", default=None, help="Whether the user is a server admin.")
@click.option(
    "--enable/--disable", "active", default=None, help="Disabling a user revokes their tokens."
)
@with_loft
def edit_user(
    loft: "Loft", name: str, display_name: str | None, admin: bool | None, active: bool | None
) -> None:
    """Change a user. Users are disabled and never deleted, so that records keep their owners."""
    if (display_name, admin, active) == (None, None, None):
        raise click.UsageError("nothing to change; pass at least one option")
    user = loft.access.update_user(name, display_name=display_name, admin=admin, active=active)
    state = "an active" if user.active else "a disabled"
    _echo(f"{user.name} is {state} {'admin' if user.admin else 'user'}.")


@user_command.command("link")
@click.argument("name")
@click.argument("subject")
@with_loft
def link_user(loft: "Loft", name: str, subject: str) -> None:
    """Let the identity provider's SUBJECT sign in as the user NAME.

    `tensorloft user list` shows the subjects of users who have signed in.
    """
    if not trimmed(subject):
        raise click.UsageError("the subject is empty; see `tensorloft user list`")
    user = loft.access.link_user(name, subject)
    _echo(f"{user.subject} now signs in as {user.name}.")


@user_command.command("unlink")
@click.argument("name")
@with_loft
def unlink_user(loft: "Loft", name: str) -> None:
    """Unlink the user NAME from the identity provider, and end their logins."""
    _echo(f"Nobody can sign in as {loft.access.link_user(name, None).name} by single sign-on now.")


@user_command.command("password")
@click.argument("name", default="")
@password_stdin_option
@click.option("--current", envvar="TENSORLOFT_CURRENT_PASSWORD", hidden=True)
@with_loft
def set_password(loft: "Loft", name: str, password_stdin: bool, current: str | None) -> None:
    """Set the password of NAME, or your own, and end that user's other logins.

    Unless you are a server admin, this command asks for the current password. A script can pass it
    in TENSORLOFT_CURRENT_PASSWORD.
    """
    if not (password_stdin or sys.stdin.isatty()):
        raise click.UsageError(
            "there is no terminal to ask for the password on; pass --password-stdin"
        )
    me = loft.access.whoami()
    if me.has_password and not (me.admin or current or password_stdin):
        current = click.prompt("Current password", hide_input=True, err=True)
    loft.access.set_password(
        _new_password(loft, password_stdin), username=name, current=current or ""
    )
    _echo(f"Set the password of {name or me.name}.")


@click.group("token")
def token_command() -> None:
    """Manage tokens. A token has all the permissions of its user."""


@token_command.command("create")
@click.argument("description", default="")
@click.option(
    "--user", "username", default="", help="Create the token for this user; needs a server admin."
)
@click.option(
    "--expires-in",
    metavar="DURATION",
    help="How long the token is valid, such as 12h or 90d.  [default: never; with single sign-on, "
    "--oidc-token-days]",
)
@json_option
@with_loft
def create_token(
    loft: "Loft", description: str, username: str, expires_in: str | None, as_json: bool
) -> None:
    """Create a token and print it. It cannot be shown again."""
    lifetime_s = None if expires_in is None else duration_s(expires_in)
    made = loft.access.create_token(description, username=username, lifetime_s=lifetime_s)
    if as_json:
        print_json({**_fields(made.token), "secret": made.secret})
        return
    click.echo(made.secret)
    token = made.token
    until = f", until {token.expire_time.ToDatetime():%Y-%m-%d %H:%M} UTC"
    name = f"token {token.id}{until if token.HasField('expire_time') else ''}"
    click.echo(f"That is {name}. Keep it: it cannot be shown again.", err=True)


@token_command.command("list")
@click.option(
    "--user", "username", default="", help="List this user's tokens; needs a server admin."
)
@click.option(
    "--all", "everyone", is_flag=True, help="List every user's tokens; needs a server admin."
)
@json_option
@with_loft
def list_tokens(loft: "Loft", username: str, everyone: bool, as_json: bool) -> None:
    """List the valid tokens, including logins."""
    columns = "id", "username", "kind", "description", "create_time", "expire_time"
    _print_listing(loft.access.tokens(username, everyone=everyone), columns, as_json, "No tokens.")


@token_command.command("revoke")
@click.argument("token_ids", metavar="ID...", type=int, nargs=-1, required=True)
@with_loft
def revoke_tokens(loft: "Loft", token_ids: Sequence[int]) -> None:
    """Revoke tokens. They stop working at once."""
    for token_id in token_ids:
        loft.access.revoke_token(token_id)
        _echo(f"Revoked token {token_id}.")


@click.group("workspace")
def workspace_command() -> None:
    """Manage workspaces and their members. WORKSPACE is a name or an id."""


@workspace_command.command("add")
@click.argument("name")
@with_loft
def add_workspace(loft: "Loft", name: str) -> None:
    """Add an empty workspace. Needs a server admin."""
    made = loft.access.add_workspace(name)
    _echo(f"Added workspace {made.name}, with id {made.id}.")


@workspace_command.command("list")
@json_option
@with_loft
def list_workspaces(loft: "Loft", as_json: bool) -> None:
    """List the workspaces in which you have a role."""
    columns = "id", "name", "role", "create_time", "quota_bytes"
    _print_listing(loft.access.workspaces(), columns, as_json, "You have no role in any workspace.")


@workspace_command.command("rename")
@click.argument("chosen", metavar="WORKSPACE")
@click.argument("name")
@with_loft
def rename_workspace(loft: "Loft", chosen: str, name: str) -> None:
    """Rename a workspace."""
    renamed = loft.access.rename_workspace(name, workspace=chosen)
    _echo(f"Workspace {renamed.id} is now {renamed.name}.")


@workspace_command.command("quota")
@click.argument("chosen", metavar="WORKSPACE")
@click.argument("size")
@with_loft
def set_quota(loft: "Loft", chosen: str, size: str) -> None:
    """Limit what a workspace may store to SIZE, such as 500GB, or `none`. Needs a server admin."""
    limit = None if trimmed(size).lower() == "none" else size_bytes(size)
    name = loft.access.set_quota(limit, workspace=chosen).name
    quota = "no quota" if limit is None else f"a quota of {human_bytes(limit)}"
    _echo(f"Workspace {name} has {quota}.")


@workspace_command.command("members")
@click.argument("chosen", metavar="[WORKSPACE]", default="")
@json_option
@with_loft
def list_members(loft: "Loft", chosen: str, as_json: bool) -> None:
    """List the users who have a role in a workspace. Server admins do not need a role."""
    columns = "user_id", "username", "display_name", "role"
    _print_listing(loft.access.members(chosen), columns, as_json, "No members.")


@workspace_command.command("grant")
@click.argument("chosen", metavar="WORKSPACE")
@click.argument("user")
@click.argument("role", type=_ROLES)
@with_loft
def grant(loft: "Loft", chosen: str, user: str, role: str) -> None:
    """Give a user a role in a workspace, replacing any role that they had there."""
    loft.access.grant(user, role, workspace=chosen)
    _echo(f"{user} has the {role} role in workspace {chosen}.")


@workspace_command.command("revoke")
@click.argument("chosen", metavar="WORKSPACE")
@click.argument("user")
@with_loft
def revoke(loft: "Loft", chosen: str, user: str) -> None:
    """Take away a user's role in a workspace."""
    loft.access.remove_member(user, workspace=chosen)
    _echo(f"{user} has no role in workspace {chosen}.")


@click.command("audit")
@click.option("--user", default="", help="Only what this user did.")
@click.option(
    "--action",
    default="",
    help="Only this action, such as role.grant, or group of actions, such as role.",
)
@click.option("--target", default="", help="Only targets whose names begin with this text.")
@click.option(
    "--since",
    metavar="TIME",
    help="Only entries since this date or time, or an age such as 12h or 7d.",
)
@click.option(
    "--until", metavar="TIME", help="Only entries before this time, written as for --since."
)
@click.option("--limit", type=click.IntRange(1), help="Show only this many of the newest entries.")
@json_option
@with_loft
def audit_command(
    loft: "Loft", since: str | None, until: str | None, as_json: bool, **wanted: Any
) -> None:
    """Show who did what, newest first.

    A server admin sees every entry, and a workspace's admin sees that workspace's entries. To see a
    single workspace, pass --workspace; TENSORLOFT_WORKSPACE has no effect here.
    """
    workspace = click.get_current_context().params["workspace"] or ""
    entries = loft.access.audit(
        workspace=workspace, since=_time(since), until=_time(until), **wanted
    )
    columns = "time", "user", "action", "target", "workspace", "details"
    _print_listing(entries, columns, as_json, "No entries.")


def _time(text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if "-" in text:
            return datetime.fromisoformat(trimmed(text)).astimezone()
        return datetime.now(UTC) - timedelta(seconds=duration_s(text))
    except (ValueError, OverflowError, InvalidInput):
        raise InvalidInput(
            f"{text[:80]!r} is not a time; write one like 2025-03-01, 2025-03-01T14:30 or 7d"
        ) from None


def _new_password(loft: "Loft", piped: bool) -> str:
    loft._session.options.credentials.check_safe_for_password()
    password: str = (
        piped_secret("password")
        if piped
        else click.prompt("New password", hide_input=True, confirmation_prompt=True, err=True)
    )
    return password


def _echo(text: str) -> None:
    click.echo(printable(text))


def _fields(message: "Message") -> Mapping[str, Any]:
    """Return a message's fields, with times as datetimes and enums as one word."""
    values = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif isinstance(value, Mapping):
            value = dict(sorted(value.items()))
        elif field.message_type:
            value = value.ToDatetime(UTC)
        elif field.enum_type:
            value = field.enum_type.values_by_number[value].name.rpartition("_")[2].lower()
        values[field.name] = value
    return values


def _print_listing(
    messages: Iterable["Message"], columns: Sequence[str], as_json: bool, empty: str
) -> None:
    records = [_fields(message) for message in messages]
    if as_json:
        print_json(records)
        return
    headings = [_HEADINGS.get(name, name).replace("_", " ").upper() for name in columns]
    rows = ([_cell(name, record[name]) for name in columns] for record in records)
    print_table(headings, rows, right={"ID", "USER ID"}, empty=empty)


def _cell(column: str, value: Any) -> object:
    if column == "quota_bytes":
        return "none" if value is None else human_bytes(value)
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={text}" for name, text in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "never" if value is None else value
