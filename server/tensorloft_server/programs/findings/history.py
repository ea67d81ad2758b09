"""A line's figures side by side: a row for each checkpoint and a column for each tensor."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
import sqlalchemy as sa

from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.figures import TensorList
from tensorloft_server.programs.findings.records import Measured, Records

_MOST_CELLS: Final = 2_000_000
_LEAST_CHECKPOINTS: Final = 32


class History:
    """The newest checkpoints of a line, as many as `_MOST_CELLS` allows.

    A tensor that a checkpoint lacks has NaN in that row.

    Args:
        line: At least one measured checkpoint, oldest first.
        fresh: By id, updates that take the place of the stored ones.
    """

    def __init__(
        self,
        connection: sa.Connection,
        records: Records,
        line: Sequence[Measured],
        fresh: Mapping[int, Values] | None = None,
    ) -> None:
        width = len(records.tensors(connection, line[-1]))
        self.checkpoints = line[-max(_LEAST_CHECKPOINTS, _MOST_CELLS // (width + 1)) :]
        self.omitted_count = len(line) - len(self.checkpoints)
        self.steps = [each.step for each in self.checkpoints]
        by_list = {each.list_digest: each for each in reversed(self.checkpoints)}
        lists = {digest: records.tensors(connection, each) for digest, each in by_list.items()}
        self.tensors = TensorList.union(list(lists.values()))
        self._places = {
            digest: slice(None) if each is self.tensors else each.shared_with(self.tensors)[1]
            for digest, each in lists.items()
        }
        found = {**records.updates(connection, self.checkpoints), **(fresh or {})}
        self.updates, self.relative_updates, self.flaws = (
            self.aligned({key: each[name] for key, each in found.items()})
            for name in ("norm", "relative", "flaw")
        )

    def aligned(self, by_id: Mapping[int, Values], dtype: type = np.float32) -> Values:
        """Return the matrix of a figure that each checkpoint has for its own tensors."""
        matrix: Values = np.full((len(self.checkpoints), len(self.tensors)), np.nan, dtype)
        for row, each in zip(matrix, self.checkpoints, strict=True):
            if each.id in by_id:
                row[self._places[each.list_digest]] = by_id[each.id]
        return matrix
