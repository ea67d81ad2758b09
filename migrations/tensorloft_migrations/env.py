"""Alembic's entry point. The server passes a connection that is already in a transaction."""

import sqlalchemy as sa
from alembic import context

from tensorloft_migrations.columns import NAMING_CONVENTION

context.configure(
    connection=context.config.attributes["connection"],
    render_as_batch=True,
    # Only for its names, which SQLite needs if a constraint is ever to be dropped.
    target_metadata=sa.MetaData(naming_convention=NAMING_CONVENTION),
)
context.run_migrations()
