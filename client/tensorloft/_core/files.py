"""Small local files: private ones, durable ones and PEM."""

import codecs
import os
import tempfile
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


def write_private(path: Path, text: str, *, durable: bool = False) -> None:
    """Replace `path`, atomically, with a file that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(scratch, path)
    except BaseException:
        Path(scratch).unlink(missing_ok=True)
        raise


def read_pem(path: Path) -> bytes:
    """Return a PEM file without the byte-order mark that gRPC would take for damage."""
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)
