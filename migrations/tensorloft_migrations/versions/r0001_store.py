"""Create the tables of the store itself."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "store",
        sa.Column("id", Text, primary_key=True),
        sa.Column("format_version", sa.Integer, nullable=False),
        sa.Column("secret", sa.LargeBinary, nullable=False),
        sa.Column("paired", sa.Boolean, nullable=False),
    )
