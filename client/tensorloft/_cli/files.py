"""`push`, `import`, `pull`, `publish` and `show`."""

import json
from typing import TYPE_CHECKING, Final

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.errors import InvalidInput
from tensorloft._core.progress import byte_progress
from tensorloft._core.text import printable
from tensorloft._core.units import human_bytes, size_bytes

if TYPE_CHECKING:
    from tensorloft._api.loft import Loft
    from tensorloft._values.structure.outline import Outline
    from tensorloft._values.table import Table
    from tensorloft._values.versions import Version

_SHOWN_CHARACTERS: Final = 80

_exclude_option = click.option(
    "--exclude",
    metavar="PATTERN",
    multiple=True,
    help="Skip files that match, such as '*.pt' or runs/. May be repeated.",
)


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        return size_bytes(text)
    except InvalidInput as error:
        raise click.BadParameter(str(error)) from None


@click.command("push")
@click.argument("path", type=click.Path(readable=False))
@click.argument("name", required=False)
@click.option("--step", type=int, help="The training step that the weights are from.")
@_exclude_option
@with_loft
def push_command(
    loft: "Loft", path: str, name: str | None, step: int | None, exclude: tuple[str, ...]
) -> None:
    """Store a weights file or a whole folder as a new version of the tree NAME.

    PATH is a safetensors, GGUF, .npy, .npz or PyTorch file, a shard index, or a folder. A folder's
    hidden files are skipped. NAME defaults to the file's stem or the folder's name.
    """
    from tensorloft._formats.detect import default_name

    name = default_name(path) if name is None else name
    with byte_progress(f"Pushing {name}") as report:
        version = loft.push(path, name, step=step, progress=report, exclude=exclude, notice=_tell)
    click.echo(_stored(version))


@click.command("import")
@click.argument("folder", type=click.Path(readable=False))
@click.argument("experiment")
@click.argument("trial", required=False)
@_exclude_option
@with_loft
def import_command(
    loft: "Loft", folder: str, experiment: str, trial: str | None, exclude: tuple[str, ...]
) -> None:
    """Import a folder of checkpoints as a trial, each at its step.

    FOLDER has subfolders such as checkpoint-500 or 500. A Hugging Face Trainer's curves are
    imported too. TRIAL defaults to the folder's name. Running the command again adds only what is
    new.
    """
    from tensorloft._formats.detect import default_name

    trial = default_name(folder) if trial is None else trial
    with byte_progress(f"Importing {trial}") as report:
        versions = loft.import_run(
            folder, experiment, trial, exclude=exclude, notice=_tell, progress=report
        )
    for version in versions:
        click.echo(f"Step {version.step}. {_stored(version)}")
    if not versions:
        click.echo("There are no new checkpoints to import.")


def _stored(version: "Version") -> str:
    return (
        f"Stored {printable(version.ref)}: {human_bytes(version.size_bytes)}, of which "
        f"{human_bytes(version.sent_bytes)} had to be sent."
    )


def _tell(text: str) -> None:
    click.echo(printable(text[:1].upper() + text[1:]), err=True)


@click.command("pull")
@click.argument("ref")
@click.argument("file", type=click.Path(readable=False))
@click.option("--path", metavar="NAME", help="Write only this part, such as model or layers.0.")
@click.option(
    "--shard-size",
    metavar="SIZE",
    callback=_size,
    help="Split into files of at most this size, such as 5GB.",
)
@click.option("--dequantize", is_flag=True, help="Write quantised tensors as float32.")
@click.option(
    "--include",
    metavar="PATTERN",
    multiple=True,
    help="Write only the files of a folder that match.",
)
@_exclude_option
@with_loft
def pull_command(
    loft: "Loft",
    ref: str,
    file: str,
    path: str | None,
    shard_size: int | None,
    dequantize: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
) -> None:
    """Write a version to a weights file or a folder.

    FILE ends in .safetensors, .gguf, .npz or .npy, or is a folder, written with a final /. A folder
    receives every file of a pushed folder, or else the shards or splits that the model was pushed
    as.
    """
    keys: tuple[object, ...] = ()
    if path is not None:
        from tensorloft._api.loading import open_version

        opened = open_version(loft._session, ref)
        ref, keys = opened.version.ref, _path_named(opened.outline, path.strip())
    with byte_progress(f"Pulling {ref}") as report:
        written = loft.pull(
            ref,
            file,
            path=keys,
            shard_bytes=shard_size,
            dequantize=dequantize,
            progress=report,
            include=include,
            exclude=exclude,
        )
    for each in written:
        click.echo(f"Wrote {printable(str(each))} ({human_bytes(each.stat().st_size)}).")


@click.command("publish")
@click.argument("ref")
@click.argument("name")
@click.option(
    "--path", metavar="NAME", help="The part of the tree that holds the model, such as model."
)
@click.option(
    "--files", metavar="REF_OR_FOLDER", help="Where to take the config and tokenizer from."
)
@click.option(
    "--shard-size",
    metavar="SIZE",
    callback=_size,
    help="Maximum size of each weights file.  [default: 5GB]",
)
@with_loft
def publish_command(
    loft: "Loft", ref: str, name: str, path: str | None, files: str | None, shard_size: int | None
) -> None:
    """Make a model folder of the tensors of REF, as a new version of the tree NAME.

    No tensor is copied. Hugging Face's libraries load the result from the server, and `pull`
    writes it as safetensors with its config and tokenizer.
    """
    keys = () if path is None else path.strip()
    version = loft.publish(ref, name, path=keys, files=files, shard_bytes=shard_size, notice=_tell)
    click.echo(_stored(version))


def _path_named(outline: "Outline", name: str) -> tuple[object, ...]:
    """Return the path whose flat name is `name`. Its keys may have dots of their own."""
    found, pending = [], [(outline.root, f"{name}.")]
    while pending:
        node, rest = pending.pop()
        if not rest:
            found.append(outline.path_of(node))
        for key, child in zip(outline.keys(node), outline.children(node), strict=True):
            if rest.startswith(f"{key!s}."):
                pending.append((child, rest.removeprefix(f"{key!s}.")))
    if len(found) > 1:
        raise click.BadParameter(f"{name!r} may mean {found[0]} or {found[1]}", param_hint="--path")
    return found[0] if found else (name,)  # Pulling that fails, and tells what there is.


@click.command("show")
@click.argument("ref")
@json_option
@with_loft
def show_command(loft: "Loft", ref: str, as_json: bool) -> None:
    """Show a version, its tensors in the order that a model reads them, and its files."""
    from tensorloft._api.loading import open_version
    from tensorloft._values.table import table_of
    from tensorloft._values.weights.models import version_files

    opened = open_version(loft._session, ref)
    table = table_of(opened.outline)
    rows = [table.tensors[index] for index in table.read_order()]
    if as_json:
        fields = ("name", "dtype", "shape", "dims", "type_id", "size_bytes")
        print_json([{field: getattr(row, field) for field in fields} for row in rows])
        return
    _print_facts(opened.version, opened.outline, table)
    if rows:
        click.echo()
        cells = [(row.name, row.dtype, row.shape, human_bytes(row.size_bytes)) for row in rows]
        print_table(("TENSOR", "DTYPE", "SHAPE", "SIZE"), cells, right={"SIZE"})
    if values := _plain_leaves(opened.outline):
        click.echo()
        print_table(("LEAF", "VALUE"), values)
    if files := version_files(opened.outline, opened.version.ref):
        click.echo()
        sizes = [(path, human_bytes(file.size_bytes)) for path, file in files.items()]
        print_table(("FILE", "SIZE"), sizes, right={"SIZE"})


def _print_facts(version: "Version", outline: "Outline", table: "Table") -> None:
    facts = {
        "Version": version.ref,
        "Created": f"{version.created.astimezone():%Y-%m-%d %H:%M:%S}",
        "Step": version.step,
        "Saved by": version.created_by or None,
        "Aliases": ", ".join(version.aliases) or None,
        "Metrics": ", ".join(f"{tag} {value:g}" for tag, value in version.metrics.items()) or None,
        "Inputs": ", ".join(version.inputs) or None,
        "Size": human_bytes(version.size_bytes),
        "Tensors": f"{len(table.tensors):,}",
        "Blocks": table.blocks or None,
        "Format": outline.manifest.origin.format or None,
        "Metadata": json.dumps(version.metadata, ensure_ascii=False) if version.metadata else None,
    }
    for label, value in facts.items():
        if value is not None:
            click.echo(f"{label:<9} {printable(str(value))}")


def _plain_leaves(outline: "Outline") -> list[tuple[str, str]]:
    from tensorloft._values.structure.literals import decode_literal

    rows = []
    for name, leaf in zip(outline.flat_names(), outline.manifest.leaves, strict=True):
        if leaf.HasField("callback"):
            rows.append((name, "a host callback"))
        elif leaf.HasField("literal"):
            try:
                text = repr(decode_literal(leaf.literal))
            except ValueError:  # Python will not spell out an integer of thousands of digits.
                text = "a very large number"
            cut = len(text) > _SHOWN_CHARACTERS
            rows.append((name, f"{text[:_SHOWN_CHARACTERS]}..." if cut else text))
    return rows
