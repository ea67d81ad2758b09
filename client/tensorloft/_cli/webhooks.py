"""`tensorloft webhook`."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.text import printable, read_secret
from tensorloft._core.units import duration_s
from tensorloft._core.webhook_events import EVENTS

if TYPE_CHECKING:
    from tensorloft import Loft, Webhook


@click.group("webhook")
def webhook_command() -> None:
    """Get notified when a trial fails or an alias moves. For server admins."""


@webhook_command.command()
@click.argument("url")
@click.option("--all-workspaces", is_flag=True, help="Send every workspace's events.")
@click.option(
    "--event",
    "events",
    multiple=True,
    type=click.Choice(list(EVENTS), case_sensitive=False),
    help="Send only this event; repeatable.  [default: all but trial.finished]",
)
@click.option("--finished", is_flag=True, help="Also send trial.finished.")
@click.option(
    "--stall-after",
    default="30m",
    show_default=True,
    metavar="DURATION",
    help="A running trial counts as stalled after it has logged and saved nothing for this long.",
)
@click.option("--description", default="", help="A name for the webhook in listings.")
@json_option
@with_loft
def add(
    loft: "Loft",
    url: str,
    all_workspaces: bool,
    events: tuple[str, ...],
    finished: bool,
    stall_after: str,
    description: str,
    as_json: bool,
) -> None:
    """Post the workspace's events to URL as JSON, and print the secret that signs them.

    If URL is -, it is read from standard input, which keeps it out of the shell's history.
    """
    if url == "-":
        url = read_secret(sys.stdin.buffer.read(), "the URL")
    webhook = loft.webhooks.add(
        url,
        events=events or None,
        finished=finished,
        all_workspaces=all_workspaces,
        stall_s=duration_s(stall_after),
        description=description,
    )
    if as_json:
        return print_json(asdict(webhook))
    scope = f"workspace {printable(webhook.workspace)}" if webhook.workspace else "all workspaces"
    click.echo(
        f"Added webhook {webhook.id} for {scope}: {', '.join(webhook.events)}.\n"
        f"To try it: tensorloft webhook test {webhook.id}\n"
        "Its signing secret, which cannot be shown again:",
        err=True,
    )
    return click.echo(webhook.secret)


@webhook_command.command("list")
@json_option
@with_loft
def list_webhooks(loft: "Loft", as_json: bool) -> None:
    """List the webhooks of every workspace, with the outcome of their last delivery."""
    found = loft.webhooks.list()
    if as_json:
        return print_json([{k: v for k, v in asdict(e).items() if k != "secret"} for e in found])
    return print_table(
        ["ID", "URL", "DESCRIPTION", "WORKSPACE", "EVENTS", "LAST TRY", "OUTCOME"],
        [
            (e.id, e.url, e.description, e.workspace or "(all)", ",".join(e.events), *_last_try(e))
            for e in found
        ],
        empty="No webhooks.",
    )


@webhook_command.command("test")
@click.argument("webhook_id", metavar="ID", type=int)
@with_loft
def send_test(loft: "Loft", webhook_id: int) -> None:
    """Send a test message now, and say whether the receiver accepted it."""
    loft.webhooks.test(webhook_id)
    click.echo("The receiver accepted the test message.")


@webhook_command.command()
@click.argument("webhook_id", metavar="ID", type=int)
@with_loft
def remove(loft: "Loft", webhook_id: int) -> None:
    """Remove a webhook and its undelivered messages."""
    loft.webhooks.remove(webhook_id)
    click.echo(f"Removed webhook {webhook_id}.")


def _last_try(webhook: "Webhook") -> tuple[object, str]:
    parts = [webhook.error or "delivered"] if webhook.tried else []
    counts = {"waiting": webhook.waiting_count, "given up": webhook.dropped_count}
    parts += [f"{count:,} {word}" for word, count in counts.items() if count]
    return webhook.tried, "; ".join(parts)
