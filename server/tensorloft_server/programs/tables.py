"""Tables of programs. Every row can be computed again, and goes with the version it came from."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import Text, metadata

# What was found by reading one tensor or two. Any version with the same content can use the row.
tensor_answers: Final = sa.Table(
    "tensor_answers",
    metadata,
    # A hash of the question, the workspace, and each tensor's dtype, shape and pieces.
    sa.Column("key", sa.LargeBinary, primary_key=True),
    sa.Column(
        "version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), nullable=False, index=True
    ),
    sa.Column("other_version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), index=True),
    sa.Column("answer", sa.LargeBinary, nullable=False),
)

# What a board shows of a trial's version. The group "" is the whole tree, and is always there.
checkpoint_groups: Final = sa.Table(
    "checkpoint_groups",
    metadata,
    sa.Column("version_id", sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("name", Text, primary_key=True),
    sa.Column("summary", sa.LargeBinary, nullable=False),
)
