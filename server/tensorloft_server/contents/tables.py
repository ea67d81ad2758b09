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
# How a content is stored, if not plain. The content's size and checksums stay the plain ones.
encodings: Final = sa.Table(
    "encodings",
    metadata,
    sa.Column(
        "content_id",
        sa.ForeignKey("contents.id", ondelete="CASCADE"),
        primary_key=True,
        autoincrement=False,
    ),
    # The row holds only while the content lies in this blob. So whatever moves a content to plain
    # bytes, such as a save that repairs it, need not know of encodings.
    sa.Column("blob_id", BigId, nullable=False),
    # What its blocks are patches against.
    sa.Column("base_id", sa.ForeignKey("contents.id"), index=True),
    sa.Column("stored_bytes", sa.BigInteger, nullable=False),
    # Of each encoded block, as 4 little-endian bytes.
    sa.Column("block_sizes", ShortBytes, nullable=False),
)
ENCODING_HOLDS: Final = sa.and_(
    encodings.c.content_id == contents.c.id, encodings.c.blob_id == contents.c.blob_id
)
WITH_ENCODINGS: Final = contents.outerjoin(encodings, ENCODING_HOLDS)
STORED_BYTES: Final = sa.func.coalesce(encodings.c.stored_bytes, contents.c.size_bytes)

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
