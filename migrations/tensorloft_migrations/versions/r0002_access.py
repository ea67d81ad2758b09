"""Create the tables of access."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "workspaces",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", Text, nullable=False, unique=True),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "users",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", Text, nullable=False, unique=True),
        sa.Column("display_name", Text, nullable=False),
        sa.Column("is_admin", sa.Boolean, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id"), nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
        sqlite_autoincrement=True,
    )
