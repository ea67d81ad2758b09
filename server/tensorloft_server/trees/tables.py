"""Tables of trees and their versions.

A version uses contents, a content lies in a blob, and both links restrict deletion. So the
database itself refuses to lose bytes that a version needs.
"""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata, trash_columns

# A row outlives its versions, so that no number is used twice.
trees: Final = sa.Table(
    "trees",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id"), nullable=False),
    sa.Column("name", Text, nullable=False),
    sa.Column("last_number", sa.BigInteger, nullable=False),
    sa.UniqueConstraint("workspace_id", "name"),
    sqlite_autoincrement=True,
)

versions: Final = sa.Table(
    "versions",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("tree_id", sa.ForeignKey("trees.id"), nullable=False),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("step", sa.BigInteger),
    sa.Column("trial_id", sa.ForeignKey("trials.id", ondelete="SET NULL"), index=True),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("sent_bytes", sa.BigInteger, nullable=False),
    sa.Column("leaf_count", sa.Integer, nullable=False),
    sa.Column("metadata_json", Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("manifest_digest", sa.LargeBinary, nullable=False),
    # A retry has the same key, and each of its ranks the same fingerprint.
    sa.Column("request_key", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("fingerprints", sa.LargeBinary, nullable=False),
    sa.Column("attempt_id", sa.BigInteger),
    # When its values were taken, by the saver's clock, if the saver has said.
    sa.Column("save_time", sa.Double),
    sa.Column("created_by", Text, nullable=False, server_default=""),
    sa.Column("metrics_json", Text, nullable=False, server_default="{}"),
    # A copy of the scores that evaluators have logged for it.
    sa.Column("evaluated_json", Text, nullable=False, server_default="{}"),
    sa.Column("inputs_json", Text, nullable=False, server_default="[]"),
    # It stays true when the trial is deleted, so that a new one of that name does not adopt it.
    sa.Column("had_trial", sa.Boolean, nullable=False, server_default=sa.false()),
    # A save's retention leaves it alone: it has sent it to the trash before, or format 1 stored it
    # in no trial.
    sa.Column("retention_exempt", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("warned_unscored", sa.Boolean, nullable=False, server_default=sa.false()),
    # In the trash it keeps its tree and number, and `ALL_VERSIONS` leaves it out. While its trial
    # is there, `former_trial_id` has what `trial_id` had.
    *trash_columns("versions", "trial"),
    sa.UniqueConstraint("tree_id", "number"),
    sqlite_autoincrement=True,
)

# The link to the version restricts deletion, so the database itself keeps what has an alias.
aliases: Final = sa.Table(
    "aliases",
    metadata,
    sa.Column("tree_id", sa.ForeignKey("trees.id"), primary_key=True),
    sa.Column("name", Text, primary_key=True),
    sa.Column("version_id", sa.ForeignKey("versions.id"), nullable=False, index=True),
)

alias_changes: Final = sa.Table(
    "alias_changes",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("tree_id", sa.ForeignKey("trees.id"), nullable=False, index=True),
    sa.Column("alias", Text, nullable=False),
    # Empty if the alias was removed.
    sa.Column("ref", Text, nullable=False),
    sa.Column("username", Text, nullable=False),
    sa.Column("changed_us", sa.BigInteger, nullable=False),
    sa.Column("request_key", sa.LargeBinary, nullable=False, unique=True),
    sqlite_autoincrement=True,
)

# The refs that a version had before it moved to another tree with its trial.
former_refs: Final = sa.Table(
    "former_refs",
    metadata,
    sa.Column("tree_id", sa.ForeignKey("trees.id"), primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column(
        "version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), nullable=False, index=True
    ),
)

manifests: Final = sa.Table(
    "manifests",
    metadata,
    sa.Column("version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True),
    # In the form that `manifests.Row` reads.
    sa.Column("data", sa.LargeBinary, nullable=False),
)

version_contents: Final = sa.Table(
    "version_contents",
    metadata,
    sa.Column("version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("content_id", sa.ForeignKey("contents.id"), primary_key=True, index=True),
    sqlite_with_rowid=False,
)


# What each rank has committed of a version that is not yet whole.
rank_parts: Final = sa.Table(
    "rank_parts",
    metadata,
    sa.Column("request_key", sa.LargeBinary, primary_key=True),
    sa.Column("rank", sa.Integer, primary_key=True),
    sa.Column("rank_count", sa.Integer, nullable=False),
    sa.Column(
        "lease_id", sa.ForeignKey("leases.id", ondelete="CASCADE"), nullable=False, index=True
    ),
    sa.Column("fingerprint", sa.LargeBinary, nullable=False),
    # Why the parts made no version, for the ranks that wait: a reason, a line break and the text.
    sa.Column("failure", Text),
    sa.Column("metadata_json", Text, nullable=False),
    sa.Column("manifest", sa.LargeBinary, nullable=False),
    # The rank's attempt, metrics and retention.
    sa.Column("details_json", Text, nullable=False, server_default="{}"),
)

# Kept for a day, to recognise retries.
deletions: Final = sa.Table(
    "deletions",
    metadata,
    sa.Column("request_key", sa.LargeBinary, primary_key=True),
    sa.Column("deleted_count", sa.BigInteger, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
)

# Versions that retention has deleted, kept for a day. A rank that asks late, or a save that is
# sent again, then still learns that it was stored. So does a waiting rank of one that a user
# has deleted, under another key.
expired_saves: Final = sa.Table(
    "expired_saves",
    metadata,
    sa.Column("request_key", sa.LargeBinary, primary_key=True),
    sa.Column("fingerprints", sa.LargeBinary, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("version_json", Text, nullable=False),
)

# What a trial's last save with `keep_best` ranked by. The console sorts by it.
retention_metrics: Final = sa.Table(
    "retention_metrics",
    metadata,
    sa.Column("trial_id", sa.ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("tag", sa.LargeBinary, nullable=False),
    sa.Column("maximize", sa.Boolean, nullable=False),
    sa.Column("changed_us", sa.BigInteger, nullable=False),
)
