"""What every domain's tables share, and the store's own table."""

import time
from typing import Final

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


def now_us() -> int:
    """Microseconds since the epoch, which is how the catalog keeps every time."""
    return time.time_ns() // 1000
