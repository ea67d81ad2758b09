"""Arrays that are still on an accelerator, and how each library brings them to the host."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorloft._values.tensors.buffers import Buffer
from tensorloft._values.tensors.memory import Bytes


@dataclass(frozen=True, slots=True)
class DeviceCells:
    """A box of a tensor's grid that is on an accelerator, or was copied from one."""

    array: Any
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.array.nbytes)


class TorchCells(DeviceCells):
    """A PyTorch tensor, which can be copied into memory of our choosing."""


class JaxCells(DeviceCells):
    """A JAX array, which only JAX can copy, into read-only memory of its own."""

    def on_host(self) -> npt.NDArray[Any]:
        """Wait for the copy. It stays valid if the array is then donated or deleted."""
        return np.asarray(self.array)


class HostCopy(DeviceCells):
    """A NumPy array that a DLPack producer has just copied for us, and nobody else can change."""


def jax_cells(array: Any) -> npt.NDArray[Any] | JaxCells:
    """Return a view of an array in host memory, or start to copy one that is not."""
    if not is_on_accelerator(array):
        return np.asarray(array)
    array.copy_to_host_async()
    return JaxCells(array, array.shape)


def is_on_accelerator(array: Any) -> bool:
    """Whether a JAX array is outside host memory, so that NumPy cannot share it."""
    platforms = {device.platform for device in array.sharding.addressable_devices}
    return "cpu" not in platforms and array.sharding.memory_kind in (None, "device")


def copy_from_torch(copies: Sequence[tuple[TorchCells, Bytes]], pinnable: Buffer | None) -> None:
    """Fill each target, a part of `pinnable` if that is given, with its tensor in C order.

    CUDA's copies are queued behind the caller's work on each device, and waited for once.
    """
    torch = sys.modules["torch"]
    cuda_devices = {cells.array.device for cells, _ in copies if cells.array.is_cuda}
    if pinnable is not None and cuda_devices:
        pinnable.pin(next(iter(cuda_devices)))
    try:
        for cells, data in copies:
            tensor = cells.array
            target = torch.from_numpy(data).view(tensor.dtype).view(tensor.shape)
            target.copy_(tensor, non_blocking=tensor.is_cuda)
    finally:  # After an interruption too, or the memory could be freed under a queued copy.
        for device in cuda_devices:
            torch.cuda.current_stream(device).synchronize()
