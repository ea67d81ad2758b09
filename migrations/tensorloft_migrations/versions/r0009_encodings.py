"""Store contents compressed, or as patches."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "encodings",
        sa.Column(
            "content_id",
            BigId,
            sa.ForeignKey("contents.id", ondelete="CASCADE"),
            primary_key=True,
            autoincrement=False,
        ),
        sa.Column("blob_id", BigId, nullable=False),
        sa.Column("base_id", BigId, sa.ForeignKey("contents.id"), index=True),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False),
        sa.Column("block_sizes", sa.LargeBinary, nullable=False),
    )
