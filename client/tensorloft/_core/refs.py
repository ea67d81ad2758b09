"""Names of trees, and refs: `name` for the newest version, `name@3` for one of them."""

import re
from dataclasses import dataclass

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import check_name, utf8
from tensorloft._core.text import trimmed


@dataclass(frozen=True)
class Ref:
    name: str
    number: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Ref":
        utf8(text, "a ref")
        name, at, number = (trimmed(part) for part in text.partition("@"))
        if at and not re.fullmatch("0*[1-9][0-9]{0,17}", number):
            raise InvalidInput(
                f"{text[:600]!r} is not a ref; write NAME for the newest version, or NAME@N with a "
                "number from 1"
            )
        return cls(tree_name(name), int(number.lstrip("0")) if at else None)

    def __str__(self) -> str:
        return self.name if self.number is None else f"{self.name}@{self.number}"


def tree_name(text: str) -> str:
    """Return the name without the spaces around it, or raise `InvalidInput`."""
    utf8(text, "the tree name")
    name = check_name(trimmed(text), "tree")
    if "@" in name:
        raise InvalidInput(f"the tree name {name!r} has an '@', which marks a version; remove it")
    return name
