"""Stored checkpoints as paths and files, for `load_from_checkpoint`, which reads nothing else."""

import copy
import tempfile
from datetime import UTC, datetime
from typing import IO, Any, Final

import fsspec  # type: ignore[import-untyped]
import torch
from lightning.pytorch.core import saving

import tensorloft
from tensorloft import InvalidInput, Loft, Unavailable, Version
from tensorloft.integrations.lightning._packages import PACKAGES
from tensorloft.integrations.lightning._trees import as_checkpoint, with_configs

SCHEME: Final = "tensorloft://"
AT_STEP: Final = "@step="
"""Names a checkpoint that has no number yet, as it is still being saved."""
IN_SPOOL: Final = "@step=last"
"""Names the checkpoint that only `Trial.resume` can find."""

given_lofts: Final[dict[str, Loft | None]] = {}
"""By tree, the `loft` of its newest logger, so that the paths which that hands out can be read."""


def is_stored(path: object) -> bool:
    return str(path).startswith(SCHEME)


def ref_of(path: str) -> str:
    """Return the ref that a path stands for."""
    ref = path.removeprefix(SCHEME)
    if ref.endswith(IN_SPOOL):
        raise Unavailable(
            f"{path} is in the spool, where only a Trainer can read it; run `tensorloft upload` "
            "first"
        )
    return ref


def open_checkpoint(ref: str | Version, loft: Loft | None = None) -> IO[bytes]:
    """Return a stored checkpoint as a temporary `.ckpt` file, for `load_from_checkpoint`.

    The file is built locally from the stored data. No stored bytes are unpickled.

    Args:
        ref: A version, a ref such as "sweep/a@production", or a `tensorloft://` path.
        loft: The client to use. The default is the client of this process's logger for that tree,
            or else `connect()`.

    Raises:
        NotFound: The version does not exist.
        InvalidInput: The version is not a Lightning checkpoint.
    """
    path = str(ref)
    if loft is None:
        given = given_lofts.get(path.removeprefix(SCHEME).partition("@")[0])
        # A copy connects anew, so it works after the original has been closed.
        with copy.deepcopy(given) if given else tensorloft.connect() as own:
            return open_checkpoint(path, own)
    checkpoint = as_checkpoint(loft.load(ref_of(path), framework="torch"), path)
    _check_instantiator(checkpoint, path)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    torch.save(with_configs(checkpoint), file)
    file.seek(0)
    return file


def _check_instantiator(checkpoint: dict[str, Any], path: str) -> None:
    """Older releases of Lightning import and call whatever function a checkpoint names here."""
    own = [f"{package}.cli.instantiate_module" for package in PACKAGES]
    allowed = [None, *getattr(saving, "_ALLOWED_INSTANTIATORS", own)]
    for key in "hyper_parameters", "datamodule_hyper_parameters", "hparams", "module_arguments":
        if (named := checkpoint.get(key, {}).get("_instantiator")) not in allowed:
            raise InvalidInput(
                f"the module of {path} would be built by {named!r:.100}, which is not Lightning's "
                "own function; read its weights with `loft.load`"
            )


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Lets Lightning read `tensorloft://` paths."""

    protocol = "tensorloft"

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if mode != "rb":
            raise InvalidInput(
                f"to save to {SCHEME}{path}, add a TensorloftCheckpoint to the Trainer's callbacks"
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
