"""Store trials' embeddings, and let boards show one matrix, sleep, and share weights.

Boards that had ended stay ended, so that no link which had stopped working begins to work again.
"""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for table, flag in ("boards", "asleep"), ("board_shares", "weights"):
        op.add_column(table, sa.Column(flag, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("boards", sa.Column("matrix_version_id", sa.BigInteger))
    op.add_column("boards", sa.Column("matrix_leaf", sa.Integer))
    op.create_index(op.f("ix_boards_matrix_version_id"), "boards", ["matrix_version_id"])
    op.create_table(
        "embeddings",
        sa.Column("id", BigId, primary_key=True),
        sa.Column(
            "trial_id",
            sa.Integer,
            sa.ForeignKey("trials.id", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column("name", Text, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("row_count", "column_count", "image_width", "image_height", "written_us")
        ),
        sa.Column("sizes_json", Text),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "embedding_parts",
        sa.Column(
            "embedding_id",
            BigId,
            sa.ForeignKey("embeddings.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("file", Text, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("checksum", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
