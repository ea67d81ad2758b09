"""Create the tables of programs."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0005"
down_revision = "0004"


def _version() -> sa.ForeignKey:
    return sa.ForeignKey("versions.id", ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "tensor_answers",
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sa.Column("version_id", BigId, _version(), nullable=False, index=True),
        sa.Column("other_version_id", BigId, _version(), index=True),
        sa.Column("answer", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "checkpoint_groups",
        sa.Column("version_id", BigId, _version(), primary_key=True),
        sa.Column("name", Text, primary_key=True),
        sa.Column("summary", sa.LargeBinary, nullable=False),
    )
