"""Names of trees, and refs: `name`, `name@3`, `name@alias` or `name@step=35`."""

import re
from dataclasses import dataclass, field
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import check_name, utf8
from tensorloft._core.text import trimmed

_ALIAS: Final = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,127}")
_STEP: Final = re.compile(r"step *= *(-?[0-9]{1,19})")
_EXACT: Final = re.compile(r"([1-9][0-9]{0,17})~([0-9]{1,18})")


@dataclass(frozen=True)
class Ref:
    """A tree, and at most one of a version's number, an alias and a step."""

    name: str
    number: int | None = None
    alias: str | None = None
    step: int | None = None
    created_us: int | None = field(default=None, compare=False)
    """With a number, when that version was made. A restored store gives numbers out again."""

    @classmethod
    def parse(cls, text: str) -> "Ref":
        utf8(text, "a ref")
        name, at, number = (trimmed(part) for part in text.partition("@"))
        if _ALIAS.fullmatch(number):
            return cls(tree_name(name), alias=number)
        if (step := _STEP.fullmatch(number)) and -(2**63) <= int(step[1]) < 2**63:
            return cls(tree_name(name), step=int(step[1]))
        if exact := _EXACT.fullmatch(number):
            return cls(tree_name(name), int(exact[1]), created_us=int(exact[2]))
        if at and not re.fullmatch("0*[1-9][0-9]{0,17}", number):
            raise InvalidInput(
                f"{text[:600]!r} is not a ref; write NAME for the newest version, NAME@N with a "
                "number from 1, NAME@ALIAS, or NAME@step=N"
            )
        return cls(tree_name(name), int(number.lstrip("0")) if at else None)

    @property
    def exactly(self) -> str:
        """The text for a request, which no other version will ever answer to."""
        return str(self) if self.created_us is None else f"{self}~{self.created_us}"

    def __str__(self) -> str:
        version = self.alias or self.number if self.step is None else f"step={self.step}"
        return self.name if version is None else f"{self.name}@{version}"


def alias_name(text: str) -> str:
    """Return `text` if it can be an alias, or raise `InvalidInput`."""
    utf8(text, "an alias")
    if not _ALIAS.fullmatch(text):
        raise InvalidInput(
            f"{text[:200]!r} cannot be an alias; begin with a letter, and use at most 128 letters, "
            "digits, '_', '.' and '-'"
        )
    return text


def tree_name(text: str) -> str:
    """Return the name without the spaces around it, or raise `InvalidInput`."""
    utf8(text, "the tree name")
    name = check_name(trimmed(text), "tree")
    if "@" in name:
        raise InvalidInput(f"the tree name {name!r} has an '@', which marks a version; remove it")
    return name
