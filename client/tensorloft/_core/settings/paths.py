"""The PATHs of `serve`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ServedPath:
    """A file or folder that the server takes in when it starts. It has one name or both."""

    path: Path
    tree: str | None
    """The tree to import its weights as."""
    experiment: str | None
    """The experiment to follow its event files into."""
