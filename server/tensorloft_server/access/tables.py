"""Tables of users, tokens, workspaces and the audit record."""

import enum
from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata


class TokenKind(enum.IntEnum):
    """Where a token came from, which decides when it ends."""

    LOGIN = 1
    """From any way of logging in. It ends at logout, and when the password changes."""
    API = 2
    SERVER = 3
    """The one in a server's data folder."""


workspaces: Final = sa.Table(
    "workspaces",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", Text, nullable=False),
    sa.Column("folded_name", Text, nullable=False, unique=True),
    sa.Column("request_id", Text),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("quota_bytes", sa.BigInteger),
    sqlite_autoincrement=True,
)

users: Final = sa.Table(
    "users",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", Text, nullable=False),
    sa.Column("folded_name", Text, nullable=False, unique=True),
    sa.Column("display_name", Text, nullable=False),
    sa.Column("is_admin", sa.Boolean, nullable=False),
    sa.Column("active", sa.Boolean, nullable=False),
    sa.Column("password_hash", Text),
    sa.Column("request_id", Text),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    # The identity that signs in as this user, if any does.
    sa.Column("issuer", Text),
    sa.Column("subject", Text),
    sa.Column("admin_by_group", sa.Boolean),  # True if only a group makes them a server admin.
    sa.Index("ix_users_issuer_subject", "issuer", "subject", unique=True),
    sqlite_autoincrement=True,
)

members: Final = sa.Table(
    "members",
    metadata,
    sa.Column("user_id", sa.ForeignKey("users.id"), primary_key=True),
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id"), primary_key=True, index=True),
    sa.Column("role", sa.Integer, nullable=False),
    # Set while a group gives `role`: the one that is left when the group goes, or 0 for none.
    sa.Column("role_by_hand", sa.Integer),
)

# Revoking a token deletes its row.
tokens: Final = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("user_id", sa.ForeignKey("users.id"), nullable=False),
    sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("kind", sa.Integer, nullable=False),
    sa.Column("description", Text, nullable=False),
    sa.Column("request_id", Text),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("expires_us", sa.BigInteger, index=True),
    sa.UniqueConstraint("user_id", "request_id"),
    sqlite_autoincrement=True,
)

# A code dies with the token that asked for it.
login_codes: Final = sa.Table(
    "login_codes",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column(
        "token_id", sa.ForeignKey("tokens.id", ondelete="CASCADE"), nullable=False, index=True
    ),
    sa.Column("expires_us", sa.BigInteger, nullable=False, index=True),
)

# Terminals that wait for a browser. `token_id` is the login of whoever approved.
pending_logins: Final = sa.Table(
    "pending_logins",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("code", Text, nullable=False, unique=True),
    sa.Column("host", Text, nullable=False),
    sa.Column("address", Text, nullable=False),
    sa.Column("token_id", sa.ForeignKey("tokens.id", ondelete="CASCADE"), index=True),
    sa.Column("expires_us", sa.BigInteger, nullable=False, index=True),
    sqlite_autoincrement=True,
)

# Keyed by a digest, since people type their password as their name now and then.
login_failures: Final = sa.Table(
    "login_failures",
    metadata,
    sa.Column("name_digest", sa.LargeBinary, primary_key=True),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("last_us", sa.BigInteger, nullable=False, index=True),
)

audit_entries: Final = sa.Table(
    "audit_entries",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column("time_us", sa.BigInteger, nullable=False, index=True),
    sa.Column("user_id", sa.ForeignKey("users.id")),
    sa.Column("action", Text, nullable=False),
    sa.Column("target", Text, nullable=False),
    sa.Column("workspace_id", sa.ForeignKey("workspaces.id"), index=True),
    sa.Column("details", Text, nullable=False),  # A JSON object of strings.
    sqlite_autoincrement=True,
)
