"""Add webhooks, and the metric that each trial's retention ranks by."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.create_table(
        "webhooks",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id")),
        sa.Column("url", Text, nullable=False),
        sa.Column("secret", sa.LargeBinary, nullable=False),
        sa.Column("description", Text, nullable=False),
        sa.Column("events", Text, nullable=False),
        sa.Column("stall_s", sa.Double, nullable=False),
        sa.Column("request_id", Text),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("tried_us", sa.BigInteger),
        sa.Column("error", Text, nullable=False, server_default=""),
        sa.Column("dropped_count", sa.Integer, nullable=False, server_default="0"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "webhook_deliveries",
        sa.Column("id", BigId, primary_key=True),
        sa.Column("webhook_id", sa.Integer, _cascading("webhooks.id"), nullable=False, index=True),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("due_us", sa.BigInteger, nullable=False, index=True),
        sa.Column("message_json", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "webhook_stalls",
        sa.Column("attempt_id", BigId, _cascading("attempts.id"), primary_key=True),
        sa.Column("webhook_id", sa.Integer, _cascading("webhooks.id"), primary_key=True),
        sa.Column("last_write_time", sa.Double, nullable=False),
        sa.Column("next_stall_s", sa.Double, nullable=False),
    )
    op.create_table(
        "webhook_watches",
        sa.Column("attempt_id", BigId, _cascading("attempts.id"), primary_key=True),
        sa.Column("due_us", sa.BigInteger, index=True),
        sa.Column("announced_time", sa.Double),
    )
    op.create_table(
        "retention_metrics",
        sa.Column("trial_id", sa.Integer, _cascading("trials.id"), primary_key=True),
        sa.Column("tag", sa.LargeBinary, nullable=False),
        sa.Column("maximize", sa.Boolean, nullable=False),
        sa.Column("changed_us", sa.BigInteger, nullable=False),
    )


def _cascading(column: str) -> sa.ForeignKey:
    return sa.ForeignKey(column, ondelete="CASCADE")
