"""A value that each rank of a job saves for itself."""

from dataclasses import dataclass
from typing import Any

from tensorloft._values.structure.containers import Container, CustomContainer
from tensorloft._values.structure.treedefs import LIST


@dataclass(frozen=True, eq=False)
class PerRank(CustomContainer):
    """Marks `value` as belonging to this rank alone, such as a random generator's state.

    `value` may be any tree. It loads as a list of every rank's value, in rank order. The list has
    one item if one process saved it, and has None for a rank that saved nothing under that key. In
    `like=`, a `PerRank` also loads the whole list, and each item is restored like `value` as far as
    their structures match.
    """

    value: Any

    def _as_container(self) -> Container:
        return Container(LIST, range(1), [self.value], list, is_per_rank=True)
