"""`tensorloft ls` and `tensorloft rm`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table, print_undo
from tensorloft._core.errors import NotFound
from tensorloft._core.text import printable
from tensorloft._core.units import human_bytes

if TYPE_CHECKING:
    from tensorloft import Loft, Version


@click.command("ls")
@click.argument("name", default="")
@json_option
@with_loft
def ls_command(loft: "Loft", name: str, as_json: bool) -> None:
    """List each tree's newest version.

    With NAME, list the versions of that tree. If there is no such tree, list the trees whose names
    begin with NAME.
    """
    found = _listing(loft, name)
    if as_json:
        print_json([{"ref": version.ref, **asdict(version)} for version in found])
        return
    print_table(
        ["REF", "STEP", "LEAVES", "SIZE", "SAVED", "BY", "ALIASES"],
        (
            [
                v.ref,
                v.step,
                v.leaf_count,
                human_bytes(v.size_bytes),
                v.created,
                v.created_by,
                ", ".join(v.aliases),
            ]
            for v in found
        ),
        right={"STEP", "LEAVES", "SIZE"},
        empty="There are no trees yet. Store one with `tensorloft push FILE NAME`.",
    )


def _listing(loft: "Loft", name: str) -> list["Version"]:
    if not name:
        return loft.trees()
    if "@" in name:
        return [loft.version(name)]
    try:
        return loft.versions(name)
    except NotFound:
        if found := loft.trees(name):
            return found
        raise


@click.command("rm")
@click.argument("refs", nargs=-1, required=True, metavar="REF...")
@click.option("--all", "all_versions", is_flag=True, help="Delete every version of the tree NAME.")
@click.option("--permanent", is_flag=True, help="Skip the trash, for versions that you saved.")
@with_loft
def rm_command(loft: "Loft", refs: tuple[str, ...], all_versions: bool, permanent: bool) -> None:
    """Move the version NAME@N, or with --all the whole tree NAME, to the trash."""
    for ref in refs:
        count = loft.delete(ref, all_versions, permanent=permanent)
        what = f"{count} version{'s' * (count != 1)} of " * all_versions
        click.echo(f"Deleted {what}{printable(ref)}")
    if not permanent:
        print_undo(*refs)
