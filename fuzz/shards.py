"""A sharded model's folder: its index, and two safetensors files."""

import json

from fuzz.folders import NEXT_FILE, check_folder
from tests.client.formats.files import entry, safetensors_bytes

_NAMES = ("model.safetensors.index.json", "a.safetensors", "b.safetensors")


def seeds() -> list[bytes]:
    index = {"metadata": {"total_size": 2}, "weight_map": {"v": _NAMES[1], "w": _NAMES[2]}}
    shards = [safetensors_bytes({name: entry("U8", [1], 0, 1)}, b"x") for name in "vw"]
    return [NEXT_FILE.join([json.dumps(index).encode(), *shards])]


def check(data: bytes) -> None:
    check_folder(data, _NAMES)
