"""PyTorch's files, as archives and in the older format."""

import argparse
import datetime as dt
import io
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import PurePosixPath

import torch

from fuzz.folders import check_tree, folder_of
from tensorloft import InvalidInput
from tensorloft._formats.readers import read_weights

_PICKLE_ALONE = b"P:"
"""Few mutations would keep an archive whole, so a pickle after this is put into one."""


def _saved(value: object, *, zipped: bool = True) -> bytes:
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def _members(archive: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


_WEIGHT = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
_STATE = {
    "model": OrderedDict(w=torch.nn.Parameter(_WEIGHT), view=_WEIGHT.T[1:], n=torch.tensor(1)),
    "args": argparse.Namespace(lr=0.1, path=PurePosixPath("a"), day=dt.date(2020, 1, 2)),
    "rest": [None, (1, b"x"), {2}, range(3), torch.float32, torch.Size([1])],
}
_MEMBERS = _members(_saved(_STATE))


def seeds() -> list[bytes]:
    pickle = _PICKLE_ALONE + _MEMBERS["archive/data.pkl"]
    return [_saved(_WEIGHT, zipped=False), _saved(_STATE, zipped=False), _saved(_STATE), pickle]


def check(data: bytes) -> None:
    if data.startswith(_PICKLE_ALONE):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, member in (_MEMBERS | {"archive/data.pkl": data[2:]}).items():
                archive.writestr(name, member)
        data = file.getvalue()
    with (
        folder_of(data or b"\0", ["m.pt"]) as folder,
        suppress(InvalidInput),
        read_weights(folder / "m.pt") as encoded,
    ):
        check_tree(encoded)
