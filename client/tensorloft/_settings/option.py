"""Declaring a setting."""

from dataclasses import field
from typing import Any

import click


def option(default: Any, help: str, kind: click.ParamType | type | None = None) -> Any:
    """Return a dataclass field that is also an option. A callable `default` is called late."""
    metadata = {"help": help, "type": kind}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
