"""Tables of trees and their versions.

A version uses contents, a content lies in a blob, and both links restrict deletion. So the
database itself refuses to lose bytes that a version needs.
"""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata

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
    sa.UniqueConstraint("tree_id", "number"),
    sqlite_autoincrement=True,
)

manifests: Final = sa.Table(
    "manifests",
    metadata,
    sa.Column("version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True),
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
    # Why the parts did not fit together, for the ranks that wait.
    sa.Column("failure", Text),
    sa.Column("metadata_json", Text, nullable=False),
    sa.Column("manifest", sa.LargeBinary, nullable=False),
)

# Kept for a day, to recognise retries.
deletions: Final = sa.Table(
    "deletions",
    metadata,
    sa.Column("request_key", sa.LargeBinary, primary_key=True),
    sa.Column("deleted_count", sa.BigInteger, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
)
