"""Add the trash and workspaces' quotas."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import Text

revision = "0012"
down_revision = "0011"

_COUNTERS = sa.table("sqlite_sequence", sa.column("name"), sa.column("seq"))


def upgrade() -> None:
    op.add_column("workspaces", sa.Column("quota_bytes", sa.BigInteger))
    _allow_null("experiments", "workspace_id")
    _allow_null("trials", "experiment_id")
    for table, parent in (
        ("experiments", "workspace"),
        ("trials", "experiment"),
        ("versions", "trial"),
    ):
        op.add_column(table, sa.Column("deleted_us", sa.BigInteger))
        op.add_column(table, sa.Column("deleted_by", Text))
        op.add_column(table, sa.Column(f"former_{parent}_id", sa.Integer))
        for column in "deleted_us", f"former_{parent}_id":
            is_set = sa.column(column).is_not(None)
            op.create_index(
                f"ix_{table}_{column}",
                table,
                [column],
                sqlite_where=is_set,
                postgresql_where=is_set,
            )


def _allow_null(table: str, column: str) -> None:
    """SQLite makes the table anew for this, and would forget which ids it has given out."""
    connection = op.get_bind()
    is_sqlite, own = connection.dialect.name == "sqlite", _COUNTERS.c.name == table
    last_id = connection.scalar(sa.select(_COUNTERS.c.seq).where(own)) if is_sqlite else None
    with op.batch_alter_table(table, table_kwargs={"sqlite_autoincrement": True}) as batch:
        batch.alter_column(column, existing_type=sa.Integer, nullable=True)
    if last_id:
        connection.execute(_COUNTERS.delete().where(own))
        connection.execute(_COUNTERS.insert().values(name=table, seq=last_id))
