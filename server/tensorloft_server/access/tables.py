"""Tables of users, tokens and workspaces."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import Text, metadata

workspaces: Final = sa.Table(
    "workspaces",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", Text, nullable=False, unique=True),
    sqlite_autoincrement=True,
)

users: Final = sa.Table(
    "users",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", Text, nullable=False, unique=True),
    sa.Column("display_name", Text, nullable=False),
    sa.Column("is_admin", sa.Boolean, nullable=False),
    sqlite_autoincrement=True,
)

tokens: Final = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("user_id", sa.ForeignKey("users.id"), nullable=False),
    sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
    sqlite_autoincrement=True,
)
