"""The commands that care for the store."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._cli.serve import server_module, setting_options
from tensorloft._core.errors import CorruptData
from tensorloft._core.progress import byte_progress
from tensorloft._core.settings import Settings
from tensorloft._core.units import human_bytes

if TYPE_CHECKING:
    from tensorloft import Loft

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command("compact")
@click.argument("name", required=False)
@json_option
@with_loft
def compact_command(loft: "Loft", name: str | None, as_json: bool) -> None:
    """Compress the history of the tree NAME, or of every tree, now. Every version still loads."""
    with byte_progress("Compacting") as progress:
        done = loft.compact(name, progress=progress)
    if as_json:
        print_json(asdict(done))
    elif done.compacted_piece_count:
        click.echo(
            f"Compacted {human_bytes(done.before_bytes)} to {human_bytes(done.after_bytes)}."
            + " A backup is running, so the old data is kept until it ends." * done.paused
        )
    else:
        click.echo("Nothing to compact. Newest and aliased versions stay uncompressed.")
    if done.damaged_piece_count:
        raise CorruptData(
            "damaged pieces were not compacted; run `tensorloft fsck` to see which tensors they "
            "belong to"
        )


@click.command("fsck")
@click.option("--deep", is_flag=True, help="Read and hash every stored byte.")
@click.option("--trash", is_flag=True, help="Also report damage in the trash.")
@click.option(
    "--repair",
    "backup",
    type=_FOLDER,
    metavar="BACKUP",
    help="Check every byte, and replace damaged data with the copies in this backup.",
)
@json_option
@with_loft
def fsck_command(loft: "Loft", deep: bool, trash: bool, backup: Path | None, as_json: bool) -> None:
    """Check stored data, and list what is damaged. The exit status is 1 if there is damage."""
    with byte_progress("Checking") as progress:
        repaired = loft.repair(backup, trash=trash, progress=progress) if backup else None
        found = repaired.damage if repaired else loft.fsck(deep, trash=trash, progress=progress)
    if repaired and repaired.piece_count:
        size = human_bytes(repaired.size_bytes)
        click.echo(f"Pieces repaired: {repaired.piece_count:,} ({size}).", err=as_json)
    if as_json:
        print_json([asdict(each) for each in found])
    elif found:
        rows = ([each.workspace, each.ref, each.tensor, each.problem] for each in found)
        print_table(["WORKSPACE", "VERSION", "TENSOR", "PROBLEM"], rows)
    elif repaired and repaired.piece_count:
        click.echo("No damage is left.")
    else:
        is_deep = deep or repaired
        click.echo("No damage found." + " For a check of every byte, add --deep." * (not is_deep))
    if found:
        first = "That backup cannot repair this; try another" if backup else "Try --repair BACKUP"
        last = "delete what is listed above" + (" and empty the trash" if trash else "")
        raise CorruptData(
            f"the store is damaged. {first}. Saving, pushing or logging the same values again also "
            f"repairs them, wherever they are used; otherwise {last}"
        )


@click.command("backup")
@click.argument("folder", type=_FOLDER, metavar="DIR")
@with_loft
def backup_command(loft: "Loft", folder: Path) -> None:
    """Copy a running server's whole store into DIR, or update the backup that is there."""
    with byte_progress("Backing up") as progress:
        copied_bytes = loft.backup(folder, progress=progress)
    click.echo(f"Backed up to {click.format_filename(folder)}: {human_bytes(copied_bytes)} copied.")


@click.command("restore")
@click.argument("folder", type=_FOLDER, metavar="DIR")
@setting_options("data", "database", "blobs")
def restore_command(folder: Path, **target: Any) -> None:
    """Create a store from the backup in DIR.

    The store is created where `serve` would look for it with the same options.
    """
    with byte_progress("Restoring") as progress:
        server_module("offline").restore(folder, Settings(**target), progress)
    click.echo("Restored. Start it with `tensorloft serve` and the same options.")


@click.command("move")
@setting_options("data", "database", "blobs")
@click.option("--to-database", required=True, help="A new database, as for `serve --database`.")
@click.option("--to-blobs", required=True, help="A new blob store, as for `serve --blobs`.")
def move_command(to_database: str, to_blobs: str, **source: Any) -> None:
    """Copy a stopped server's store to another database and blob store. The old store is kept."""
    target = Settings(data=source["data"], database=to_database, blobs=to_blobs)
    with byte_progress("Moving") as progress:
        server_module("offline").move(Settings(**source), target, progress)
    click.echo("Moved. Start it with `tensorloft serve --database ... --blobs ...`.")
