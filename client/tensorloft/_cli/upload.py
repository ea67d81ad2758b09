"""`tensorloft upload`."""

import logging
import os
import sys
from dataclasses import asdict

import click

import tensorloft
from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.text import printable
from tensorloft._core.units import human_bytes


class _Online(click.Command):
    """A command that reaches the server even in the shell of an offline job."""

    def invoke(self, ctx: click.Context) -> None:
        os.environ.pop("TENSORLOFT_OFFLINE", None)
        super().invoke(ctx)


@click.command("upload", cls=_Online)
@click.argument("spool", required=False, type=click.Path())
@click.option(
    "--force",
    is_flag=True,
    help="Also send data that was meant for another store, a deleted trial or a name that is "
    "taken. Data for a workspace that is not found goes to --workspace.",
)
@json_option
@with_loft
def upload_command(loft: "tensorloft.Loft", spool: str | None, force: bool, as_json: bool) -> None:
    """Send the data that jobs left in SPOOL after an outage, a crash or an offline run.

    SPOOL defaults to TENSORLOFT_SPOOL, and then to the user's default spool. Nothing is ever stored
    twice. Data that a running job holds is left for that job to send. The exit status is 1 if any
    other data could not be sent.
    """
    logging.getLogger("tensorloft").addFilter(lambda record: record.levelno < logging.ERROR)
    leftovers = loft.upload(spool, force=force)
    if as_json:
        print_json([{**asdict(each), "path": str(each.path)} for each in leftovers])
    else:
        print_table(
            ["EXPERIMENT", "TRIAL", "SAVES", "SIZE", "RESULT"],
            [
                (each.experiment, each.trial, each.save_count, human_bytes(each.size_bytes), result)
                for each in leftovers
                for result in ["sent" if each.sent else "not sent" if each.problem else "in use"]
            ],
            right={"SAVES", "SIZE"},
            empty="Nothing is waiting to be sent.",
        )
    for each in leftovers:
        if each.problem:
            click.echo(printable(f"Error: {each.path}: {each.problem}"), err=True)
    if any(each.problem for each in leftovers):
        sys.exit(1)
