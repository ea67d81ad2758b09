"""Let media and embeddings lie in the byte store, and count what each series takes."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    id_type = BigId.compile(op.get_bind().dialect)
    for table in "series_items", "embedding_parts":
        # Alembic would have SQLite copy the whole table to add a foreign key.
        op.execute(
            f"ALTER TABLE {table} ADD COLUMN content_id {id_type} "
            f"CONSTRAINT fk_{table}_content_id REFERENCES contents (id)"
        )
    is_set = sa.column("content_id").is_not(None)
    op.create_index(
        "ix_series_items_content_id",
        "series_items",
        ["content_id"],
        sqlite_where=is_set,
        postgresql_where=is_set,
    )
    op.create_index("ix_embedding_parts_content_id", "embedding_parts", ["content_id"])

    op.add_column(
        "series", sa.Column("stored_bytes", sa.BigInteger, nullable=False, server_default="0")
    )
    total = "(SELECT coalesce(sum(length(data)), 0) FROM {} WHERE series_id = series.id)"
    op.execute(
        "UPDATE series SET stored_bytes = "
        f"{total.format('series_chunks')} + {total.format('series_items')}"
    )

    op.create_table(
        "unmoved_series",
        sa.Column(
            "series_id",
            BigId,
            sa.ForeignKey("series.id", ondelete="CASCADE"),
            primary_key=True,
            autoincrement=False,
        ),
    )
    op.execute(
        "INSERT INTO unmoved_series SELECT id FROM series WHERE EXISTS "
        "(SELECT 1 FROM series_items WHERE series_id = series.id AND length(data) > 4096)"
    )
