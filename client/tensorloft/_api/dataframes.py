"""Trials and their curves as pandas DataFrames."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

import numpy as np

from tensorloft._api import runs
from tensorloft._api.run_records import TrialSummary
from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.names import names_near

_OWN_COLUMNS: Final = (
    *("id", "experiment", "name", "state", "user"),
    *("created", "updated", "labels", "note"),
)


def of_trials(found: Sequence[TrialSummary]) -> Any:
    """A name that an earlier column has taken is written as a search would write it."""
    pandas = _pandas()
    columns: dict[str, Any] = {name: [getattr(e, name) for e in found] for name in _OWN_COLUMNS}
    for name in sorted({name for each in found for name in each.hparams}):
        values = [each.hparams.get(name) for each in found]
        would_round = any(isinstance(each, int) and abs(each) > 2**53 for each in values)
        column = pandas.Series(values, dtype=object if would_round else None)
        columns[f"hparam({name!r})" if name in columns else name] = column
    for tag in sorted({tag for each in found for tag in each.scalars}):
        last = f"last({tag!r})" if tag in columns else tag
        for name, figure in (
            (last, "last"),
            (f"min({tag!r})", "least"),
            (f"max({tag!r})", "greatest"),
        ):
            columns[name] = [getattr(each.scalars.get(tag), figure, np.nan) for each in found]
    return pandas.DataFrame(columns)


def of_scalars(
    session: Session,
    experiment: str,
    trials: str | Iterable[str],
    tags: str | Iterable[str],
    samples: int | None,
) -> Any:
    pandas, wanted = _pandas(), set(_listed(tags))
    chosen: Iterable[str | None] = dict.fromkeys(_listed(trials)) or [None]
    found = [
        each
        for trial in chosen
        for each in runs.list_series(session, experiment, trial)
        if each.plugin == "scalars"
    ]
    require_tags(wanted, [each.tag for each in found], experiment)
    places = sorted((each.trial, each.tag) for each in found if not wanted or each.tag in wanted)
    curves = list(runs.read_curves(session, experiment, places, samples=samples))
    names = np.array(places, object).reshape(-1, 2).repeat(list(map(len, curves)), axis=0)
    return pandas.DataFrame(
        {
            "trial": names[:, 0],
            "tag": names[:, 1],
            "step": np.concatenate([np.empty(0, np.int64), *(each.steps for each in curves)]),
            "wall_time": np.concatenate([np.empty(0), *(each.wall_times for each in curves)]),
            "value": np.concatenate([np.empty(0), *(each.values for each in curves)]),
        }
    )


def require_tags(wanted: Iterable[str], present: Iterable[str], experiment: str) -> None:
    """Raise `NotFound` for a tag that is not present, and name some that are."""
    others = sorted(set(present))
    if unknown := sorted(set(wanted).difference(others)):
        raise NotFound(
            f"none of the selected trials of {experiment!r} has the scalar {unknown[0]!r}; they "
            f"have {names_near(unknown[0], others)}"
        )


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise InvalidInput("a DataFrame needs pandas; run `pip install pandas`") from None
    return pandas
