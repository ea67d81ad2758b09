"""Orbax's folders: an item's tree, its strings and extras, and an array in either Zarr format."""

import json

from fuzz.folders import NEXT_FILE, check_folder

_NAMES = (
    *("_METADATA", "_strings.json", "array_metadatas/process_0"),
    *("w.0/.zarray", "w.0/0.0", "w.0/zarr.json"),
)


def _leaf(kind: str, *keys: str | int) -> dict[str, object]:
    described = [{"key": str(key), "key_type": 1 if type(key) is int else 2} for key in keys]
    return {"key_metadata": described, "value_metadata": {"value_type": kind}}


def _folder(kind: str, shape: list[int], *, use_zarr3: bool) -> bytes:
    leaves = [_leaf(kind, "w", 0), _leaf("string", "s"), _leaf("None", "n"), _leaf("Dict", "d")]
    layout = {"tree_metadata": dict(enumerate(leaves)), "use_zarr3": use_zarr3, "use_ocdbt": False}
    extras = {"param_name": "w.0", "ext_metadata": {"random_key_impl": "threefry2x32"}}
    second = {"zarr_format": 2, "shape": shape, "chunks": [1, 2], "dtype": "<u4", "order": "C"}
    second |= dict.fromkeys(["compressor", "fill_value", "filters"])
    third = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "uint32",
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, 2]}},
        "chunk_key_encoding": {"name": "v2"},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }
    files = [layout, {"s": "text"}, {"array_metadatas": [{"array_metadata": extras}]}]
    files += ["", "8 bytes.", third] if use_zarr3 else [second, "8 bytes."]
    return NEXT_FILE.join(
        (each if isinstance(each, str) else json.dumps(each, separators=(",", ":"))).encode()
        for each in files
    )


def seeds() -> list[bytes]:
    return [
        _folder("jax.Array", [2, 2], use_zarr3=False),
        _folder("np.ndarray", [1, 2], use_zarr3=True),
        _folder("scalar", [1, 1], use_zarr3=False),
    ]


def check(data: bytes) -> None:
    check_folder(data, _NAMES)
