"""PyTorch's files, which are pickles, read only by its restricted unpickler."""

import argparse
import datetime as dt
import os
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Final
from uuid import UUID

from tensorloft._core.errors import InvalidInput
from tensorloft._formats.detect import PICKLE_ADVICE, NotWeights
from tensorloft._formats.disk import SourceFile
from tensorloft._formats.shards import ShardIndex
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.sources import ByteSource, EncodedTree
from tensorloft._values.structure.typed_values import TypedValue
from tensorloft._values.tensors.dtypes import DTYPES

# Earlier releases can be made to run code in spite of `weights_only` (CVE-2025-32434).
OLDEST_SAFE_TORCH: Final = "2.6"
_PLAIN_CLASSES: Final = (
    *(dt.date, dt.datetime, dt.time, dt.timedelta, dt.timezone),
    *(Decimal, Fraction, UUID, range, slice, frozenset, argparse.Namespace),
)
_PATH_MODULES: Final = ("pathlib", "pathlib._local")  # Python 3.13 pickles the second name.


@dataclass(frozen=True, slots=True)
class _MappedSource:
    """A tensor in a mapping of files, which `torch.save` would overwrite in place."""

    source: ByteSource
    files: Sequence[SourceFile]

    @property
    def size_bytes(self) -> int:
        return self.source.size_bytes

    def chunks(self) -> Iterator[memoryview]:
        self._check()  # Touching a mapping past the end of its file kills the process.
        yield from self.source.chunks()
        self._check()

    def _check(self) -> None:
        for file in self.files:
            file.check_unchanged()


def read_pytorch(files: Sequence[SourceFile], index: ShardIndex | None = None) -> EncodedTree:
    """Return the tree that one file holds, or the state dict that several shards make up."""
    states = [_load(file) for file in files]
    if index is None:
        encoded = encode_tree(states[0])
    else:
        for file, state in zip(files, states, strict=True):
            if not isinstance(state, Mapping):
                raise InvalidInput(f"the shard {file.path} is not a state dict; push it by itself")
        kept = index.select(states)
        encoded = encode_tree(OrderedDict(item for part in kept for item in part.items()))
        encoded.manifest.origin.part_tensor_counts.extend(map(len, kept))
        encoded.manifest.origin.index_metadata_json = index.metadata_json
    encoded.manifest.origin.format = "torch"
    return EncodedTree(encoded.manifest, [_MappedSource(each, files) for each in encoded.sources])


def _load(file: SourceFile) -> Any:
    try:
        import torch
    except ImportError:
        raise NotWeights(
            f"{file.path} is a PyTorch pickle, which only PyTorch can read safely; install torch, "
            "or push the model as safetensors"
        ) from None
    if torch.__version__ < OLDEST_SAFE_TORCH:  # It compares as a version, not as text.
        raise NotWeights(
            f"PyTorch {torch.__version__} cannot read {file.path} safely; upgrade to "
            f"{OLDEST_SAFE_TORCH} or later, or push the model as safetensors"
        )
    mappable = file.head.startswith(b"PK")
    try:
        with warnings.catch_warnings(action="ignore"), allowing_plain_values(torch):
            return torch.load(str(file.path), "cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _load_error(file, error) from None


def allowing_plain_values(torch: Any) -> AbstractContextManager[None]:
    """Let the unpickler make the plain values that a tree can hold, whose classes only compute."""
    paths = {
        "PosixPath": Path,
        "WindowsPath": Path if os.name == "nt" else PureWindowsPath,
        "PurePosixPath": PurePosixPath,
        "PureWindowsPath": PureWindowsPath,
    }
    allowed: list[Any] = [
        *_PLAIN_CLASSES,
        torch.torch_version.TorchVersion,
        *((kind, f"{module}.{name}") for name, kind in paths.items() for module in _PATH_MODULES),
    ]
    for name in DTYPES:  # These need not be imported, since they are stored by name.
        allowed.append((TypedValue("jax.type", name), f"jax.numpy.{name}"))
        allowed += [(TypedValue("numpy.type", name), f"{m}.{name}") for m in ("numpy", "ml_dtypes")]
    # The context removes what it added, so it must not add what the caller already had.
    known = torch.serialization.get_safe_globals()
    context: AbstractContextManager[None] = torch.serialization.safe_globals(
        [each for each in allowed if each not in known]
    )
    return context


def _load_error(file: SourceFile, error: Exception) -> InvalidInput:
    # PyTorch's own text advises turning the protection off, so it is not passed on.
    if "weights_only" not in str(error):
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        return InvalidInput(f"{file.path} is truncated or damaged ({cause}); save it again")
    named = re.search(r"GLOBAL (\S+)", str(error))
    return NotWeights(
        f"{file.path} is a pickle of more than weights{f' (it names {named[1]})' if named else ''}"
        f", which weights_only=True refuses: {PICKLE_ADVICE}"
    )
