"""Tables of webhooks, and of the messages that wait for them."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata

webhooks: Final = sa.Table(
    "webhooks",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    # NULL for every workspace.
    sa.Column("workspace_id", sa.Integer, sa.ForeignKey("workspaces.id")),
    # Often a credential in itself, so it is never returned or logged.
    sa.Column("url", Text, nullable=False),
    sa.Column("secret", sa.LargeBinary, nullable=False),
    sa.Column("description", Text, nullable=False),
    sa.Column("events", Text, nullable=False),  # Separated by spaces.
    sa.Column("stall_s", sa.Double, nullable=False),
    sa.Column("request_id", Text),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("tried_us", sa.BigInteger),
    # Why the last try failed, or "" if it worked.
    sa.Column("error", Text, nullable=False, server_default=""),
    sa.Column("dropped_count", sa.Integer, nullable=False, server_default="0"),
    sqlite_autoincrement=True,
)

# A row lasts until its receiver has accepted it, or it is too old to be news.
deliveries: Final = sa.Table(
    "webhook_deliveries",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column(
        "webhook_id", sa.ForeignKey("webhooks.id", ondelete="CASCADE"), nullable=False, index=True
    ),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("tries", sa.Integer, nullable=False),
    # A replica claims the row by moving this forward.
    sa.Column("due_us", sa.BigInteger, nullable=False, index=True),
    sa.Column("message_json", Text, nullable=False),
    sqlite_autoincrement=True,
)

# What is still to be said of an attempt. Each of its reports moves `due_us`.
watches: Final = sa.Table(
    "webhook_watches",
    metadata,
    sa.Column("attempt_id", sa.ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True),
    # When it ended, or will have crashed. NULL once that has been dealt with.
    sa.Column("due_us", sa.BigInteger, index=True),
    # When its launch's end was announced on its account, in seconds since the epoch.
    sa.Column("announced_time", sa.Double),
)

# The last stall of a running attempt that a webhook was told of. Each next one has to be twice as
# long, so that a job which merely logs seldom is soon left in peace.
stalls: Final = sa.Table(
    "webhook_stalls",
    metadata,
    sa.Column("attempt_id", sa.ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("webhook_id", sa.ForeignKey("webhooks.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("last_write_time", sa.Double, nullable=False),
    sa.Column("next_stall_s", sa.Double, nullable=False),
)
