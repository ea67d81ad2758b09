"""Lightning is published as two packages, whose Trainers each accept only their own classes."""

import importlib
from contextlib import suppress
from operator import attrgetter
from typing import Any, Final

PACKAGES: Final = "lightning.pytorch", "pytorch_lightning"


def bases(name: str) -> tuple[Any, ...]:
    """Return a class, such as "loggers.Logger", from each package that is installed."""
    found = []
    for package in PACKAGES:
        with suppress(ImportError):
            found.append(attrgetter(name)(importlib.import_module(package)))
    return tuple(found)
