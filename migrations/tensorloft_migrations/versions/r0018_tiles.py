"""Store a batch of points as one row, and number each trial's series."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId

revision = "0018"
down_revision = "0017"

_SCALAR = 1


def upgrade() -> None:
    for table, name, kind in (
        ("series", "number", sa.Integer),
        ("series", "revision", sa.BigInteger),
        ("trials", "series_count", sa.Integer),
        ("trials", "revision", sa.BigInteger),
        ("trials", "counted_revision", sa.BigInteger),
        ("trials", "line_revision", sa.BigInteger),
        ("trials", "uncounted_points", sa.BigInteger),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default="0"))
    op.add_column("writers", sa.Column("least_step", sa.BigInteger))
    op.execute(
        """UPDATE series SET number = ranked.number FROM (
            SELECT id, row_number() OVER (PARTITION BY trial_id ORDER BY id) - 1 AS number
            FROM series
        ) AS ranked WHERE ranked.id = series.id"""
    )
    op.execute(
        "UPDATE trials SET series_count = (SELECT count(*) FROM series WHERE trial_id = trials.id)"
    )
    op.execute(
        f"""UPDATE writers SET least_step = (
            SELECT min(min_step) FROM series_chunks JOIN series ON series.id = series_id
            WHERE writer_id = writers.id AND kind = {_SCALAR}
        )"""
    )
    op.create_index("ix_series_trial_id_number", "series", ["trial_id", "number"], unique=True)
    some = sa.text("uncounted_points > 0")
    op.create_index(
        "ix_trials_uncounted", "trials", ["id"], sqlite_where=some, postgresql_where=some
    )
    op.create_table(
        "series_tiles",
        sa.Column("id", BigId, primary_key=True),
        sa.Column(
            "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("width", sa.Integer, nullable=False),
        sa.Column("band", sa.Integer, nullable=False),
        sa.Column("sealed", sa.Boolean, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("point_count", sa.Integer, nullable=False),
        sa.Column("min_step", sa.BigInteger, nullable=False),
        sa.Column("max_step", sa.BigInteger, nullable=False),
        sa.Column("outline_checksum", sa.BigInteger, nullable=False),
        sa.Column("checksum", sa.BigInteger, nullable=False),
        sa.Column("outline", sa.LargeBinary, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Index("ix_series_tiles_bands", "trial_id", "width", "band", "sealed", "point_count"),
        sqlite_autoincrement=True,
    )
    if op.get_bind().dialect.name == "postgresql":
        # Counting rewrites all of a page's rows at once. With room for that, no index changes.
        op.execute("ALTER TABLE series SET (fillfactor = 40)")
        # Measured values do not compress.
        op.execute("ALTER TABLE series_tiles ALTER COLUMN data SET STORAGE EXTERNAL")
    op.create_table(
        "fork_copies",
        sa.Column(
            "writer_id",
            BigId,
            sa.ForeignKey("writers.id", ondelete="CASCADE"),
            primary_key=True,
            autoincrement=False,
        ),
        sa.Column("parent_id", sa.Integer, nullable=False),
        sa.Column("next_number", sa.Integer, nullable=False),
        sa.Column("next_step", sa.BigInteger, nullable=False),
    )
