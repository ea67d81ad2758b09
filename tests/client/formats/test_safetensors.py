import filecmp
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from tensorloft import InvalidInput
from tests.client.formats.files import (
    assert_same,
    entry,
    floats,
    noise,
    read_all,
    safetensors_bytes,
)
from tests.support import needs

PLAIN = [
    *map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8")),
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
]


def raw_contents(path):
    return dict(safetensors.deserialize(path.read_bytes()))


def test_a_file_loads_bit_for_bit_and_is_pulled_byte_for_byte(loft, tmp_path):
    tensors = {dtype.name: noise(3, 5 * dtype.itemsize).view(dtype) for dtype in PLAIN}
    tensors |= {"é/../x": np.array([True, False]), "": np.array(2.5), "empty": floats(0, 4)}
    save_file(tensors, source := tmp_path / "in.safetensors", {"format": "pt", "note": "né\n"})

    version = loft.push(source, "m", step=3, metadata={"by": "test"})
    (out,) = loft.pull(version, tmp_path / "out.safetensors")

    assert (version.step, version.metadata) == (3, {"by": "test"})
    assert_same(loft.load("m"), tensors)
    assert loft.file_metadata("m") == {"format": "pt", "note": "né\n"}
    assert out.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("metadata", [None, {}])
def test_no_metadata_and_empty_metadata_stay_apart(loft, tmp_path, metadata):
    header = {} if metadata is None else {"__metadata__": metadata}
    (source := tmp_path / "in.safetensors").write_bytes(safetensors_bytes(header))
    (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.safetensors")
    with safetensors.safe_open(out, "numpy") as file:
        assert file.metadata() == metadata


def test_packed_and_rare_types_keep_their_logical_shapes(loft, tmp_path):
    header = {
        "fp4": entry("F4", [2, 3], 0, 3),
        "fp6": entry("F6_E2M3", [2, 4], 3, 9),
        "scale": entry("F8_E8M0", [2], 9, 11),
        "fnuz": entry("F8_E4M3FNUZ", [1], 11, 12),
    }
    data = b"\x21\x43\x65" + noise(9).tobytes()
    (source := tmp_path / "in.safetensors").write_bytes(safetensors_bytes(header, data))

    (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.safetensors")

    assert raw_contents(out) == raw_contents(source)
    assert loft.load("m")["fp4"].astype(float).tolist() == [[0.5, 1, 1.5], [2, 3, 4]]


def test_data_at_an_odd_offset_is_read_from_there_and_written_aligned(loft, tmp_path):
    text = (
        b'{"flag":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
        b'"w":{"dtype":"F64","shape":[2],"data_offsets":[1,17]}} '
    )
    assert len(text) % 2
    source = tmp_path / "in.safetensors"
    source.write_bytes(safetensors_bytes(text, b"\7" + struct.pack("<2d", 1.5, -2)))

    (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.safetensors")

    loaded = loft.load("m")
    assert_same(loaded, {"flag": np.array([7], np.uint8), "w": np.array([1.5, -2])})
    assert loaded["w"].ctypes.data % 64 == 0
    assert_same(load_file(out), loaded)
    assert out.read_bytes().index(struct.pack("<2d", 1.5, -2)) % 8 == 0


def test_a_header_whose_length_starts_like_a_pickle_is_still_safetensors(tmp_path):
    (path := tmp_path / "blob").write_bytes(safetensors_bytes(b"{}".ljust(0x0280)))
    assert read_all(path)[0].origin.format == "safetensors"


def test_a_real_model_comes_back_bit_for_bit_and_is_stored_once(loft, tmp_path):
    folder = tmp_path / "snapshot"  # The cache may hold more of the model than these.
    folder.mkdir()
    for name in "config.json", "model.safetensors":
        (folder / name).symlink_to(needs.model_folder() / name)
    version = loft.push(folder, "smol")
    tree = loft.load("smol")
    expected = raw_contents(folder / "model.safetensors")

    assert len(expected) == 272
    assert tree.keys() == expected.keys()
    for name, array in tree.items():
        assert (array.dtype, list(array.shape)) == (ml_dtypes.bfloat16, expected[name]["shape"])
        assert array.tobytes() == expected[name]["data"], name
    del expected
    assert version.size_bytes == sum(each.stat().st_size for each in folder.iterdir())
    assert loft.push(folder / "model.safetensors", "again").sent_bytes < version.size_bytes / 100
    assert loft.save("saved", tree).sent_bytes < version.size_bytes / 100
    (out,) = loft.pull("again", tmp_path / "out.safetensors")
    assert filecmp.cmp(out, folder / "model.safetensors", shallow=False)
    assert loft.table("smol").blocks == 30
    out.unlink()


W = entry("F32", [2], 0, 8)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\2\0\0", "truncated"),
        (safetensors_bytes({"w": W})[:20], "truncated: its header"),
        (safetensors_bytes({"w": W}, bytes(7)), "truncated: the tensor 'w'"),
        (struct.pack("<Q", 100_000_001) + b"{}", "too large.*100,000,000"),
        (struct.pack("<Q", 2**63) + b"{}", "too large"),
        (safetensors_bytes({"a": W, "b": entry("F32", [2], 4, 12)}, bytes(12)), "overlap"),
        (safetensors_bytes({"a": W, "b": W}, bytes(16)), "'a' and 'b' overlap"),
        (safetensors_bytes({"w": entry("F32", [2], 4, 12)}, bytes(12)), "gap of 4 bytes"),
        (safetensors_bytes({"w": W}, bytes(9)), "1 trailing bytes"),
        (safetensors_bytes({"w": entry("F32", [3], 0, 8)}, bytes(8)), "disagrees with its shape"),
        (safetensors_bytes({"w": entry("F128", [1], 0, 16)}), "unknown dtype 'F128'"),
        (safetensors_bytes({"w": entry([], [1], 0, 16)}), "unknown dtype"),
        (safetensors_bytes({"w": entry("F4", [3], 0, 2)}, bytes(2)), "does not end on a byte"),
        (safetensors_bytes({"w": entry("U8", [-1], 0, 0)}), "shape"),
        (safetensors_bytes({"w": entry("U8", [True], 0, 1)}, b"\0"), "shape"),
        (safetensors_bytes({"w": entry("U8", [2**62, 2**62, 0], 0, 0)}), "limit"),
        (safetensors_bytes({"w": entry("U8", [1] * 33, 0, 1)}, b"\0"), "limit on axes"),
        (safetensors_bytes({"w": entry("U8", [1], 1, 0)}), "data_offsets"),
        (safetensors_bytes({"w": 5}), "not an object"),
        (safetensors_bytes({"\ud800": W}, bytes(8)), "not valid Unicode"),
        (safetensors_bytes({"k" * 5000: W}, bytes(8)), "limit on bytes of a key"),
        (safetensors_bytes({"__metadata__": {"step": 1}}), "object of strings"),
        (safetensors_bytes(b'{"w":{},"w":{}}'), "'w' twice"),
        (safetensors_bytes(b'{"w":'), "not valid JSON"),
        (safetensors_bytes(b'{"\xff":1}'), "not valid JSON"),
        (safetensors_bytes(b'{"w":' + b"[" * 100_000), "nested too deeply"),
        (safetensors_bytes(b"[]"), "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, data, cause):
    (path := tmp_path / "m.safetensors").write_bytes(data)
    with pytest.raises(InvalidInput, match=cause):
        read_all(path)
