"""A workspace's experiments at a glance, for the console."""

from collections import Counter
from dataclasses import dataclass, field

import sqlalchemy as sa

from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.runs.trials.attempts import State
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us


@dataclass
class Overview:
    """An experiment, with how many of its trials are in each state."""

    id: int
    name: str
    created_us: int
    updated_us: int
    states: Counter[str] = field(default_factory=Counter)
    """By the state's name, in lower case."""


def newest_first(catalog: Catalog, caller: Caller) -> list[Overview]:
    """Return every experiment of the caller's workspace."""
    own = experiments.c.workspace_id == caller.require(Role.VIEWER)
    listing = sa.select(*experiments.c["id", "name", "created_us"]).where(own)
    is_alive = (trials.c.alive_until_us > now_us()).label("is_alive")
    groups = trials.c.experiment_id, trials.c.state, is_alive
    counts = sa.select(*groups, sa.func.count(), sa.func.max(trials.c.updated_us))
    counts = counts.join_from(trials, experiments).where(own).group_by(*groups)
    with catalog.read() as connection:
        rows = connection.execute(listing.order_by(experiments.c.id.desc()))
        found = {row.id: Overview(row.id, row.name, row.created_us, row.created_us) for row in rows}
        for experiment_id, stored, alive, count, updated_us in connection.execute(counts):
            ended = State.CRASHED if stored == State.RUNNING else State(stored)
            each = found[experiment_id]
            each.states[(State.RUNNING if alive else ended).name.lower()] += count
            each.updated_us = max(each.updated_us, updated_us)
    return list(found.values())
