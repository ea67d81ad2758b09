"""Add the audit record and single sign-on."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "audit_entries",
        sa.Column("id", BigId, primary_key=True),
        sa.Column("time_us", sa.BigInteger, nullable=False, index=True),
        sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id")),
        sa.Column("action", Text, nullable=False),
        sa.Column("target", Text, nullable=False),
        sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id"), index=True),
        sa.Column("details", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.add_column("users", sa.Column("issuer", Text))
    op.add_column("users", sa.Column("subject", Text))
    op.add_column("users", sa.Column("admin_by_group", sa.Boolean))
    op.create_index("ix_users_issuer_subject", "users", ["issuer", "subject"], unique=True)
    op.add_column("members", sa.Column("role_by_hand", sa.Integer))
    op.create_table(
        "pending_logins",
        sa.Column("id", BigId, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("code", Text, nullable=False, unique=True),
        sa.Column("host", Text, nullable=False),
        sa.Column("address", Text, nullable=False),
        sa.Column("token_id", BigId, sa.ForeignKey("tokens.id", ondelete="CASCADE"), index=True),
        sa.Column("expires_us", sa.BigInteger, nullable=False, index=True),
        sqlite_autoincrement=True,
    )
