"""Let clients write blobs themselves."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "unverified_blobs",
        sa.Column(
            "blob_id", BigId, sa.ForeignKey("blobs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("username", Text, nullable=False),
    )
