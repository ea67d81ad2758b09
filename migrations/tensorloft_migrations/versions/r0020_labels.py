"""Give each trial labels and a note."""

import sqlalchemy as sa
from alembic import op

from tensorloft_migrations.columns import Text

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    for name, default in ("label_lines", ""), ("note", ""), ("annotated_json", "{}"):
        op.add_column("trials", sa.Column(name, Text, nullable=False, server_default=default))
