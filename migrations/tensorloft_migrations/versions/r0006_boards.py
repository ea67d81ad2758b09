"""Create the tables of boards."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "boards",
        sa.Column("id", Text, primary_key=True),
        sa.Column("job_id", Text, nullable=False),
        sa.Column("workspace_id", sa.Integer, _owner("workspaces.id"), nullable=False),
        sa.Column("user_id", sa.Integer, _owner("users.id"), nullable=False),
        sa.Column("request_id", Text),
        sa.Column("description", Text, nullable=False),
        sa.Column("experiment_ids_json", Text, nullable=False),
        sa.Column("trial_ids_json", Text, nullable=False),
        sa.Column("pool", Text, nullable=False),
        sa.Column("arguments_json", Text, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("idle_timeout_us", sa.BigInteger, nullable=False),
        sa.Column("state", sa.Integer, nullable=False),
        sa.Column("exit_status", Text, nullable=False),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("ended_us", sa.BigInteger),
        sa.Column("idle_at_us", sa.BigInteger, index=True),
        sa.Column("worker_id", Text, nullable=False),
        sa.Column("worker_place", Text, nullable=False),
        sa.Column("worker_address", Text, nullable=False),
        sa.Column("worker_fingerprint", sa.LargeBinary),
        sa.Column("replica_id", Text),
        sa.Column("lease_until_us", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("user_id", "request_id"),
        sa.Index(None, "pool", "state", "user_id"),
        sa.Index(None, "started_us", "id"),
        sa.Index(None, "description", "id"),
        *(
            sa.Index(None, column, *order, "id")
            for column in ("workspace_id", "user_id", "state")
            for order in ((), ("started_us",), ("description",))
        ),
    )
    op.create_table(
        "board_experiments",
        sa.Column("experiment_id", sa.Integer, primary_key=True),
        sa.Column("id", Text, _owner("boards.id"), primary_key=True, index=True),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("description", Text, nullable=False),
        sa.Index(None, "experiment_id", "started_us", "id"),
        sa.Index(None, "experiment_id", "description", "id"),
    )
    op.create_table(
        "board_log",
        sa.Column("id", BigId, primary_key=True),
        sa.Column("board_id", Text, _owner("boards.id"), nullable=False),
        sa.Column("time_us", sa.BigInteger, nullable=False),
        sa.Column("level", Text, nullable=False),
        sa.Column("source", Text, nullable=False),
        sa.Column("text", Text, nullable=False),
        sa.Column("state", sa.Integer),
        sa.Index(None, "board_id", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "board_shares",
        sa.Column("id", Text, primary_key=True),
        sa.Column("board_id", Text, _owner("boards.id"), nullable=False),
        sa.Column("user_id", sa.Integer, _owner("users.id"), nullable=False),
        sa.Column("request_id", Text),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("expires_us", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("board_id", "user_id", "request_id"),
    )


def _owner(column: str) -> sa.ForeignKey:
    return sa.ForeignKey(column, ondelete="CASCADE")
