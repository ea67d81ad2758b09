"""Many records at once, written straight into a catalog. Launching as many would take minutes."""

import random
import uuid

import sqlalchemy as sa

from tensorloft_server.access.tables import users, workspaces
from tensorloft_server.access.users import new_user
from tensorloft_server.access.workspaces import new_workspace
from tensorloft_server.boards.records import State
from tensorloft_server.boards.tables import board_experiments, boards

OWNERS = WORKSPACES = 4
"""Their ids count from 1, and the last of each is rare."""
RARE = 110
"""How many records have the rare workspace, the rare owner, experiment 2, or are live."""


def add_crowd(catalog, count):
    """Add `count` records, nearly all ended, to a catalog that has only its first admin."""
    rng = random.Random(count)
    rare = [set(rng.sample(range(count), RARE)) for _ in range(4)]
    rows, shown = [], []
    for number in range(count):
        workspace, owner, experiment, live = (number in each for each in rare)
        keys = {
            "id": str(uuid.UUID(int=rng.getrandbits(128), version=4)),
            "started_us": 1_700_000_000_000_000 + rng.randrange(count // 2),
            "description": f"{rng.choice('aBé')} {rng.randrange(count // 2)}",
        }
        shown.append({**keys, "experiment_id": 2 if experiment else 1})
        rows.append(
            {
                **keys,
                **dict.fromkeys(("exit_status", "worker_id", "worker_place", "worker_address"), ""),
                **dict.fromkeys(("idle_timeout_us", "lease_until_us"), 0),
                **dict.fromkeys(("trial_ids_json", "arguments_json"), "[]"),
                "experiment_ids_json": f"[{shown[-1]['experiment_id']}]",
                "job_id": keys["id"],
                "workspace_id": WORKSPACES if workspace else rng.randrange(1, WORKSPACES),
                "user_id": OWNERS if owner else rng.randrange(1, OWNERS),
                "pool": "shared",
                "priority": 42,
                "state": State.RUNNING if live else State.TERMINATED,
            }
        )
    with catalog.write() as connection:
        for table, new, most in (workspaces, new_workspace, WORKSPACES), (users, _user, OWNERS):
            present = connection.scalar(sa.select(sa.func.count()).select_from(table))
            for number in range(present + 1, most + 1):
                connection.execute(table.insert(), new(f"crowd-{number}"))
        connection.execute(boards.insert(), rows)
        connection.execute(board_experiments.insert(), shown)
    return [{**row, **experiment} for row, experiment in zip(rows, shown, strict=True)]


def _user(name):
    return new_user(name, is_admin=False)
