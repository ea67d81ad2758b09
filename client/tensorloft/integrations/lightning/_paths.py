"""Stored checkpoints as paths and files, for `load_from_checkpoint`, which reads nothing else."""

import copy
import tempfile
from datetime import UTC, datetime
from typing import IO, Any, Final

import fsspec  # type: ignore[import-untyped]
import torch

import tensorloft
from tensorloft import InvalidInput, Loft, NotFound, Unavailable, Version
from tensorloft.integrations.lightning._trees import as_checkpoint

SCHEME: Final = "tensorloft://"
AT_STEP: Final = "@step="
"""Names a checkpoint that has no number yet, as it is still being saved."""
IN_SPOOL: Final = "@step=last"
"""Names the checkpoint that only `Trial.resume` can find."""

given_lofts: Final[dict[str, Loft | None]] = {}
"""By tree, the `loft` of its newest logger, so that the paths which that hands out can be read."""


def is_stored(path: object) -> bool:
    return str(path).startswith(SCHEME)


def exact_ref(loft: Loft, path: str) -> str:
    """Return the ref that a path stands for."""
    ref = path.removeprefix(SCHEME)
    if ref.endswith(IN_SPOOL):
        raise Unavailable(f"{path} is in the spool, where only a Trainer reads it; upload it first")
    name, at_step, step = ref.partition(AT_STEP)
    if not at_step:
        return ref
    for version in reversed(loft.versions(name)):
        if str(version.step) == step:
            return version.ref
    raise NotFound(f"{name} has no checkpoint at step {step}: it is deleted, or not yet uploaded")


def open_checkpoint(ref: str | Version, loft: Loft | None = None) -> IO[bytes]:
    """Return a stored checkpoint as a temporary `.ckpt` file, for `load_from_checkpoint`.

    The file is made here, from stored data. No stored bytes are unpickled.

    Args:
        ref: A version, a ref such as "sweep/a@production", or a `tensorloft://` path.
        loft: The default is that of this process's logger for the tree, or else `connect()`.

    Raises:
        NotFound: The ref names nothing.
        InvalidInput: The version is not a Lightning checkpoint.
    """
    path = str(ref)
    if loft is None:
        given = given_lofts.get(path.removeprefix(SCHEME).partition("@")[0])
        # A copy connects anew, so it works after the original has been closed.
        with copy.deepcopy(given) if given else tensorloft.connect() as own:
            return open_checkpoint(path, own)
    checkpoint = as_checkpoint(loft.load(exact_ref(loft, path), framework="torch"), path)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    torch.save(checkpoint, file)
    file.seek(0)
    return file


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Lets Lightning read `tensorloft://` paths."""

    protocol = "tensorloft"

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if mode != "rb":
            raise InvalidInput(
                f"to save to {SCHEME}{path}, give the Trainer a TensorloftCheckpoint"
            )
        return open_checkpoint(path)

    # Lightning asks these two of the path that the callback has just found for `ckpt_path="last"`.

    def exists(self, path: str, **options: Any) -> bool:
        return "@" in path

    def modified(self, path: str) -> datetime:
        return datetime.now(UTC)

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[str]:
        raise InvalidInput(f"{path} is not a folder; use TensorloftCheckpoint to store checkpoints")


fsspec.register_implementation(_FileSystem.protocol, _FileSystem, clobber=True)
