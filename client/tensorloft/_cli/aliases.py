"""`tensorloft alias`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.text import printable

if TYPE_CHECKING:
    from tensorloft import Loft

_expected_option = click.option(
    "--expected",
    type=click.IntRange(0),
    metavar="N",
    help="Only if the alias now points at version N; 0 means that it must not exist yet.",
)


@click.group()
def alias_command() -> None:
    """Name versions, as in model@production."""


@alias_command.command("set")
@click.argument("ref")
@click.argument("alias")
@_expected_option
@with_loft
def set_alias(loft: "Loft", ref: str, alias: str, expected: int | None) -> None:
    """Point ALIAS at the version REF."""
    version = loft.alias(ref, alias, expected=expected)
    click.echo(printable(f"{version.name}@{alias.strip()} is now {version.ref}."))


@alias_command.command("remove")
@click.argument("ref", metavar="NAME@ALIAS")
@_expected_option
@with_loft
def remove_alias(loft: "Loft", ref: str, expected: int | None) -> None:
    """Remove an alias. The version that it points at is kept."""
    loft.unalias(ref, expected=expected)
    click.echo(f"Removed {printable(ref)}.")


@alias_command.command()
@click.argument("ref", metavar="NAME[@ALIAS]")
@json_option
@with_loft
def history(loft: "Loft", ref: str, as_json: bool) -> None:
    """List who has moved an alias, or any alias of a tree, and when."""
    changes = loft.alias_history(ref)
    if as_json:
        return print_json([asdict(each) for each in changes])
    return print_table(
        ["TIME", "ALIAS", "VERSION", "USER"],
        [(each.time, each.alias, each.ref or "(removed)", each.user) for each in changes],
        empty="No alias has been set.",
    )
