"""Making a new file's name last, which syncing the file does not."""

import os
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """Make the folder's entries survive a power cut."""
    if os.name != "posix":
        return  # Windows cannot open a folder, and journals its entries itself.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
