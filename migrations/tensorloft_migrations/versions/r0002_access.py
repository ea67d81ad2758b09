"""Create the tables of access."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "workspaces",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", Text, nullable=False),
        sa.Column("folded_name", Text, nullable=False, unique=True),
        sa.Column("request_id", Text),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "users",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", Text, nullable=False),
        sa.Column("folded_name", Text, nullable=False, unique=True),
        sa.Column("display_name", Text, nullable=False),
        sa.Column("is_admin", sa.Boolean, nullable=False),
        sa.Column("active", sa.Boolean, nullable=False),
        sa.Column("password_hash", Text),
        sa.Column("request_id", Text),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "members",
        sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id"), primary_key=True),
        sa.Column(
            "workspace_id", sa.Integer, sa.ForeignKey("workspaces.id"), primary_key=True, index=True
        ),
        sa.Column("role", sa.Integer, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("id", BigId, primary_key=True),
        sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id"), nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("kind", sa.Integer, nullable=False),
        sa.Column("description", Text, nullable=False),
        sa.Column("request_id", Text),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("expires_us", sa.BigInteger, index=True),
        sa.UniqueConstraint("user_id", "request_id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "login_codes",
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column(
            "token_id",
            BigId,
            sa.ForeignKey("tokens.id", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column("expires_us", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "login_failures",
        sa.Column("name_digest", sa.LargeBinary, primary_key=True),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("last_us", sa.BigInteger, nullable=False, index=True),
    )
