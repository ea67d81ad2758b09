"""Tables of the byte store. A content lies in a blob, and that link restricts deletion."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, ShortBytes, Text, metadata

# The row is made before the file and removed after it, so a file with no row is garbage.
blobs: Final = sa.Table(
    "blobs",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id"), nullable=False),
    sa.Column("key", Text, nullable=False, unique=True),
    # 0 until it is whole.
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sqlite_autoincrement=True,
)
contents: Final = sa.Table(
    "contents",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id"), nullable=False),
    sa.Column("digest", ShortBytes, nullable=False),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("blob_id", sa.ForeignKey("blobs.id"), nullable=False, index=True),
    sa.Column("blob_offset", sa.BigInteger, nullable=False),
    sa.Column("block_bytes", sa.Integer, nullable=False),
    sa.Column("checksums", ShortBytes, nullable=False),
    # Saves then send it again, and the row moves to the new copy.
    sa.Column("damaged", sa.Boolean, nullable=False),
    sa.UniqueConstraint("workspace_id", "digest"),
    sqlite_autoincrement=True,
)
leases: Final = sa.Table(
    "leases",
    metadata,
    sa.Column("id", Text, primary_key=True),
    # An upload's. A backup's lease has none, and holds every blob.
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id")),
    sa.Column("expires_us", sa.BigInteger, nullable=False),
    sa.Column("sent_bytes", sa.BigInteger, nullable=False),
)
pins: Final = sa.Table(
    "pins",
    metadata,
    sa.Column("lease_id", sa.ForeignKey("leases.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("blob_id", sa.ForeignKey("blobs.id"), primary_key=True, index=True),
)
