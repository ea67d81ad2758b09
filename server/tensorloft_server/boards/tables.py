"""Tables of boards."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata

boards: Final = sa.Table(
    "boards",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("job_id", Text, nullable=False),
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id", ondelete="CASCADE"), nullable=False),
    sa.Column("user_id", sa.ForeignKey("users.id", ondelete="CASCADE"), nullable=False),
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
    # When it ends unless a request comes first. NULL for a board that cannot.
    sa.Column("idle_at_us", sa.BigInteger, index=True),
    sa.Column("worker_id", Text, nullable=False),
    sa.Column("worker_place", Text, nullable=False),
    sa.Column("worker_address", Text, nullable=False),
    sa.Column("worker_fingerprint", sa.LargeBinary),
    # The replica that drives a board's own worker. Another may take over when the lease is out.
    sa.Column("replica_id", Text),
    sa.Column("lease_until_us", sa.BigInteger, nullable=False),
    sa.Column("asleep", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("matrix_version_id", sa.BigInteger, index=True),
    sa.Column("matrix_leaf", sa.Integer),
    sa.UniqueConstraint("user_id", "request_id"),
    sa.Index(None, "pool", "state", "user_id"),
    # Each filter has an index in each order, so that a page is read and never sorted.
    sa.Index(None, "started_us", "id"),
    sa.Index(None, "description", "id"),
    *(
        sa.Index(None, column, *order, "id")
        for column in ("workspace_id", "user_id", "state")
        for order in ((), ("started_us",), ("description",))
    ),
)

# The experiments that a board shows in whole or in part, with copies of the board's sort keys.
# They are not foreign keys, because a record outlasts what it showed.
board_experiments: Final = sa.Table(
    "board_experiments",
    metadata,
    sa.Column("experiment_id", sa.Integer, primary_key=True),
    sa.Column("id", sa.ForeignKey("boards.id", ondelete="CASCADE"), primary_key=True, index=True),
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("description", Text, nullable=False),
    sa.Index(None, "experiment_id", "started_us", "id"),
    sa.Index(None, "experiment_id", "description", "id"),
)

board_log: Final = sa.Table(
    "board_log",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("board_id", sa.ForeignKey("boards.id", ondelete="CASCADE"), nullable=False),
    sa.Column("time_us", sa.BigInteger, nullable=False),
    sa.Column("level", Text, nullable=False),
    sa.Column("source", Text, nullable=False),
    sa.Column("text", Text, nullable=False),
    # Set on the line that tells of a change of state. Watchers read those.
    sa.Column("state", sa.Integer),
    sa.Index(None, "board_id", "id"),
    sqlite_autoincrement=True,
)

board_shares: Final = sa.Table(
    "board_shares",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("board_id", sa.ForeignKey("boards.id", ondelete="CASCADE"), nullable=False),
    sa.Column("user_id", sa.ForeignKey("users.id", ondelete="CASCADE"), nullable=False),
    sa.Column("request_id", Text),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    # Revoking a link expires it.
    sa.Column("expires_us", sa.BigInteger, nullable=False),
    sa.Column("weights", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.UniqueConstraint("board_id", "user_id", "request_id"),
)
