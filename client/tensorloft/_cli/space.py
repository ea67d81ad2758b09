"""The commands that show where space goes, and get it or its contents back."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.text import printable
from tensorloft._core.units import human_bytes

if TYPE_CHECKING:
    from tensorloft import Loft, Usage


@click.command("usage")
@click.option(
    "--by",
    type=click.Choice(["user", "experiment", "tree"], case_sensitive=False),
    help="Show a row for each user, experiment or tree, the largest first. Shared data counts in "
    "every row.",
)
@json_option
@with_loft
def usage_command(loft: "Loft", by: str | None, as_json: bool) -> None:
    """Report the space that is used, and what sharing tensors and compaction save."""
    if by:
        _print_breakdown(loft, by, as_json)
        return
    rows = loft.usage()
    if as_json:
        print_json([{**asdict(r), "saved_bytes": r.logical_bytes - r.live_bytes} for r in rows])
        return
    columns = "TREES VERSIONS SIZE SHARED COMPACTED MEDIA CATALOG USED TRASH QUOTA GARBAGE STORED"
    print_table(["WORKSPACE", *columns.split()], map(_usage_cells, rows), right=columns.split())
    disk = loft.disk_usage()
    if disk.database_bytes is not None:
        free = "" if disk.free_bytes is None else f", and {human_bytes(disk.free_bytes)} is free"
        click.echo(f"\nThe whole database takes {human_bytes(disk.database_bytes)}{free}.")
    for row in rows:
        if row.refusal_time:
            click.echo(
                f"Writes to {printable(row.workspace)} were refused ({row.refusal_reason}) at "
                f"{row.refusal_time.astimezone():%Y-%m-%d %H:%M}."
            )


def _usage_cells(row: "Usage") -> list[object]:
    sizes = (
        *(row.logical_bytes, row.logical_bytes - row.plain_bytes, row.plain_bytes - row.live_bytes),
        *(row.media_bytes, row.catalog_bytes, row.used_bytes, row.trash_bytes),
        *(row.quota_bytes, row.garbage_bytes, row.stored_bytes),
    )
    shown = ("none" if each is None else human_bytes(max(each, 0)) for each in sizes)
    return [row.workspace, row.tree_count, row.version_count, *shown]


def _print_breakdown(loft: "Loft", by: str, as_json: bool) -> None:
    rows = loft.usage_by(by)
    if as_json:
        print_json([{by: r.name, **asdict(r), "used_bytes": r.used_bytes} for r in rows])
        return
    figures = ["VERSIONS", "TENSORS", "SERIES", "USED"]
    lines = (
        [
            *(row.workspace, row.name or "(none)", row.version_count),
            *map(human_bytes, (row.version_bytes, row.series_bytes, row.used_bytes)),
        ]
        for row in rows
    )
    print_table(["WORKSPACE", by.upper(), *figures], lines, figures, "Nothing is stored.")


@click.group()
def trash_command() -> None:
    """List and restore deleted versions, trials and experiments."""


@trash_command.command("list")
@click.argument("words", nargs=-1)
@json_option
@with_loft
def list_trash(loft: "Loft", words: tuple[str, ...], as_json: bool) -> None:
    """List what can be restored, the most recently deleted first.

    WORDS are searched for in names, kinds and users.
    """
    found = loft.trash(" ".join(words))
    if as_json:
        print_json([asdict(each) for each in found])
        return
    lines = (
        [
            e.id,
            e.name + f" (checkpoints: {e.checkpoint_count})" * bool(e.checkpoint_count),
            e.size_bytes and human_bytes(e.size_bytes),
            e.deleted_by,
            e.deleted,
            e.expires,
        ]
        for e in found
    )
    columns = ["ID", "NAME", "SIZE", "DELETED BY", "DELETED", "EXPIRES"]
    print_table(columns, lines, ["SIZE"], "Nothing matches." if words else "The trash is empty.")


@trash_command.command("restore")
@click.argument("targets", nargs=-1, required=True, metavar="NAME_OR_ID...")
@click.option("--as", "name", metavar="NAME", help="A new name for the trial or the experiment.")
@with_loft
def restore_from_trash(loft: "Loft", targets: tuple[str, ...], name: str | None) -> None:
    """Restore NAME@N, EXPERIMENT/TRIAL, EXPERIMENT, or what was last deleted from a tree."""
    for target in targets:
        count = loft.undelete(target, name=name)
        restored = printable(f"{target} as {name}" if name else target)
        click.echo(f"Restored {restored}" + f" ({count} entries)" * (count > 1))


@click.command("gc")
@click.option(
    "--empty-trash", is_flag=True, help="First permanently delete the trash of every workspace."
)
@json_option
@with_loft
def gc_command(loft: "Loft", empty_trash: bool, as_json: bool) -> None:
    """Free unused storage now. Whatever can be restored from the trash is kept."""
    done = loft.gc(empty_trash=empty_trash)
    if as_json:
        print_json(asdict(done))
    elif done.paused:
        click.echo("A backup is running, so blobs are kept until it ends.")
    else:
        click.echo(
            f"Freed {human_bytes(done.freed_bytes + done.catalog_freed_bytes)}. Removed from the "
            f"trash: {done.emptied_count}; blobs removed: {done.removed_blob_count}; packs "
            f"rewritten: {done.rewritten_pack_count}; abandoned uploads: "
            f"{done.abandoned_upload_count}."
        )
