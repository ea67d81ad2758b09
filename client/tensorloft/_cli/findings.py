"""`tensorloft findings` and `first-difference`."""

import json
import shlex

import click

from tensorloft._api.loft import Loft
from tensorloft._cli.connect import with_loft
from tensorloft._cli.output import json_option, print_json, print_table
from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.text import printable
from tensorloft._values.structure.paths import dotted


@click.command("findings")
@click.argument("experiment")
@click.argument("trial", required=False)
@click.option("--check", is_flag=True, help="Exit with status 3 if there is an alarm.")
@json_option
@with_loft
def findings_command(
    loft: Loft, experiment: str, trial: str | None, check: bool, as_json: bool
) -> None:
    """Show what went wrong in the weights of a trial, or of every trial of EXPERIMENT.

    The trial may also be written as EXPERIMENT/TRIAL. Checkpoints that the server has not measured
    yet are measured first.
    """
    experiment, names = _trials_meant(loft, experiment, trial)
    found = [(name, each) for name in names for each in loft.get_trial(experiment, name).findings()]
    if as_json:
        fields = "kind", "step", "is_alarm", "message"
        print_json(
            [
                {"trial": name, **{key: getattr(each, key) for key in fields}}
                | {"paths": list(map(dotted, each.paths))}
                for name, each in found
            ]
        )
    elif not found:
        click.echo("Nothing was found.", err=True)
    for name, each in () if as_json else found:
        heading = f"{'Alarm' if each.is_alarm else 'Note'}: {each.kind} at step {each.step}"
        place = printable(f" of {experiment}/{name}")
        click.secho(heading + place, bold=True, fg="red" if each.is_alarm else None)
        indent = {"initial_indent": "  ", "subsequent_indent": "  "}
        click.echo(click.wrap_text(printable(each.message), 100, **indent))  # type: ignore[arg-type]
    if check and any(each.is_alarm for _, each in found):
        raise SystemExit(3)


@click.command("first-difference")
@click.argument("run_a")
@click.argument("run_b")
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=20,
    show_default=True,
    help="How many tensors to list.",
)
@json_option
@with_loft
def first_difference_command(loft: Loft, run_a: str, run_b: str, limit: int, as_json: bool) -> None:
    """Find the first checkpoint at which two runs differ, each written as EXPERIMENT/TRIAL.

    With --json, every tensor that differs is listed, and the output is null if the runs are equal.
    """
    found = loft.first_difference(run_a, run_b)
    if as_json:
        fields = "step", "last_equal_step", "refs", "hparams", "relative_norms"
        print_json(
            found
            and {key: getattr(found, key) for key in fields}
            | {"paths": list(map(dotted, found.paths))}
        )
        return
    if found is None:
        click.echo("The runs are equal at every step at which both have a checkpoint.")
        return
    equal = f"They are equal at step {found.last_equal_step}."
    click.echo(
        f"The runs first differ at step {found.step}, in {len(found.paths):,} "
        f"tensor{'s' * (len(found.paths) > 1)}. "
        + ("No earlier step was saved by both." if found.last_equal_step is None else equal)
        + "\n"
    )
    rows = list(zip(map(dotted, found.paths), found.relative_norms, strict=True))
    print_table(["TENSOR", "RELATIVE"], rows[:limit], right=["RELATIVE"])
    if found.hparams:
        click.echo()
        print_table(
            ["HYPERPARAMETER", printable(run_a), printable(run_b)],
            [
                (name, *(json.dumps(value, ensure_ascii=False) for value in values))
                for name, values in found.hparams.items()
            ],
        )
    if found.refs:
        click.echo(f"\nFor more: tensorloft diff {printable(shlex.join(found.refs))}")


def _trials_meant(loft: Loft, text: str, trial: str | None) -> tuple[str, list[str]]:
    """Either name may itself have a slash, so the experiments that exist decide."""
    if trial is not None:
        return text, [trial]
    try:
        return text, [each.name for each in loft.experiment(text).trials]
    except (NotFound, InvalidInput):
        known = [each.name for each in loft.experiments() if text.startswith(f"{each.name}/")]
        if not known:
            raise
        experiment = max(known, key=len)
        return experiment, [text[len(experiment) + 1 :]]
