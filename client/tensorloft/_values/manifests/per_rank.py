"""A value that each rank of a job saves for itself."""

from dataclasses import dataclass
from typing import Any

from tensorloft._values.structure.containers import Container, CustomContainer
from tensorloft._values.structure.treedefs import LIST


@dataclass(frozen=True, eq=False)
class PerRank(CustomContainer):
    """Marks `value`, which may be any tree, as this rank's own, such as a generator's state.

    It loads as a list with each rank's value, by rank: of one item if one process saved it, and
    with None for a rank that had nothing under that key. In `like=` it also gives the whole list,
    with each item restored like `value` as far as the two match.
    """

    value: Any

    def _as_container(self) -> Container:
        return Container(LIST, range(1), [self.value], list, is_per_rank=True)
