"""Folders of `torch.distributed.checkpoint`: the metadata, and then the one data file."""

import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

from fuzz.folders import NEXT_FILE, check_folder

_NAMES = (".metadata", "__0_0.distcp")


def _saved(state: dict[str, object], *extensions: object) -> bytes:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(folder, _extensions=extensions)
        dcp.save(state, storage_writer=writer, no_dist=True)
        return NEXT_FILE.join(Path(folder, name).read_bytes() for name in _NAMES)


def seeds() -> list[bytes]:
    state = {"model": {"w": torch.ones(2, 3)}, "groups": [{"lr": 0.1}]}
    return [_saved({"w": torch.arange(4)}, ZStandard()), _saved(state)]


def check(data: bytes) -> None:
    check_folder(data, _NAMES)
