"""Tables of experiments, trials, attempts and series."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata, trash_columns

# In the trash, an experiment or a trial has no parent, so no listing has it and its name is free.
# `former_*_id` is where it would go back to, and is cleared when its removal for good begins.
experiments: Final = sa.Table(
    "experiments",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id")),
    sa.Column("name", Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    # The full path that its name was taken from, "" if someone chose it, and NULL if not known.
    sa.Column("folder", Text),
    *trash_columns("experiments", "workspace"),
    sa.UniqueConstraint("workspace_id", "name"),
    sqlite_autoincrement=True,
)

IS_UNCOUNTED: Final = sa.column("uncounted_points") > sa.literal_column("0")

trials: Final = sa.Table(
    "trials",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("experiment_id", sa.Integer, sa.ForeignKey("experiments.id", ondelete="CASCADE")),
    sa.Column("name", Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("updated_us", sa.BigInteger, nullable=False),
    sa.Column("tree_name", Text, nullable=False, server_default="", index=True),
    # As for an experiment.
    sa.Column("folder", Text),
    sa.Column("forked_from", Text, nullable=False, server_default=""),
    # Each label between line breaks, or "" for none.
    sa.Column("label_lines", Text, nullable=False, server_default=""),
    sa.Column("note", Text, nullable=False, server_default=""),
    # For each of those two, when it was set, and a digest of what the last launch gave.
    sa.Column("annotated_json", Text, nullable=False, server_default="{}"),
    # Of the call that made it.
    sa.Column("request_key", sa.LargeBinary),
    # These three follow from its attempts, and are here to be searched.
    sa.Column("state", sa.Integer, nullable=False, server_default="0"),
    sa.Column("username", Text, nullable=False, server_default=""),
    sa.Column("alive_until_us", sa.BigInteger, nullable=False, server_default="0"),
    # The summaries in `series`, or `trial_hparams`, have to be computed again.
    sa.Column("summaries_stale", sa.Boolean, nullable=False, server_default=sa.true(), index=True),
    sa.Column("series_count", sa.Integer, nullable=False, server_default="0"),
    # It rises with each batch, and each time that the line changes.
    sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"),
    # The rows of `series` count every batch up to this revision. The later ones have these points.
    sa.Column("counted_revision", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("uncounted_points", sa.BigInteger, nullable=False, server_default="0"),
    # The summary of a series is stale if its revision is before this one.
    sa.Column("line_revision", sa.BigInteger, nullable=False, server_default="0"),
    sa.Index("ix_trials_uncounted", "id", sqlite_where=IS_UNCOUNTED, postgresql_where=IS_UNCOUNTED),
    # A trial that is deleted with its experiment stays in it, and gets only `deleted_us`.
    *trash_columns("trials", "experiment"),
    sa.UniqueConstraint("experiment_id", "name"),
    sqlite_autoincrement=True,
)

# The names that experiments and trials had, to tell a job that is restarted under its old name.
renames: Final = sa.Table(
    "renames",
    metadata,
    sa.Column("workspace_id", sa.Integer, primary_key=True),
    sa.Column("experiment", Text, primary_key=True),
    # Empty if `row_id` is an experiment's.
    sa.Column("trial", Text, primary_key=True),
    sa.Column("row_id", sa.Integer, nullable=False),
)

IS_SAVER: Final = sa.column("saver_id") == sa.column("id")
IS_ALIVE: Final = sa.column("alive_until_us") > sa.literal_column("0")

# One process that writes to a trial. Times are seconds since the epoch, by its own clock.
attempts: Final = sa.Table(
    "attempts",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("trial_id", sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False),
    sa.Column("key", Text, nullable=False),
    sa.Column("user_id", sa.Integer, nullable=False),
    sa.Column("username", Text, nullable=False),
    # As last reported. RUNNING means crashed once the server's clock passes `alive_until_us`.
    sa.Column("state", sa.Integer, nullable=False),
    sa.Column("begin_time", sa.Double, nullable=False),
    sa.Column("end_time", sa.Double),
    # Added to every time that its own clock gives. `begin_time` and `end_time` have it already.
    sa.Column("clock_offset_s", sa.Double, nullable=False),
    sa.Column("heard_us", sa.BigInteger, nullable=False),
    sa.Column("alive_until_us", sa.BigInteger, nullable=False),
    sa.Column("last_point_time", sa.Double),
    sa.Column("last_save_time", sa.Double),
    # The latest of its beginning, its last point and its last save.
    sa.Column("last_write_time", sa.Double, nullable=False, server_default="0"),
    # The greatest that it has logged or saved.
    sa.Column("last_step", sa.BigInteger),
    # Once it has saved, the attempt that its checkpoints belong to: itself, or its lowest rank.
    sa.Column("saver_id", sa.BigInteger),
    # It has saved, or logged past where it began. For one that said nothing, that is a guess.
    sa.Column("trains", sa.Boolean, nullable=False),
    # It said nothing, and has logged a curve again from its first step.
    sa.Column("restarted", sa.Boolean, nullable=False, server_default=sa.false()),
    # The warnings that it has had, as `Notice`.
    sa.Column("notices", sa.Integer, nullable=False, server_default="0"),
    # What it has declared, as `Kind`, and the checkpoint that it went on from or measures. That is
    # another trial's for a fork, and may be gone. Its parent is the attempt that saved that.
    sa.Column("kind", sa.Integer, nullable=False, server_default="0"),
    sa.Column("is_fork", sa.Boolean, nullable=False),
    # The caller named that checkpoint.
    sa.Column("rolls_back", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("resumed_ref", Text, nullable=False),
    sa.Column("resumed_version_id", sa.BigInteger, index=True),
    sa.Column("resumed_step", sa.BigInteger),
    sa.Column("resumed_attempt_key", Text, nullable=False),
    sa.Column("resumed_save_time", sa.Double),
    sa.Column("origin_json", Text, nullable=False),
    sa.UniqueConstraint("trial_id", "key"),
    # With these, a save, a batch and a heartbeat cost the same after any number of launches.
    sa.Index(None, "trial_id", "begin_time"),
    sa.Index(None, "trial_id", "last_write_time"),
    sa.Index("ix_attempts_parent", "trial_id", "resumed_attempt_key"),
    sa.Index(
        "ix_attempts_savers", "trial_id", "id", sqlite_where=IS_SAVER, postgresql_where=IS_SAVER
    ),
    sa.Index(
        "ix_attempts_alive",
        "trial_id",
        "alive_until_us",
        sqlite_where=IS_ALIVE,
        postgresql_where=IS_ALIVE,
    ),
    sqlite_autoincrement=True,
)

# Every checkpoint that a trial has had. A row outlives its version, so that what an evaluator
# logged for a deleted checkpoint is never taken for training, or for another's score.
trial_saves: Final = sa.Table(
    "trial_saves",
    metadata,
    sa.Column("trial_id", sa.ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("version_id", sa.BigInteger, primary_key=True),
    sa.Column("save_time", sa.Double, nullable=False),
)

trial_hparams: Final = sa.Table(
    "trial_hparams",
    metadata,
    sa.Column("trial_id", sa.ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("name_digest", sa.LargeBinary, primary_key=True),
    # The value as a search compares it. A flag is 0 or 1.
    sa.Column("number", sa.Double),
    sa.Column("remainder", sa.LargeBinary),  # What `number` has rounded off a large integer.
    sa.Column("text", Text),
    sa.Column("name", sa.LargeBinary, nullable=False),
    sa.Column("value_json", Text, nullable=False),
    sqlite_with_rowid=False,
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
    # Tells apart files of one name, or the attempts that one client has written for.
    sa.Column("generation", sa.Integer, nullable=False),
    # A file's stored bytes, or a client's last batch. It moves in the transaction of the points.
    sa.Column("position", sa.BigInteger, nullable=False),
    # Seconds since the epoch by the writer's own clock, and NULL until it has told one.
    sa.Column("begin_time", sa.Double),
    sa.Column("last_point_time", sa.Double),
    # The least step at which it has logged a scalar.
    sa.Column("least_step", sa.BigInteger),
    # The least step of its START markers.
    sa.Column("start_step", sa.BigInteger),
    sa.Column("head", sa.LargeBinary, nullable=False),
    # A file's last stored bytes, or a client's cursor.
    sa.Column("tail", sa.LargeBinary, nullable=False),
    sa.Column("damage_count", sa.BigInteger, nullable=False),
    sa.Column("damage_json", Text, nullable=False),
    sa.Column("attempt_id", sa.BigInteger),
    # The hyperparameters that it has logged, if any.
    sa.Column("hparams_json", Text),
    sa.Index(None, "trial_id", "attempt_id"),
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
    # A trial's series are numbered from 0 as they are made, and tiles refer to them so.
    sa.Column("number", sa.Integer, nullable=False, server_default="0"),
    # The counts and the summary are those of the trial's batches up to this revision.
    sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"),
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
    # A scalar curve as it is shown. A NULL count means stale, and a NULL value NaN.
    sa.Column("shown_count", sa.BigInteger),
    *(sa.Column(name, sa.Double) for name in ("last", "least", "greatest")),
    *(sa.Column(f"{name}_step", sa.BigInteger) for name in ("last", "least", "greatest")),
    # What its chunks and its items take in the catalog.
    sa.Column("stored_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.UniqueConstraint("trial_id", "tag_digest", "kind", "plugin"),
    sa.Index(None, "trial_id", "number", unique=True),
    sqlite_autoincrement=True,
)

# Points of the series whose numbers, divided by `width`, give `band`. A series' points were written
# in this order: its chunks, and then its tiles by width and id. `series/tiles.py` has the format.
tiles: Final = sa.Table(
    "series_tiles",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column(
        "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False
    ),
    sa.Column("width", sa.Integer, nullable=False),
    sa.Column("band", sa.Integer, nullable=False),
    # It is never merged again, because it is full or damaged.
    sa.Column("sealed", sa.Boolean, nullable=False),
    # It has no batch after this revision of its trial.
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

# The forks that have not yet copied all of their parent's points, and where each goes on.
fork_copies: Final = sa.Table(
    "fork_copies",
    metadata,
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
    # Nothing reads it. Dropping it would have SQLite rewrite every point.
    sa.Column("sealed", sa.Boolean, nullable=False),
    sa.Column("point_count", sa.Integer, nullable=False),
    sa.Column("first_step", sa.BigInteger, nullable=False),
    sa.Column("min_step", sa.BigInteger, nullable=False),
    sa.Column("max_step", sa.BigInteger, nullable=False),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.Index("ix_series_chunks_steps", "series_id", "max_step", "min_step"),
    sa.Index(None, "writer_id", "sealed", "series_id", "point_count"),
    sqlite_autoincrement=True,
)

_HAS_CONTENT: Final = sa.column("content_id").is_not(None)

# What the points of tensor and blob series refer to: such a point's value is its `number`.
items: Final = sa.Table(
    "series_items",
    metadata,
    sa.Column("series_id", BigId, sa.ForeignKey("series.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    # Where a large one lies. Its `data` is then empty, and its `checksum` 0.
    sa.Column("content_id", BigId, sa.ForeignKey("contents.id")),
    sa.Index(None, "content_id", sqlite_where=_HAS_CONTENT, postgresql_where=_HAS_CONTENT),
)
