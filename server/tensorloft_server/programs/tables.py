"""Tables of programs. What they hold has been read from versions."""

from typing import Any, Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import Text, metadata

# What was found by reading one tensor or two. Any version with the same content can use the row.
# It can be computed again, and goes with the version that it came from.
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

# A trial's checkpoint that has been measured. This row, and those that depend on it, outlast the
# version and go with the trial. `findings.figures` has the formats of their bytes.
measured_checkpoints: Final = sa.Table(
    "measured_checkpoints",
    metadata,
    sa.Column("version_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column(
        "trial_id", sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False, index=True
    ),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("attempt_id", sa.BigInteger),
    sa.Column("saved_at", sa.Double, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    # Of its row in `tensor_lists`.
    sa.Column("list_digest", sa.LargeBinary, nullable=False),
    sa.Column("is_finite", sa.Boolean, nullable=False),
    # The checkpoint that its updates are counted from: 0 for none, and NULL before any review.
    sa.Column("parent_id", sa.BigInteger),
)

tensor_lists: Final = sa.Table(
    "tensor_lists",
    metadata,
    sa.Column("trial_id", sa.ForeignKey("trials.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)


def _checkpoint() -> sa.Column[Any]:
    measured = sa.ForeignKey(measured_checkpoints.c.version_id, ondelete="CASCADE")
    return sa.Column("version_id", sa.BigInteger, measured, primary_key=True, autoincrement=False)


checkpoint_figures: Final = sa.Table(
    "checkpoint_figures",
    metadata,
    _checkpoint(),
    sa.Column("updates", sa.LargeBinary),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

checkpoint_sketches: Final = sa.Table(
    "checkpoint_sketches",
    metadata,
    _checkpoint(),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# What a board shows. The group "" is the whole tree, and is always there.
checkpoint_groups: Final = sa.Table(
    "checkpoint_groups",
    metadata,
    _checkpoint(),
    sa.Column("name", Text, primary_key=True),
    sa.Column("summary", sa.LargeBinary, nullable=False),
)

# Each belongs to the first checkpoint that shows it, and is shown while that is on the line.
findings: Final = sa.Table(
    "findings",
    metadata,
    _checkpoint(),
    sa.Column("position", sa.Integer, primary_key=True),
    # A serialised `Finding`.
    sa.Column("data", sa.LargeBinary, nullable=False),
)
