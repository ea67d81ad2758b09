"""List the manifests that may have large leaves, for the server to move to the byte store."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import BigId

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.create_table(
        "old_manifests",
        sa.Column(
            "version_id",
            BigId,
            sa.ForeignKey("versions.id", ondelete="CASCADE"),
            primary_key=True,
            autoincrement=False,
        ),
    )
    # Neither database reads a value to give its length.
    op.execute(
        "INSERT INTO old_manifests SELECT version_id FROM manifests WHERE length(data) >= 16384"
    )
