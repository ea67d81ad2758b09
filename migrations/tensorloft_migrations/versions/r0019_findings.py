"""Keep what is measured of checkpoints, and the findings, for as long as their trials.

The summaries that boards show become part of that. The earlier ones are computed again.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import Text

revision = "0019"
down_revision = "0018"


def _trial() -> sa.ForeignKey:
    return sa.ForeignKey("trials.id", ondelete="CASCADE")


def _checkpoint() -> sa.Column[Any]:
    measured = sa.ForeignKey("measured_checkpoints.version_id", ondelete="CASCADE")
    return sa.Column("version_id", sa.BigInteger, measured, primary_key=True, autoincrement=False)


def _data() -> sa.Column[bytes]:
    return sa.Column("data", sa.LargeBinary, nullable=False)


def upgrade() -> None:
    op.create_table(
        "measured_checkpoints",
        sa.Column("version_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("trial_id", sa.Integer, _trial(), nullable=False, index=True),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("attempt_id", sa.BigInteger),
        sa.Column("saved_at", sa.Double, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("list_digest", sa.LargeBinary, nullable=False),
        sa.Column("is_finite", sa.Boolean, nullable=False),
        sa.Column("parent_id", sa.BigInteger),
    )
    op.create_table(
        "tensor_lists",
        sa.Column("trial_id", sa.Integer, _trial(), primary_key=True),
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        _data(),
    )
    op.create_table(
        "checkpoint_figures", _checkpoint(), sa.Column("updates", sa.LargeBinary), _data()
    )
    op.create_table("checkpoint_sketches", _checkpoint(), _data())
    op.create_table(
        "findings", _checkpoint(), sa.Column("position", sa.Integer, primary_key=True), _data()
    )
    op.drop_table("checkpoint_groups")
    op.create_table(
        "checkpoint_groups",
        _checkpoint(),
        sa.Column("name", Text, primary_key=True),
        sa.Column("summary", sa.LargeBinary, nullable=False),
    )
