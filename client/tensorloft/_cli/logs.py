"""`trial logs`."""

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tensorloft._cli.connect import with_loft
from tensorloft._core.text import printable

if TYPE_CHECKING:
    from tensorloft import Loft


@click.command("logs")
@click.argument("experiment")
@click.argument("name")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the attempt ends.")
@click.option("--tail", "-n", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("--attempt", type=int, help="An attempt's id.  [default: the newest]")
@with_loft
def logs_command(
    loft: "Loft", experiment: str, name: str, follow: bool, tail: int | None, attempt: int | None
) -> None:
    """Print a trial's stdout and stderr, followed by the cause if it failed or crashed.

    If there are several ranks, this shows the rank that failed first.
    """
    trial, last = loft.get_trial(experiment, name), ""
    with suppress(*([KeyboardInterrupt] if follow else [])):
        read = trial.follow_output if follow else lambda *a, **k: [trial.output(*a, **k)]
        for text in filter(None, read(attempt, tail=tail)):
            click.echo(printable(last := text.removesuffix("\n") + "\n", keep_lines=True), nl=False)
        if not last and tail != 0:
            click.echo("No output was recorded.", err=True)
        if (shown := trial.attempt(attempt)) and shown.error:
            step = "" if shown.last_step is None else f" at step {shown.last_step:,}"
            ending = f"Attempt {shown.id} on {shown.host} {shown.state}{step}. {shown.error}"
            click.echo(printable(ending, keep_lines=True), err=True)
