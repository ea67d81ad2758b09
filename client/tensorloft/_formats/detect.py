"""Which file a path stands for, and which format that file has."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final, Literal, TypeAlias

from tensorloft._core.errors import InvalidInput, TensorloftError
from tensorloft._formats.disk import NumberedName, PathName, SourceFile, as_local_path, reading

Format: TypeAlias = Literal["index", "safetensors", "gguf", "npy", "zip", "torch"]

_SUFFIXES: Final[dict[str, Format]] = {
    ".safetensors": "safetensors",
    ".safetensors.index.json": "index",
    ".gguf": "gguf",
    ".bin.index.json": "index",
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), "torch"),
    ".npz": "zip",
    ".npy": "npy",
}
# For a folder that has a model in several forms, or an optimiser's state beside it.
_PREFERENCE: Final = (
    *(r"model\.safetensors", r"model\.safetensors\.index\.json"),
    *(r".*\.safetensors\.index\.json", r".*\.safetensors", r".*\.gguf"),
    *(r"pytorch_model\.bin", r".*\.index\.json", r".*"),
)
_PICKLE_SUFFIXES: Final = (".pkl", ".pickle", ".joblib", ".dill")
_FORMATS_TEXT: Final = "safetensors, GGUF, .npy, .npz or PyTorch"

PICKLE_ADVICE: Final = (
    "a pickle can run any code when it is read. If you trust it, load it yourself and pass its "
    "arrays to `loft.save`, or convert it to safetensors"
)
_TORCH_LEGACY_MAGIC: Final = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAGIC: Final[dict[bytes, Format]] = {
    b"GGUF": "gguf",
    b"\x93NUMPY": "npy",
    b"PK\3\4": "zip",
    b"PK\5\6": "zip",
}
# Protocols 2 and later announce themselves; earlier ones open with a container or a global.
_PICKLE: Final = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d|[\]}]q[\0\1]|c[\w.]+\n[\w.]+\n")
_WEB_PAGE: Final = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)


class NotWeights(InvalidInput):
    """A file that cannot be read as tensors, though it may be whole. A folder keeps its bytes."""


def _suffix(path: Path) -> str | None:
    return next((each for each in _SUFFIXES if path.name.lower().endswith(each)), None)


def format_of(file: SourceFile) -> Format:
    """Go by the first bytes, and by the name only to let that format's reader say what is wrong."""
    head, name = file.head, file.path.name.lower()
    for magic, found in _MAGIC.items():
        if head.startswith(magic):
            return found
    if head[4:9] == b"\0\0\0\0{":  # Before pickles, since a header's length can start like one.
        return "safetensors"
    if _TORCH_LEGACY_MAGIC in head[:24]:
        return "torch"
    if _PICKLE.match(head) or name.endswith(_PICKLE_SUFFIXES):
        raise NotWeights(f"{file.path} is a pickle, and {PICKLE_ADVICE}")
    if _WEB_PAGE.match(head):
        raise InvalidInput(
            f"{file.path} is a web page, not weights; download it again, from the link to the "
            "file itself"
        )
    if name.endswith(".json"):
        return "index"
    suffix = _suffix(file.path)
    if suffix is None or _SUFFIXES[suffix] == "torch":
        raise NotWeights(
            f"{file.path} is in no known format: it starts with {head[:8]!r}; convert it to "
            f"{_FORMATS_TEXT}"
        )
    return _SUFFIXES[suffix]


def has_weights_suffix(path: Path) -> bool:
    return _suffix(path) is not None


def may_be_other_data(path: Path) -> bool:
    """Whether a file of this name, such as `tokens.bin`, may well hold no weights."""
    return _SUFFIXES.get(_suffix(path) or "") == "torch"


def _weights_files(folder: Path) -> list[Path]:
    with reading(folder):
        visible = (path for path in folder.iterdir() if not path.name.startswith("."))
        return sorted(path for path in visible if _suffix(path) and not path.is_dir())


def main_files(paths: Iterable[Path]) -> list[Path]:
    """Return the file, index or first part of each model that is of the most preferred kind."""
    files = sorted(filter(_suffix, paths))
    for pattern in _PREFERENCE:
        chosen = [path for path in files if re.fullmatch(pattern, path.name, re.I | re.DOTALL)]
        if chosen:
            return list({_model_name(path).casefold(): path for path in reversed(chosen)}.values())
    return []


def _model_name(path: Path) -> str:
    """The name of the file, less any part number."""
    numbered = NumberedName.parse(path.name)
    return numbered.stem + numbered.suffix if numbered else path.name


def is_checkpoint(path: PathName) -> bool:
    """Whether `path` is meant as weights. `push` may still refuse it, and then says why."""
    try:
        local = as_local_path(path)
        if os.path.isdir(local):
            return bool(_weights_files(local))
        if _suffix(local) or local.name.lower().endswith(_PICKLE_SUFFIXES):
            return True
        # An event file also starts with a 64-bit length, and its checksum may start with "{".
        return "tfevents" not in local.name and format_of(SourceFile.at(local)) != "index"
    except TensorloftError:
        return False


def default_name(path: PathName) -> str:
    """Return a folder's name or a file's stem, as the name of a tree."""
    local = Path(os.path.abspath(as_local_path(path)))
    if not os.path.isdir(local):
        name, suffix = _model_name(local), _suffix(local) or local.suffix
        name = name[: len(name) - len(suffix)]
    elif local.parent.name == "snapshots" and local.parent.parent.name.startswith("models--"):
        name = local.parent.parent.name.removeprefix("models--").replace("--", "/")
    else:
        name = local.name
    return "".join(c if c.isprintable() and c != "@" else "-" for c in name).strip() or "model"
