"""`tensorloft stats`, `diff` and `compute`."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

from tensorloft._api.loft import Loft
from tensorloft._api.program_calls import Batch
from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.errors import InvalidInput
from tensorloft._core.text import printable, trimmed
from tensorloft._core.units import human_bytes
from tensorloft._values.statistics import LeafDiff, TensorStats
from tensorloft._values.structure.flatten import flatten_tree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import dotted


@click.command("stats")
@click.argument("ref")
@click.option("--nonfinite", is_flag=True, help="Only the tensors with a NaN or an infinity.")
@json_option
@with_loft
def stats_command(loft: Loft, ref: str, nonfinite: bool, as_json: bool) -> None:
    """Summarise each tensor of a version. NaN and infinities are counted separately."""
    rows = [
        each
        for each in loft.stats(ref).values()
        if not nonfinite or each.nan_count + each.inf_count
    ]
    if as_json:
        _print_records(rows)
        return
    figures = ["MIN", "MAX", "MEAN", "STD", "NORM", "NAN", "INF"]
    print_table(
        ["TENSOR", "DTYPE", "SHAPE", *figures],
        [
            [dotted(row.path), row.dtype, list(row.shape), *dataclasses.astuple(row)[3:]]
            for row in rows
        ],
        right=figures,
        empty="Every value is finite." if nonfinite else "The version has no tensors.",
    )


@click.command("diff")
@click.argument("ref_a")
@click.argument("ref_b")
@click.option(
    "--path",
    default="",
    help="Compare only what is under this path, such as model.layers.3 or a file.",
)
@click.option("--limit", type=click.IntRange(1), help="Show only this many rows.")
@json_option
@with_loft
def diff_command(
    loft: Loft, ref_a: str, ref_b: str, path: str, limit: int | None, as_json: bool
) -> None:
    """Show what differs from REF_A to REF_B, with the model's largest changes first."""
    rows = loft.diff(ref_a, ref_b, trimmed(path) or (), limit).values()
    if as_json:
        _print_records(rows)
        return
    figures = ["MAX ABS", "MEAN ABS", "NORM", "RELATIVE", "CHANGED", "NONFINITE"]
    print_table(
        ["LEAF", "STATUS", "WHAT", *figures],
        [
            [
                row.file or dotted(row.path),
                row.status,
                " -> ".join(dict.fromkeys(filter(None, [row.before, row.after]))),
                *(row.max_abs, row.mean_abs, row.norm, row.relative_norm, row.changed_count),
                _nonfinite_sides(row),
            ]
            for row in rows
        ],
        right=figures,
        empty="Nothing differs.",
    )


# An expression may begin with a minus sign.
@click.command("compute", context_settings={"ignore_unknown_options": True})
@click.argument("expression")
@click.argument("bindings", nargs=-1, metavar="NAME=REF...")
@click.option("--batch", multiple=True, metavar="NAME", help="Run once for each ref of NAME.")
@click.option("--map-leaves", is_flag=True, help="Evaluate for each tensor of the trees.")
@click.option(
    "--save-as", metavar="TREE", help="Save the result as a version instead of printing it."
)
@json_option
@with_loft
def compute_command(
    loft: Loft,
    expression: str,
    bindings: tuple[str, ...],
    batch: tuple[str, ...],
    map_leaves: bool,
    save_as: str | None,
    as_json: bool,
) -> None:
    """Evaluate a Python expression on the server, with NumPy as np.

    A NAME that is given more than once is a list of trees.

    \b
    tensorloft compute 'norm(b["w"] - a["w"])' a=model@1 b=model@2
    tensorloft compute 'sum(m) / len(m)' m=model@1 m=model@2 --map-leaves --save-as mean
    """
    result = loft.compute(expression, _inputs(bindings, batch), save_as, map_leaves)
    if as_json:
        ref = result.version and result.version.ref
        print_json(
            {"value": _as_json(result.value), "tensors_read": result.tensors_read, "ref": ref}
        )
    elif result.version:
        click.echo(
            f"Saved {printable(result.version.ref)} ({human_bytes(result.version.size_bytes)})"
        )
    else:
        _print_value(result.value)


def _inputs(bindings: Iterable[str], batch: Iterable[str]) -> dict[str, object]:
    refs: dict[str, list[str]] = {}
    for binding in bindings:
        name, equals, ref = map(trimmed, binding.partition("="))
        if not (equals and name.isidentifier()):
            raise InvalidInput(f"{binding!r} is not an option or NAME=REF, as in a=model@3")
        refs.setdefault(name, []).append(ref)
    inputs: dict[str, object] = {name: each if each[1:] else each[0] for name, each in refs.items()}
    for name in map(trimmed, batch):
        if name not in refs:
            raise InvalidInput(f"--batch {name} has no refs; add {name}=REF for each member")
        inputs[name] = Batch(refs[name])
    return inputs


def _nonfinite_sides(row: LeafDiff) -> str | int | None:
    if not row.nonfinite_count:
        return row.nonfinite_count
    return f"{row.nonfinite_before_count} -> {row.nonfinite_after_count}"


def _print_records(rows: Iterable[TensorStats | LeafDiff]) -> None:
    print_json([{"name": getattr(e, "file", None) or dotted(e.path), **_as_json(e)} for e in rows])


def _print_value(value: object) -> None:
    """Print a single value bare, and a tree as a row for each leaf."""
    manifest, leaves = flatten_tree(value)
    if not leaves or leaves[0] is value:
        click.echo(printable(str(value), keep_lines=True))
        return
    for _ in leaves:
        manifest.leaves.add().literal.SetInParent()
    rows = zip(map(dotted, Outline(manifest).paths), leaves, strict=True)
    print_table(["LEAF", "VALUE"], [(name, " ".join(str(leaf).split())) for name, leaf in rows])


def _as_json(value: Any) -> Any:
    """Return `value` as what JSON can hold."""
    if isinstance(value, np.ndarray | np.generic):
        listed = value.tolist()
        return str(listed) if isinstance(listed, np.generic) else _as_json(listed)
    if isinstance(value, SimpleNamespace):
        return _as_json(vars(value))
    if dataclasses.is_dataclass(value):
        return {
            each.name: _as_json(getattr(value, each.name)) for each in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_as_json(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)
