"""Declaring a setting."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str, kind: object = None) -> Any:
    """Return a dataclass field that is also an option. A callable `default` is called late."""
    metadata = {"help": help, "type": kind}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
