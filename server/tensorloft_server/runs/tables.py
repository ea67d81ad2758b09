"""Tables of experiments, trials and series. Large columns come last, where SQLite skips them."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata

experiments: Final = sa.Table(
    "experiments",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id"), nullable=False),
    sa.Column("name", Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.UniqueConstraint("workspace_id", "name"),
    sqlite_autoincrement=True,
)

trials: Final = sa.Table(
    "trials",
    metadata,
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

# An event file, or a logging client.
writers: Final = sa.Table(
    "writers",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column(
        "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False
    ),
    sa.Column("is_file", sa.Boolean, nullable=False),
    sa.Column("name", Text, nullable=False),
    sa.Column("generation", sa.Integer, nullable=False),
    # A file's stored bytes, or a client's last batch. It moves in the transaction of the points.
    sa.Column("position", sa.BigInteger, nullable=False),
    # Seconds since the epoch by the writer's own clock, and NULL until it has told one.
    sa.Column("begin_time", sa.Double),
    sa.Column("last_point_time", sa.Double),
    # The least step of its START markers.
    sa.Column("start_step", sa.BigInteger),
    sa.Column("head", sa.LargeBinary, nullable=False),
    sa.Column("tail", sa.LargeBinary, nullable=False),
    sa.Column("damage_count", sa.BigInteger, nullable=False),
    sa.Column("damage_json", Text, nullable=False),
    sa.UniqueConstraint("trial_id", "is_file", "name", "generation"),
    sqlite_autoincrement=True,
)

series: Final = sa.Table(
    "series",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column(
        "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False
    ),
    # A tag may be longer than PostgreSQL can index, and may hold NUL.
    sa.Column("tag_digest", sa.LargeBinary, nullable=False),
    sa.Column("kind", sa.Integer, nullable=False),
    sa.Column("plugin", Text, nullable=False),
    # These four count hidden points too.
    sa.Column("point_count", sa.BigInteger, nullable=False),
    sa.Column("max_step", sa.BigInteger, nullable=False),
    sa.Column("max_wall_time", sa.Double, nullable=False),
    sa.Column("max_length", sa.Integer, nullable=False),
    sa.Column("tag", sa.LargeBinary, nullable=False),
    sa.Column("summary_metadata", sa.LargeBinary, nullable=False),
    sa.UniqueConstraint("trial_id", "tag_digest", "kind", "plugin"),
    sqlite_autoincrement=True,
)

# Consecutive points of one writer in one series, as packed columns. Ids give the order written.
chunks: Final = sa.Table(
    "series_chunks",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column(
        "series_id",
        BigId,
        sa.ForeignKey("series.id", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    sa.Column("writer_id", BigId, sa.ForeignKey("writers.id", ondelete="CASCADE"), nullable=False),
    # False while it is small and may still be merged with later ones.
    sa.Column("sealed", sa.Boolean, nullable=False),
    sa.Column("point_count", sa.Integer, nullable=False),
    sa.Column("first_step", sa.BigInteger, nullable=False),
    sa.Column("min_step", sa.BigInteger, nullable=False),
    sa.Column("max_step", sa.BigInteger, nullable=False),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.Index(None, "writer_id", "sealed", "series_id", "point_count"),
    sqlite_autoincrement=True,
)

# What the points of tensor and blob series refer to: such a point's value is its `number`.
items: Final = sa.Table(
    "series_items",
    metadata,
    sa.Column("series_id", BigId, sa.ForeignKey("series.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)
