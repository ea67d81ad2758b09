"""Give trials attempts, a tree and summaries, and versions scores, aliases and former refs.

Columns are only added, without foreign keys, so SQLite rebuilds no table and keeps its counters.
"""

import hashlib
from typing import Any

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0007"
down_revision = "0006"


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *constraints, nullable=False, **options)


def _owned_by(table: str) -> sa.ForeignKey:
    return sa.ForeignKey(f"{table}.id", ondelete="CASCADE")


def upgrade() -> None:
    _add_columns()
    _create_tables_of_runs()
    _create_tables_of_trees()
    _give_trials_their_trees(op.get_bind())


def _add_columns() -> None:
    added = {
        "trials": [
            _required("tree_name", Text, server_default=""),
            _required("former_tree_names_json", Text, server_default="[]"),
            _required("forked_from", Text, server_default=""),
            sa.Column("request_key", sa.LargeBinary),
            _required("state", sa.Integer, server_default="0"),
            _required("username", Text, server_default=""),
            _required("alive_until_us", sa.BigInteger, server_default="0"),
            _required("summaries_stale", sa.Boolean, server_default=sa.true()),
        ],
        "writers": [sa.Column("attempt_id", sa.BigInteger)],
        "series": [
            sa.Column("shown_count", sa.BigInteger),
            *(sa.Column(name, sa.Double) for name in ("last", "least", "greatest")),
            *(sa.Column(f"{name}_step", sa.BigInteger) for name in ("last", "least", "greatest")),
        ],
        "versions": [
            sa.Column("attempt_id", sa.BigInteger),
            sa.Column("save_time", sa.Double),
            _required("created_by", Text, server_default=""),
            _required("metrics_json", Text, server_default="{}"),
            _required("inputs_json", Text, server_default="[]"),
            _required("had_trial", sa.Boolean, server_default=sa.false()),
            _required("retention_exempt", sa.Boolean, server_default=sa.false()),
            _required("warned_unscored", sa.Boolean, server_default=sa.false()),
        ],
        "rank_parts": [_required("details_json", Text, server_default="{}")],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
    op.create_index("ix_trials_tree_name", "trials", ["tree_name"])
    op.create_index("ix_trials_summaries_stale", "trials", ["summaries_stale"])


def _create_tables_of_runs() -> None:
    op.create_table(
        "attempts",
        _required("id", BigId, primary_key=True),
        _required("trial_id", sa.Integer, _owned_by("trials")),
        _required("key", Text),
        _required("user_id", sa.Integer),
        _required("username", Text),
        _required("state", sa.Integer),
        _required("begin_time", sa.Double),
        sa.Column("end_time", sa.Double),
        _required("clock_offset_s", sa.Double),
        _required("heard_us", sa.BigInteger),
        _required("alive_until_us", sa.BigInteger),
        sa.Column("last_point_time", sa.Double),
        sa.Column("last_save_time", sa.Double),
        _required("trains", sa.Boolean),
        _required("warned", sa.Boolean),
        _required("is_fork", sa.Boolean),
        _required("resumed_ref", Text),
        sa.Column("resumed_version_id", sa.BigInteger, index=True),
        sa.Column("resumed_step", sa.BigInteger),
        _required("resumed_attempt_key", Text),
        sa.Column("resumed_save_time", sa.Double),
        _required("origin_json", Text),
        sa.UniqueConstraint("trial_id", "key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "trial_saves",
        _required("trial_id", sa.Integer, _owned_by("trials"), primary_key=True),
        _required("step", sa.BigInteger, primary_key=True),
        _required("version_id", sa.BigInteger, primary_key=True),
        _required("save_time", sa.Double),
    )
    op.create_table(
        "trial_hparams",
        _required("trial_id", sa.Integer, _owned_by("trials"), primary_key=True),
        _required("name_digest", sa.LargeBinary, primary_key=True),
        sa.Column("number", sa.Double),
        sa.Column("text", Text),
        _required("name", sa.LargeBinary),
        _required("value_json", Text),
        sqlite_with_rowid=False,
    )


def _create_tables_of_trees() -> None:
    op.create_table(
        "aliases",
        _required("tree_id", BigId, sa.ForeignKey("trees.id"), primary_key=True),
        _required("name", Text, primary_key=True),
        _required("version_id", BigId, sa.ForeignKey("versions.id"), index=True),
    )
    op.create_table(
        "alias_changes",
        _required("id", BigId, primary_key=True),
        _required("tree_id", BigId, sa.ForeignKey("trees.id"), index=True),
        _required("alias", Text),
        _required("ref", Text),
        _required("username", Text),
        _required("changed_us", sa.BigInteger),
        _required("request_key", sa.LargeBinary, unique=True),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "expired_saves",
        _required("request_key", sa.LargeBinary, primary_key=True),
        _required("fingerprints", sa.LargeBinary),
        _required("created_us", sa.BigInteger),
        _required("version_json", Text),
    )
    op.create_table(
        "former_refs",
        _required("tree_id", BigId, sa.ForeignKey("trees.id"), primary_key=True),
        _required("number", sa.BigInteger, primary_key=True),
        _required("version_id", BigId, _owned_by("versions"), index=True),
    )


def _give_trials_their_trees(connection: sa.Connection) -> None:
    """Name each trial's tree, and tie to it the stepped versions there. No version moves."""

    def run(statement: str, values: Any = None) -> Any:
        return connection.execute(sa.text(statement), values)

    run("UPDATE versions SET had_trial = (trial_id IS NOT NULL)")
    run("UPDATE versions SET retention_exempt = (trial_id IS NULL)")
    newest_of_trial, newest_of_tree = {}, {}
    for trial_id, workspace_id, name in run(
        "SELECT v.trial_id, t.workspace_id, t.name FROM versions v JOIN trees t ON t.id = v.tree_id"
        " WHERE v.trial_id IS NOT NULL ORDER BY v.id"
    ):
        newest_of_trial[trial_id] = workspace_id, name
        newest_of_tree[workspace_id, name] = trial_id
    # A trial that was renamed keeps the tree that its checkpoints are in.
    names = {
        trial_id: tree
        for trial_id, tree in newest_of_trial.items()
        if newest_of_tree[tree] == trial_id and "/" in tree[1]
    }
    taken, rows = set(names.values()), []
    for trial_id, workspace_id, experiment, name, created_us in run(
        "SELECT t.id, e.workspace_id, e.name, t.name, t.created_us FROM trials t"
        " JOIN experiments e ON e.id = t.experiment_id ORDER BY t.id"
    ).all():
        if trial_id not in names:
            plain = f"{experiment}/{name}".replace("@", "%40").strip()
            if len(plain.encode()) > 512:
                digest = hashlib.sha256(plain.encode()).hexdigest()[:16]
                plain = f"{plain.encode()[:460].decode(errors='ignore')}~{digest}"
            while (workspace_id, plain) in taken:
                plain = f"{plain.encode()[:490].decode(errors='ignore')}~{trial_id}"
            names[trial_id] = workspace_id, plain
            taken.add(names[trial_id])
        # Beside checkpoints of its own, what is older than the trial was a deleted namesake's.
        since_us = created_us if trial_id in newest_of_trial else 0
        tree = names[trial_id][1]
        rows.append({"id": trial_id, "workspace": workspace_id, "tree": tree, "since": since_us})
    if rows:
        run("UPDATE trials SET tree_name = :tree WHERE id = :id", rows)
        run(
            "UPDATE versions SET trial_id = :id, had_trial = true WHERE trial_id IS NULL"
            " AND step IS NOT NULL AND created_us >= :since AND tree_id ="
            " (SELECT id FROM trees WHERE workspace_id = :workspace AND name = :tree)",
            rows,
        )
    run(
        "INSERT INTO trial_saves (trial_id, step, version_id, save_time)"
        " SELECT trial_id, step, id, created_us / 1e6 FROM versions"
        " WHERE trial_id IS NOT NULL AND step IS NOT NULL"
    )
