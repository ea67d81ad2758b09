"""Create the tables of trees."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId, Text

revision = "0004"
down_revision = "0003"


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *constraints, nullable=False, **options)


def _workspace() -> sa.Column[Any]:
    return _required("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id"))


def _owned_by(table: str) -> sa.ForeignKey:
    return sa.ForeignKey(f"{table}.id", ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "trees",
        _required("id", BigId, primary_key=True),
        _workspace(),
        _required("name", Text),
        _required("last_number", sa.BigInteger),
        sa.UniqueConstraint("workspace_id", "name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "versions",
        _required("id", BigId, primary_key=True),
        _required("tree_id", BigId, sa.ForeignKey("trees.id")),
        _required("number", sa.BigInteger),
        sa.Column("step", sa.BigInteger),
        sa.Column(
            "trial_id", sa.Integer, sa.ForeignKey("trials.id", ondelete="SET NULL"), index=True
        ),
        _required("size_bytes", sa.BigInteger),
        _required("sent_bytes", sa.BigInteger),
        _required("leaf_count", sa.Integer),
        _required("metadata_json", Text),
        _required("created_us", sa.BigInteger),
        _required("manifest_digest", sa.LargeBinary),
        _required("request_key", sa.LargeBinary, unique=True),
        _required("fingerprints", sa.LargeBinary),
        sa.UniqueConstraint("tree_id", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "manifests",
        _required("version_id", BigId, _owned_by("versions"), primary_key=True),
        _required("data", sa.LargeBinary),
    )
    op.create_table(
        "blobs",
        _required("id", BigId, primary_key=True),
        _workspace(),
        _required("key", Text, unique=True),
        _required("size_bytes", sa.BigInteger),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "contents",
        _required("id", BigId, primary_key=True),
        _workspace(),
        _required("digest", sa.LargeBinary),
        _required("size_bytes", sa.BigInteger),
        _required("blob_id", BigId, sa.ForeignKey("blobs.id"), index=True),
        _required("blob_offset", sa.BigInteger),
        _required("block_bytes", sa.Integer),
        _required("checksums", sa.LargeBinary),
        _required("damaged", sa.Boolean),
        sa.UniqueConstraint("workspace_id", "digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "version_contents",
        _required("version_id", BigId, _owned_by("versions"), primary_key=True),
        _required("content_id", BigId, sa.ForeignKey("contents.id"), primary_key=True, index=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "leases",
        _required("id", Text, primary_key=True),
        sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id")),
        _required("expires_us", sa.BigInteger),
        _required("sent_bytes", sa.BigInteger),
    )
    op.create_table(
        "pins",
        _required("lease_id", Text, _owned_by("leases"), primary_key=True),
        _required("blob_id", BigId, sa.ForeignKey("blobs.id"), primary_key=True, index=True),
    )
    op.create_table(
        "rank_parts",
        _required("request_key", sa.LargeBinary, primary_key=True),
        _required("rank", sa.Integer, primary_key=True),
        _required("rank_count", sa.Integer),
        _required("lease_id", Text, _owned_by("leases"), index=True),
        _required("fingerprint", sa.LargeBinary),
        sa.Column("failure", Text),
        _required("metadata_json", Text),
        _required("manifest", sa.LargeBinary),
    )
    op.create_table(
        "deletions",
        _required("request_key", sa.LargeBinary, primary_key=True),
        _required("deleted_count", sa.BigInteger),
        _required("created_us", sa.BigInteger),
    )
