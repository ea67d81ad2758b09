"""Let searches tell large integers apart, and compare text that spells a number as that number."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("trial_hparams", sa.Column("remainder", sa.LargeBinary))
    # The server indexes a stale trial's hyperparameters again before it searches them.
    op.execute(
        """
        UPDATE trials SET summaries_stale = TRUE WHERE id IN (
            SELECT trial_id FROM trial_hparams
            WHERE abs(number) >= 9007199254740992
                OR substr(ltrim(text, ' +-.'), 1, 1) BETWEEN '0' AND '9'
        )
        """
    )
