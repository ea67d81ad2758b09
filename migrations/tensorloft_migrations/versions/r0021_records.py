"""Add why each attempt failed, what it printed, and its system metrics."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.create_table(
        "attempt_causes",
        _attempt_id(),
        sa.Column("exit_code", sa.Integer),
        sa.Column("summary", Text, nullable=False),
        sa.Column("traceback", Text, nullable=False),
    )
    op.create_table(
        "attempt_records",
        _attempt_id(),
        sa.Column("output_end", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("sample_count", sa.Integer, nullable=False, server_default="0"),
        sa.Column("sampled_us", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("unfinished", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "attempt_output",
        _attempt_id(),
        sa.Column("start", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "attempt_samples",
        _attempt_id(),
        sa.Column("time_us", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )


def _attempt_id() -> sa.Column[Any]:
    owner = sa.ForeignKey("attempts.id", ondelete="CASCADE")
    return sa.Column("attempt_id", BigId, owner, primary_key=True, autoincrement=False)
