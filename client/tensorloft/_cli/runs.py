"""`sync`, `scalars`, `experiment` and `trial`."""

import itertools
import json
import math
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Final

import click

from tensorloft._cli.connect import with_loft
from tensorloft._cli.logs import logs_command
from tensorloft._cli.output import json_option, print_json, print_table, print_undo
from tensorloft._core.errors import NotFound, QuotaExceeded, StorageFull, Unavailable
from tensorloft._core.metric_names import mode_of
from tensorloft._core.progress import byte_progress
from tensorloft._core.text import printable

if TYPE_CHECKING:
    from tensorloft import Loft, Scalars, TrialSummary

_FORMULA_STARTS: Final = ("=", "+", "-", "@")
_FIGURES: Final = {"last": "last", "min": "least", "max": "greatest"}
_ROWS_A_WRITE: Final = 10_000
_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")

_Curves = Iterable[tuple[str, str, "Scalars"]]


@click.command()
@click.argument("logdir", type=click.Path())
@click.option(
    "--experiment", "-e", help="Experiment name.  [default: the name of the folder or project]"
)
@click.option("--follow", "-f", is_flag=True, help="Keep sending new data until Ctrl-C.")
@with_loft
def sync_command(loft: "Loft", logdir: str, experiment: str | None, follow: bool) -> None:
    """Send the runs in LOGDIR to the server. Nothing is ever stored twice.

    LOGDIR is a folder of event files, a `wandb` or `mlruns` folder, or an `mlflow.db`.
    """
    told = set()

    def notice(text: str) -> None:
        if text not in told:
            told.add(text)
            click.echo(f"Warning: {printable(text)}", err=True)

    # Following goes on to wait for a server that is away, or for a run that has not begun.
    with suppress(*([Unavailable, StorageFull, QuotaExceeded, NotFound] if follow else [])):
        with byte_progress("Sending") as progress:
            synced = loft.sync(logdir, experiment, notice=notice, progress=progress)
        trials = _counted(len(synced.trials), "trial")
        click.echo(f"Experiment {printable(synced.name)} (id {synced.id}) is up to date: {trials}.")
    if follow:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            click.echo("Following; Ctrl-C stops.", err=True)
            loft.sync(logdir, experiment, follow=True, notice=notice)


@click.command()
@click.argument("experiment")
@click.option("--trial", "trials", multiple=True, help="Only this trial; may be repeated.")
@click.option("--tag", "tags", multiple=True, help="Only this tag; may be repeated.")
@click.option("--raw", is_flag=True, help="Print every point, in the order written.")
@click.option("--min-step", type=int, help="The first step to include.")
@click.option("--max-step", type=int, help="The last step to include.")
@click.option("--attempt", type=int, help="Only what this attempt logged, even if abandoned.")
@click.option(
    "--samples", type=int, help="At most this many points for each curve, keeping its extremes."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json"], case_sensitive=False),
    default="csv",
    show_default=True,
)
@json_option
@with_loft
def scalars_command(
    loft: "Loft",
    experiment: str,
    trials: Sequence[str],
    tags: Sequence[str],
    raw: bool,
    form: str,
    as_json: bool,
    **bounds: int | None,
) -> None:
    """Print the scalars of EXPERIMENT: trial, tag, step, wall_time and value for each point."""
    from tensorloft._api.dataframes import require_tags
    from tensorloft._api.runs import read_curves

    chosen: Iterable[str | None] = dict.fromkeys(trials) or [None]
    listed = [each for trial in chosen for each in loft.series(experiment, trial)]
    found = sorted((each.trial, each.tag) for each in listed if each.plugin == "scalars")
    require_tags(tags, [tag for _, tag in found], experiment)
    places = [(trial, tag) for trial, tag in found if not tags or tag in tags]
    read = read_curves(loft._session, experiment, places, raw, **bounds)
    curves = ((*place, curve) for place, curve in zip(places, read, strict=True))
    first = list(itertools.islice(curves, 1))  # A refused query then prints nothing.
    lines = _json_lines if as_json or form == "json" else _csv_lines
    for text in lines(itertools.chain(first, curves)):
        sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


@click.group()
def experiment_command() -> None:
    """List, rank, rename and delete experiments."""


@experiment_command.command("list")
@json_option
@with_loft
def list_experiments(loft: "Loft", as_json: bool) -> None:
    """List the workspace's experiments."""
    experiments = loft.experiments()
    if as_json:
        return print_json([asdict(each) for each in experiments])
    return print_table(
        ["ID", "NAME", "TRIALS", "CREATED"],
        [(each.id, each.name, len(each.trials), each.created) for each in experiments],
        right=["ID", "TRIALS"],
        empty="No experiments yet; `tensorloft sync LOGDIR` makes one.",
    )


@experiment_command.command()
@click.argument("experiment")
@click.argument("tag")
@click.option(
    "--mode",
    type=click.Choice(["min", "max"], case_sensitive=False),
    help="Whether the lowest or the highest value is best.  [default: guessed from TAG, otherwise "
    "min]",
)
@click.option("--last", is_flag=True, help="Rank by the last value, not the best one.")
@json_option
@with_loft
def rank(
    loft: "Loft", experiment: str, tag: str, mode: str | None, last: bool, as_json: bool
) -> None:
    """List the trials of EXPERIMENT by the scalar TAG, best first.

    The table shows the hyperparameters that differ between the trials. With --json, all
    hyperparameters are included.
    """
    from tensorloft._api.dataframes import require_tags

    summaries = loft.summary(experiment, tag)
    if not any(each.scalars for each in summaries):
        listed = loft.series(experiment)
        require_tags([tag], [each.tag for each in listed if each.plugin == "scalars"], experiment)
    mode = mode or mode_of(tag) or "min"
    measure = "last" if last else {"min": "least", "max": "greatest"}[mode]

    def badness(summary: "TrialSummary") -> tuple[bool, float]:
        value = getattr(summary.scalars.get(tag), measure, math.nan)
        return (True, 0) if math.isnan(value) else (False, value if mode == "min" else -value)

    summaries.sort(key=badness)
    if as_json:
        return print_json([asdict(each) for each in summaries])
    fields = "last", "least", "greatest", "last_step"
    names = _differing([each.hparams for each in summaries if each.hparams])
    numbers = [field.upper().replace("_", " ") for field in fields]
    rows = [
        [
            each.name,
            *(getattr(each.scalars.get(tag), field, None) for field in fields),
            *map(each.hparams.get, names),
        ]
        for each in summaries
    ]
    return print_table(["TRIAL", *numbers, *map(printable, names)], rows, right=numbers)


@experiment_command.command("rename")
@click.argument("name")
@click.argument("new_name")
@with_loft
def rename_experiment(loft: "Loft", name: str, new_name: str) -> None:
    """Rename an experiment. Its id, boards and checkpoints are kept."""
    click.echo(f"Renamed to {printable(loft.rename_experiment(name, new_name).name)}.")


_checkpoints_option = click.option(
    "--checkpoints",
    is_flag=True,
    help="Also delete the checkpoints that have no alias. Restoring brings them back too.",
)


@experiment_command.command("delete")
@click.argument("name")
@_checkpoints_option
@_yes_option
@with_loft
def delete_experiment(loft: "Loft", name: str, checkpoints: bool, yes: bool) -> None:
    """Move an experiment and all that its trials logged to the trash."""
    trials = _counted(len(loft.experiment(name).trials), "trial")
    _confirm(
        yes, f"experiment {printable(name)}, with {trials}" + " and the checkpoints" * checkpoints
    )
    loft.delete_experiment(name, checkpoints=checkpoints)
    _print_deleted(name, checkpoints)
    print_undo(name)


@click.group()
def trial_command() -> None:
    """Find, inspect, label, rename and delete trials."""


trial_command.add_command(logs_command)


@trial_command.command("list")
@click.argument("experiment", required=False)
@click.option("--where", help="A condition, such as \"lr < 0.01 and state == 'finished'\".")
@click.option("--order-by", help="What to sort by, such as \"min('val/loss')\".")
@click.option("--limit", type=click.IntRange(0), help="List at most this many.")
@click.option("--tag", "tags", multiple=True, help="Also show this scalar; may be repeated.")
@json_option
@with_loft
def list_trials(
    loft: "Loft",
    experiment: str | None,
    where: str | None,
    order_by: str | None,
    limit: int | None,
    tags: Sequence[str],
    as_json: bool,
) -> None:
    """List the trials of EXPERIMENT, or of every experiment.

    A search also shows the hyperparameters and scalars that its expressions name.
    """
    experiments = loft.experiments() if experiment is None else [loft.experiment(experiment)]
    trials = {trial.id: trial for each in experiments for trial in each.trials}
    summaries: dict[int, TrialSummary] = {}
    if where or order_by or tags:
        summaries = {each.id: each for each in loft.trials(experiment, where, order_by, limit)}
        trials = {each: trials[each] for each in summaries if each in trials}
    shown = list(trials.values())[:limit]
    if as_json:
        more = {each.id: asdict(each) for each in summaries.values()}
        return print_json([{**asdict(each), **more.get(each.id, {})} for each in shown])

    def named(names: Iterable[str]) -> list[str]:
        text = f"{where or ''} {order_by or ''}"
        pattern = r"(?<![\w/.]){}(?![\w/.])"
        return sorted(n for n in set(names) if re.search(pattern.format(re.escape(n)), text))

    hparams = named(name for each in summaries.values() for name in each.hparams)
    tags = [*dict.fromkeys([*tags, *named(t for each in summaries.values() for t in each.scalars)])]
    figures = [(tag, *each) for tag in tags for each in _FIGURES.items()]
    numbers = [printable(f"{function}({tag})") for tag, function, _ in figures]
    has_labels = any(each.labels for each in shown)
    rows = [
        [
            *(each.id, each.experiment, each.name, each.state, each.user, each.updated),
            *[", ".join(each.labels)] * has_labels,
            *(summaries[each.id].hparams.get(name) for name in hparams),
            *(getattr(summaries[each.id].scalars.get(tag), name, None) for tag, _, name in figures),
        ]
        for each in shown
    ]
    columns = ["ID", "EXPERIMENT", "NAME", "STATE", "USER", "UPDATED"]
    columns += ["LABELS"] * has_labels + list(map(printable, hparams))
    empty = "No trial matches." if where else "No trials yet."
    return print_table([*columns, *numbers], rows, right=["ID", *numbers], empty=empty)


@trial_command.command()
@click.argument("experiment")
@click.argument("name")
@json_option
@with_loft
def attempts(loft: "Loft", experiment: str, name: str, as_json: bool) -> None:
    """List a trial's attempts: one for each process of each launch."""
    found = loft.get_trial(experiment, name).attempts()
    if as_json:
        return print_json([asdict(each) for each in found])
    return print_table(
        ["ID", "STATE", "USER", "HOST", "BEGAN", "RESUMED FROM", "COMMIT", "COMMAND", "ERROR"],
        [
            (
                *(each.id, each.state + ", abandoned" * each.abandoned, each.user, each.host),
                *(each.began, each.resumed_from),
                (each.git_commit or "")[:10] + " (dirty)" * bool(each.git_dirty),
                each.command,
                (each.error or "").partition("\n")[0],
            )
            for each in found
        ],
        right=["ID"],
        empty="No attempts are recorded: the trial came from event files, or from a client that "
        "reports no attempts.",
    )


@trial_command.command()
@click.argument("experiment")
@click.argument("name")
@click.option("--label", "added", multiple=True, help="Add this label; may be repeated.")
@click.option(
    "--remove-label", "removed", multiple=True, help="Remove this label; may be repeated."
)
@click.option("--note", help="Replace the note. An empty string clears it.")
@with_loft
def annotate(
    loft: "Loft",
    experiment: str,
    name: str,
    added: Sequence[str],
    removed: Sequence[str],
    note: str | None,
) -> None:
    """Change a trial's labels or its note, and print them."""
    trial = loft.get_trial(experiment, name)
    labels = trial.labels
    if unknown := [each for each in removed if each not in labels]:
        raise NotFound(f"trial {name!r} has no label {unknown[0]!r}; it has {labels or 'none'}")
    labels = [*(each for each in labels if each not in removed), *added]
    trial.annotate(labels if added or removed else None, note)
    click.echo(printable(f"Labels: {', '.join(trial.labels)}\nNote: {trial.note}", keep_lines=True))


@trial_command.command("rename")
@click.argument("experiment")
@click.argument("name")
@click.argument("new_name")
@with_loft
def rename_trial(loft: "Loft", experiment: str, name: str, new_name: str) -> None:
    """Rename a trial. Its id, boards and checkpoints are kept."""
    click.echo(f"Renamed to {printable(loft.rename_trial(experiment, name, new_name).name)}.")


@trial_command.command("delete")
@click.argument("experiment")
@click.argument("name")
@_checkpoints_option
@_yes_option
@with_loft
def delete_trial(loft: "Loft", experiment: str, name: str, checkpoints: bool, yes: bool) -> None:
    """Move a trial and all that it logged to the trash."""
    parts = f"{len(loft.series(experiment, name))} series" + " and the checkpoints" * checkpoints
    _confirm(yes, f"trial {printable(name)}, with {parts}")
    loft.delete_trial(experiment, name, checkpoints=checkpoints)
    _print_deleted(name, checkpoints)
    print_undo(f"{experiment}/{name}")


def _differing(configs: Sequence[Mapping[str, object]]) -> list[str]:
    names = sorted({name for each in configs for name in each})
    return [name for name in names if len({repr(each.get(name)) for each in configs}) > 1]


def _print_deleted(name: str, checkpoints: bool) -> None:
    kept = "Checkpoints with an alias" if checkpoints else "Its checkpoints"
    click.echo(f"Deleted {printable(name)}. {kept} stay; `tensorloft ls` lists them.")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _confirm(yes: bool, what: str) -> None:
    if not yes and sys.stdin.isatty():
        click.confirm(f"Delete {what}?", abort=True, err=True)


def _rows(curve: "Scalars") -> Iterator[Iterator[tuple[int, float, float]]]:
    for start in range(0, len(curve), _ROWS_A_WRITE):
        columns = curve.steps, curve.wall_times, curve.values
        yield zip(*(each[start : start + _ROWS_A_WRITE].tolist() for each in columns), strict=True)


def _csv_lines(curves: _Curves) -> Iterator[str]:
    yield "trial,tag,step,wall_time,value\n"
    for trial, tag, curve in curves:
        names = f"{_csv_text(trial)},{_csv_text(tag)}"
        for rows in _rows(curve):
            yield "".join([f"{names},{step},{time!r},{value!r}\n" for step, time, value in rows])


def _csv_text(text: str) -> str:
    """Quote a cell, with an apostrophe first if a spreadsheet would run it as a formula."""
    if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")):
        text = "'" + text
    text = printable(text) if sys.stdout.isatty() else text
    return '"' + text.replace('"', '""') + '"' if any(c in text for c in ',;"\t\r\n') else text


def _json_lines(curves: _Curves) -> Iterator[str]:
    """Yield one array, a point a line."""
    before = "[\n"
    for trial, tag, curve in curves:
        names = f'"trial": {json.dumps(trial)}, "tag": {json.dumps(tag)}'
        for rows in _rows(curve):
            yield before + ",\n".join(
                f'{{{names}, "step": {step}, "wall_time": {_json_number(time)}, '
                f'"value": {_json_number(value)}}}'
                for step, time, value in rows
            )
            before = ",\n"
    yield "[]\n" if before == "[\n" else "\n]\n"


def _json_number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'"{json.dumps(value)}"'
