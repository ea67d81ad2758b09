"""Create the tables of runs."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "experiments",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id"), nullable=False),
        sa.Column("name", Text, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("workspace_id", "name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "trials",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column(
            "experiment_id",
            sa.Integer,
            sa.ForeignKey("experiments.id", ondelete="CASCADE"),
            nullable=False,
        ),
        sa.Column("name", Text, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("updated_us", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("experiment_id", "name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "writers",
        sa.Column("id", BigId, primary_key=True),
        sa.Column(
            "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("is_file", sa.Boolean, nullable=False),
        sa.Column("name", Text, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("begin_time", sa.Double),
        sa.Column("last_point_time", sa.Double),
        sa.Column("start_step", sa.BigInteger),
        sa.Column("head", sa.LargeBinary, nullable=False),
        sa.Column("tail", sa.LargeBinary, nullable=False),
        sa.Column("damage_count", sa.BigInteger, nullable=False),
        sa.Column("damage_json", Text, nullable=False),
        sa.UniqueConstraint("trial_id", "is_file", "name", "generation"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "series",
        sa.Column("id", BigId, primary_key=True),
        sa.Column(
            "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("tag_digest", sa.LargeBinary, nullable=False),
        sa.Column("kind", sa.Integer, nullable=False),
        sa.Column("plugin", Text, nullable=False),
        sa.Column("point_count", sa.BigInteger, nullable=False),
        sa.Column("max_step", sa.BigInteger, nullable=False),
        sa.Column("max_wall_time", sa.Double, nullable=False),
        sa.Column("max_length", sa.Integer, nullable=False),
        sa.Column("tag", sa.LargeBinary, nullable=False),
        sa.Column("summary_metadata", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("trial_id", "tag_digest", "kind", "plugin"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "series_chunks",
        sa.Column("id", BigId, primary_key=True),
        sa.Column(
            "series_id",
            BigId,
            sa.ForeignKey("series.id", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column(
            "writer_id", BigId, sa.ForeignKey("writers.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("sealed", sa.Boolean, nullable=False),
        sa.Column("point_count", sa.Integer, nullable=False),
        sa.Column("first_step", sa.BigInteger, nullable=False),
        sa.Column("min_step", sa.BigInteger, nullable=False),
        sa.Column("max_step", sa.BigInteger, nullable=False),
        sa.Column("checksum", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Index(
            "ix_series_chunks_writer_id_sealed_series_id_point_count",
            "writer_id",
            "sealed",
            "series_id",
            "point_count",
        ),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "series_items",
        sa.Column(
            "series_id", BigId, sa.ForeignKey("series.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("checksum", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
