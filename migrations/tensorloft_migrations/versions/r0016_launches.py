"""Store what each attempt declares, whose hyperparameters are whose, and the folders of names."""

import math
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import Text

revision = "0016"
down_revision = "0015"

_CONTINUES = 2
_HIDES_POINTS = 1


def upgrade() -> None:
    zero, false = {"nullable": False, "server_default": "0"}, sa.false()
    for column in (
        sa.Column("kind", sa.Integer, **zero),  # type: ignore[arg-type]
        sa.Column("notices", sa.Integer, **zero),  # type: ignore[arg-type]
        sa.Column("last_write_time", sa.Double, **zero),  # type: ignore[arg-type]
        sa.Column("rolls_back", sa.Boolean, nullable=False, server_default=false),
        sa.Column("restarted", sa.Boolean, nullable=False, server_default=false),
        sa.Column("last_step", sa.BigInteger),
        sa.Column("saver_id", sa.BigInteger),
    ):
        op.add_column("attempts", column)
    _fill_attempts(op.get_bind())
    op.execute("ALTER TABLE attempts DROP COLUMN warned")
    op.execute("ALTER TABLE trials DROP COLUMN former_tree_names_json")
    for name in "begin_time", "last_write_time":
        op.create_index(f"ix_attempts_trial_id_{name}", "attempts", ["trial_id", name])
    for name, columns, where in (
        ("ix_attempts_savers", ["trial_id", "id"], "saver_id = id"),
        ("ix_attempts_alive", ["trial_id", "alive_until_us"], "alive_until_us > 0"),
    ):
        only = sa.text(where)
        op.create_index(name, "attempts", columns, sqlite_where=only, postgresql_where=only)
    op.create_index("ix_attempts_parent", "attempts", ["trial_id", "resumed_attempt_key"])
    op.add_column("writers", sa.Column("hparams_json", Text))
    op.create_index("ix_writers_trial_id_attempt_id", "writers", ["trial_id", "attempt_id"])
    op.create_index(
        "ix_series_chunks_steps", "series_chunks", ["series_id", "max_step", "min_step"]
    )
    op.add_column(
        "versions", sa.Column("evaluated_json", Text, nullable=False, server_default="{}")
    )
    for table in "experiments", "trials":
        op.add_column(table, sa.Column("folder", Text))
    op.create_table(
        "renames",
        sa.Column("workspace_id", sa.Integer, primary_key=True),
        sa.Column("experiment", Text, primary_key=True),
        sa.Column("trial", Text, primary_key=True),
        sa.Column("row_id", sa.Integer, nullable=False),
    )
    for queue in "unmoved_series", "old_manifests":  # Their data is read where it lies.
        op.drop_table(queue)
    resumed = "SELECT trial_id FROM attempts WHERE resumed_step IS NOT NULL"
    op.execute(f"UPDATE series SET shown_count = NULL WHERE trial_id IN ({resumed})")
    op.execute(f"UPDATE trials SET summaries_stale = TRUE WHERE id IN ({resumed})")


def _fill_attempts(connection: sa.Connection) -> None:
    def rows(query: str) -> list[Any]:
        return list(connection.execute(sa.text(query)))

    last_steps: dict[int, list[int]] = defaultdict(list)
    for attempt_id, step in rows(
        """SELECT attempt_id, max(max_step) FROM series_chunks
        JOIN writers ON writers.id = writer_id WHERE attempt_id IS NOT NULL GROUP BY attempt_id
        UNION ALL SELECT attempt_id, max(step) FROM versions
        WHERE attempt_id IS NOT NULL AND step IS NOT NULL GROUP BY attempt_id"""
    ):
        last_steps[attempt_id].append(step)
    every = rows("SELECT * FROM attempts ORDER BY id")
    parents = {(each.trial_id, each.resumed_attempt_key) for each in every}
    owners = {row[0] for row in rows("SELECT DISTINCT attempt_id FROM versions")}
    owners |= {each.id for each in every if (each.trial_id, each.key) in parents}
    # The ranks of a save were all given its time.
    savers: dict[tuple[int, float], int] = {}
    for each in sorted(every, key=lambda each: each.id not in owners):
        savers.setdefault((each.trial_id, each.last_save_time), each.id)
    changes = []
    for each in every:
        end_time, saver_id = each.end_time or math.inf, None
        saved = min((each.last_save_time or 0.0) + each.clock_offset_s, end_time)
        if each.last_save_time is not None:
            saver_id = each.id if each.id in owners else savers[each.trial_id, each.last_save_time]
        logged = min(each.last_point_time or 0.0, end_time)
        changes.append(
            {
                "id": each.id,
                "kind": 0 if each.resumed_step is None else _CONTINUES,
                "notices": _HIDES_POINTS if each.warned else 0,
                "time": max(each.begin_time, logged, saved),
                "step": max(last_steps[each.id], default=None),
                "saver": saver_id,
            }
        )
    if changes:
        update = """UPDATE attempts SET kind = :kind, notices = :notices, last_write_time = :time,
            last_step = :step, saver_id = :saver WHERE id = :id"""
        connection.execute(sa.text(update), changes)
