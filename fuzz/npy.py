"""NumPy's `.npy` and `.npz` files."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from fuzz.weights import check_file


def _saved(save: Callable[..., None], *arrays: Any) -> bytes:
    save(file := io.BytesIO(), *arrays)
    return file.getvalue()


def seeds() -> list[bytes]:
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(1.5), "text"]
    archives = [_saved(save, *arrays) for save in (np.savez, np.savez_compressed)]
    return [*(_saved(np.save, array) for array in arrays), *archives]


def check(data: bytes) -> None:
    check_file(data, "m.npy")
