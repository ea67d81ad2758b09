"""Weights files for tests: good ones by each format's own library, bad ones byte by byte."""

import json
import struct

import gguf
import numpy as np
from safetensors.numpy import save

from tensorloft._api.files import Push

Q = gguf.GGMLQuantizationType


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def bits(array):
    return str(array.dtype), array.shape, array.tobytes()


def assert_same(actual, expected):
    assert {k: bits(v) for k, v in actual.items()} == {k: bits(v) for k, v in expected.items()}


def read_all(path):
    """Do a push's share of reading, with no server: return the tree and each piece's bytes."""
    with Push(path).read() as encoded:
        encoded.manifest.ClearField("folder")
        count = sum(len(leaf.tensor.pieces) for leaf in encoded.manifest.leaves)
        return encoded.manifest, [b"".join(each.chunks()) for each in encoded.sources[:count]]


def write_gguf(path, tensors, *, blocks=2, describe=lambda writer: None, **options):
    """`tensors` maps names to arrays, or to (raw blocks, type)."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if blocks is not None:
        writer.add_block_count(blocks)
    describe(writer)
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_contents(path):
    reader = gguf.GGUFReader(path)
    fields = [(key, field.types, field.contents()) for key, field in reader.fields.items()]
    tensors = [(t.name, t.tensor_type, list(t.shape), t.data.tobytes()) for t in reader.tensors]
    return fields, tensors


def gguf_string(text):
    raw = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(raw)) + raw


def gguf_pair(key, kind, raw):
    return gguf_string(key) + struct.pack("<I", kind) + raw


def gguf_bytes(rows=(), pairs=(), data=b"", version=3, counts=None):
    """`rows` are (name, dims, type id, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(rows), len(pairs))))
    header += b"".join(pairs)
    for name, dims, type_id, offset in rows:
        header += gguf_string(name)
        header += struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)
    return header + bytes(-len(header) % 32) + data


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def write_folder(folder, files):
    """`files` maps relative paths to bytes, or to the tensors of a safetensors file."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(save(data) if isinstance(data, dict) else data)
    return folder


def contents(folder):
    """Return each file's bytes, and None for each folder, by relative path."""
    return {
        path.relative_to(folder).as_posix(): None if path.is_dir() else path.read_bytes()
        for path in folder.rglob("*")
    }
