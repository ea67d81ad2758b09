"""Orbax's folders, read through TensorStore, which needs neither JAX nor the saving devices."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._formats.detect import NotWeights
from tensorloft._formats.disk import reading
from tensorloft._formats.listing import Notice
from tensorloft._formats.nested import UnreadTensor, encode_nested, nest
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.tensors.dtypes import dtype_of
from tensorloft.proto.v1.manifest_pb2 import Tensor

_STEP_FILE: Final = "_CHECKPOINT_METADATA"
_TREE_FILE: Final = "_METADATA"
_JSON_FILE: Final = "metadata"
_UNFINISHED: Final = ".orbax-checkpoint-tmp"
_STEP_NAME: Final = re.compile(r"(?:.*_)?([0-9]+)")
_SEQUENCE_KEY: Final = 1
_EMPTY: Final = {"Dict": dict, "List": list, "Tuple": tuple, "NamedTuple": tuple}
_SLAB_BYTES: Final = 16 * MIB


def is_orbax_folder(folder: Path) -> bool:
    """Whether it is the folder of an item, of a step, or of a manager that has finished a step."""
    return is_orbax_checkpoint(folder) or _newest_step(folder) is not None


def read_orbax(folder: Path, notice: Notice) -> EncodedTree:
    """Return an item's tree, or a step's items by name unless it has only the default one.

    Of a manager's folder, the newest step is read. `notice` is told of an item that is left out.
    """
    if not is_orbax_checkpoint(folder):
        folder = _newest_step(folder) or folder
    if _UNFINISHED in folder.name:
        raise InvalidInput(f"{folder} is a save that did not finish; push an earlier step")
    with _explaining(folder):
        return encode_nested(_read_item(folder.absolute(), notice), "orbax")


def is_orbax_checkpoint(folder: Path) -> bool:
    return any((folder / each).is_file() for each in (_STEP_FILE, _TREE_FILE, "default/_METADATA"))


def _newest_step(folder: Path) -> Path | None:
    steps = {
        int(found[1]): each
        for each in folder.glob("*")
        if (found := _STEP_NAME.fullmatch(each.name))
        and _UNFINISHED not in each.name
        and is_orbax_checkpoint(each)
    }
    return steps[max(steps)] if steps else None


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        with reading(folder):
            yield
    except InvalidInput:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{folder} is incomplete or damaged ({error!s:.200}); copy the whole folder again"
        ) from None


def _read_item(folder: Path, notice: Notice) -> Any:
    if (folder / _TREE_FILE).is_file():
        return _read_tree(folder)
    if (folder / _JSON_FILE).is_file():
        return _read_json(folder / _JSON_FILE)
    # Orbax reserves "metrics" for what `best_fn` is given, which is no part of the state.
    items = sorted(each for each in folder.iterdir() if each.is_dir() and each.name != "metrics")
    if not items:
        raise NotWeights(f"{folder} is neither a pytree nor JSON as Orbax saves them")
    if [each.name for each in items] == ["default"]:
        return _read_item(items[0], notice)
    found = {}
    for each in items:
        try:
            found[each.name] = _read_item(each, notice)
        except NotWeights as error:  # A data loader's position, for one, has a format of its own.
            notice(f"kept as files, and not loaded into the tree: {error}")
    return found


def _read_tree(folder: Path) -> Any:
    layout = _read_json(folder / _TREE_FILE)
    strings = _read_json(path) if (path := folder / "_strings.json").exists() else {}
    extras = {
        each["array_metadata"]["param_name"]: each["array_metadata"].get("ext_metadata") or {}
        for file in folder.glob("array_metadatas/process_*")
        for each in _read_json(file)["array_metadatas"]
    }
    context = _import_tensorstore().Context()

    def leaf(name: str, value: dict[str, Any]) -> Any:
        kind = value["value_type"]
        if kind == "None":
            return None
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if kind == "string":
            return strings[name] if name in strings else (folder / _inside(name)).read_text()
        array = _open_array(folder, _inside(name), layout, context)
        if kind == "scalar":
            return array.read().result().item()
        dtype = dtype_of(array.dtype.numpy_dtype)
        size_bytes = dtype.checked_size_bytes(array.shape, f"the tensor {name!r:.200}")
        impl = extras.get(name, {}).get("random_key_impl", "")
        tensor = Tensor(dtype=dtype.name, shape=array.shape, prng_impl=impl)
        if not size_bytes:
            return UnreadTensor(tensor, [])
        tensor.pieces.add()
        return UnreadTensor(tensor, [_ArraySource(folder, array, size_bytes)])

    leaves = []
    for entry in layout["tree_metadata"].values():
        keys = [
            int(each["key"]) if each["key_type"] == _SEQUENCE_KEY else each["key"]
            for each in entry["key_metadata"]
        ]
        leaves.append((keys, leaf(".".join(map(str, keys)), entry["value_metadata"])))
    return nest(leaves)


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InvalidInput(f"the checkpoint's key {name!r:.200} names a place outside its folder")
    return name


def _open_array(folder: Path, name: str, layout: dict[str, Any], context: Any) -> Any:
    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
    if layout.get("use_ocdbt", (folder / "manifest.ocdbt").exists()):
        store = {"driver": "ocdbt", "base": store}
    spec = {
        "driver": "zarr3" if layout.get("use_zarr3") else "zarr",
        "kvstore": store,
        "path": name,
        # Where every chunk was written, one that is missing is damage and not zeros.
        "fill_missing_data_reads": not layout.get("store_array_data_equal_to_fill_value"),
    }
    return _import_tensorstore().open(spec, read=True, context=context).result()


@dataclass(frozen=True)
class _ArraySource:
    """A `ByteSource` that reads whole rows of the array's chunks, as few as fill a slab."""

    folder: Path
    array: Any
    size_bytes: int

    def chunks(self) -> Iterator[memoryview]:
        slabs = [self.array]
        if self.array.shape:
            length, chunk_rows = self.array.shape[0], self.array.chunk_layout.read_chunk.shape[0]
            rows = max(1, _SLAB_BYTES * length // self.size_bytes // chunk_rows) * chunk_rows
            slabs = [self.array[at : min(at + rows, length)] for at in range(0, length, rows)]
        for slab in slabs:
            with _explaining(self.folder):
                values = slab.read().result()
            yield values.reshape(-1).view(np.uint8).data


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _import_tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError:
        raise NotWeights("reading an Orbax folder needs tensorloft[orbax]; install it") from None
    return tensorstore
