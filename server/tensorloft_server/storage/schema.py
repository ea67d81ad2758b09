"""What every domain's tables share, and the store's own table."""

import time
from typing import Any, Final

import sqlalchemy as sa

from tensorloft_migrations.columns import NAMING_CONVENTION
from tensorloft_migrations.columns import BigId as BigId
from tensorloft_migrations.columns import Text as Text

metadata: Final = sa.MetaData(naming_convention=NAMING_CONVENTION)

store: Final = sa.Table(
    "store",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("format_version", sa.Integer, nullable=False),
    sa.Column("secret", sa.LargeBinary, nullable=False),
    # False until the blob store carries the same id, so a first start can be cut off anywhere.
    sa.Column("paired", sa.Boolean, nullable=False),
)


class ShortBytes(sa.LargeBinary):
    """For columns that are sent by the thousand: `LargeBinary` wraps each value for the driver."""

    def bind_processor(self, dialect: sa.Dialect) -> None:
        return None


def trash_columns(table: str, parent: str) -> list[sa.Column[Any] | sa.Index]:
    """Return the columns, all NULL at first, of a table whose rows can be in the trash."""
    former = f"former_{parent}_id"
    made: list[sa.Column[Any] | sa.Index] = [
        sa.Column("deleted_us", sa.BigInteger),
        sa.Column("deleted_by", Text),
        sa.Column(former, sa.Integer),
    ]
    for column in "deleted_us", former:  # Partial, so that no search for live rows uses them.
        is_set = sa.column(column).is_not(None)
        made.append(
            sa.Index(f"ix_{table}_{column}", column, sqlite_where=is_set, postgresql_where=is_set)
        )
    return made


def now_us() -> int:
    """Microseconds since the epoch, which is how the catalog keeps every time."""
    return time.time_ns() // 1000
