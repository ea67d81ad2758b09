"""Tables of why attempts failed, what they printed, and their system metrics."""

from typing import Any, Final

import sqlalchemy as sa

from tensorloft_server.storage.schema import BigId, Text, metadata


def _attempt_id() -> sa.Column[Any]:
    owner = sa.ForeignKey("attempts.id", ondelete="CASCADE")
    return sa.Column("attempt_id", BigId, owner, primary_key=True, autoincrement=False)


# What an attempt that failed has said of it.
attempt_causes: Final = sa.Table(
    "attempt_causes",
    metadata,
    _attempt_id(),
    sa.Column("exit_code", sa.Integer),
    sa.Column("summary", Text, nullable=False),
    sa.Column("traceback", Text, nullable=False),
)

# How far an attempt's output and samples have come.
attempt_records: Final = sa.Table(
    "attempt_records",
    metadata,
    _attempt_id(),
    # The bytes of all its whole lines, kept or not.
    sa.Column("output_end", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("sample_count", sa.Integer, nullable=False, server_default="0"),
    sa.Column("sampled_us", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("unfinished", sa.LargeBinary, nullable=False),
)

# Lines in UTF-8, and the offset in the attempt's output at which they start.
attempt_output: Final = sa.Table(
    "attempt_output",
    metadata,
    _attempt_id(),
    sa.Column("start", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# A JSON object of numbers by name, and when they were measured by the attempt's clock.
attempt_samples: Final = sa.Table(
    "attempt_samples",
    metadata,
    _attempt_id(),
    sa.Column("time_us", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)
