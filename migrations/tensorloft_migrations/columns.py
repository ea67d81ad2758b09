"""Column types and constraint names. Released revisions use them, so they never change."""

from typing import Final

import sqlalchemy as sa

Text: Final = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
"""Text that sorts by bytes on both databases. It cannot hold NUL."""

BigId: Final = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
"""A 64-bit id: SQLite counts only in a column that is declared INTEGER."""

NAMING_CONVENTION: Final = {
    "pk": "pk_%(table_name)s",
    "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    "ix": "ix_%(table_name)s_%(column_0_N_name)s",
}
