import struct

import gguf
import numpy as np
import pytest

from tensorloft import GgufHeader, InvalidInput, LimitExceeded, TensorTable
from tests.client.formats.files import (
    Q,
    assert_same,
    floats,
    gguf_bytes,
    gguf_contents,
    gguf_pair,
    gguf_string,
    noise,
    read_all,
    write_gguf,
)

TENSORS = {f"blk.{n}.ffn_up.weight": floats(3, 5, seed=n) for n in (4, 0, 3, 1, 2)}


def describe(writer):
    for kind in gguf.GGUFValueType:
        if kind not in (gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY):
            writer.add_key_value(f"one.{kind.name}", 1, kind)
            writer.add_key_value(f"many.{kind.name}", [0, 1], gguf.GGUFValueType.ARRAY, kind)
    writer.add_name("naïve 模型")
    writer.add_token_list(["", "a", "\n", "Ġthe", "😀"])
    writer.add_rope_freq_base(0.1)


def every_type():
    # The gguf package has the wrong block size for Q8_1, which has its own test.
    sizes = {kind: size for kind, (_, size) in gguf.GGML_QUANT_SIZES.items() if kind != Q.Q8_1}
    return {f"t.{k.name}": (noise(3, 2 * size, seed=k.value), k) for k, size in sizes.items()}


@pytest.mark.parametrize("alignment", [32, 8, 256])
def test_every_type_and_all_metadata_come_back_in_the_same_file(loft, tmp_path, alignment):
    def aligned(writer):
        describe(writer)
        writer.add_custom_alignment(alignment)

    source = write_gguf(tmp_path / "in.gguf", every_type(), describe=aligned)
    (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.gguf")

    assert gguf_contents(out) == gguf_contents(source)
    assert out.read_bytes() == source.read_bytes()


def test_the_header_reads_as_in_the_gguf_package(loft, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", every_type(), describe=describe)
    reader, header = gguf.GGUFReader(path), GgufHeader.read(path)
    metadata = {k: v.contents() for k, v in reader.fields.items() if not k.startswith("GGUF.")}

    assert list(header.metadata.items()) == list(metadata.items())
    assert loft.file_metadata(loft.push(path, "m")) == metadata
    assert [(*t[:3], header.data_offset + t.offset, t.size_bytes) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type, t.data_offset, t.n_bytes) for t in reader.tensors
    ]


def test_what_the_gguf_package_cannot_write_is_kept_too(loft, tmp_path):
    nested = struct.pack("<IQ", 9, 2) + struct.pack("<IQB", 0, 1, 7) + struct.pack("<IQ", 8, 0)
    pairs = [gguf_pair("nested", 9, nested), gguf_pair("half", 8, gguf_string(b"\xe6\xa8"))]
    rows = [("q8_1", [32, 8], 9, 0), ("q2_0", [64, 16], 42, 288), ("fp8", [32], 43, 576)]
    source = tmp_path / "in.gguf"
    source.write_bytes(gguf_bytes(rows, pairs, noise(608).tobytes(), version=2))

    (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.gguf")

    assert out.read_bytes() == source.read_bytes()
    assert loft.file_metadata("m") == {"nested": [[7], []], "half": "\udce6\udca8"}


def test_q8_1_blocks_of_the_wrong_size_are_not_cut_short(tmp_path):
    with pytest.raises(InvalidInput, match="assumes 40"):
        read_all(write_gguf(tmp_path / "m.gguf", {"w": (noise(16, 40), Q.Q8_1)}))


def test_a_vocabulary_with_no_tensors_and_no_padding_makes_the_trip(loft, tmp_path):
    source = tmp_path / "vocabulary.gguf"
    source.write_bytes(gguf_bytes(pairs=[gguf_pair("k", 0, b"\1")]).rstrip(b"\0"))
    (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.gguf")
    assert gguf_contents(out) == gguf_contents(source)
    assert loft.load("m") == {}


def test_quantised_tensors_come_as_blocks_or_as_floats(loft, tmp_path):
    blocks = gguf.quantize(floats(2100, 1024), Q.Q4_0)  # More than one chunk, cut inside a block.
    loft.push(write_gguf(tmp_path / "in.gguf", {"w": (blocks, Q.Q4_0), "b": floats(4)}), "m")
    expected = {"w": gguf.dequantize(blocks, Q.Q4_0), "b": floats(4)}

    assert_same(loft.load("m"), {"w": blocks, "b": floats(4)})
    assert_same(loft.load("m", dequantize=True), expected)
    with pytest.raises(InvalidInput, match=r"'w' of m@1 is Q4_0.*use \.gguf or dequantize it"):
        loft.pull("m", tmp_path / "out.npz")
    loft.pull("m", tmp_path / "out.npz", dequantize=True)
    assert_same(dict(np.load(tmp_path / "out.npz")), expected)


@pytest.fixture
def splits(tmp_path):
    (folder := tmp_path / "splits").mkdir()
    write_gguf(folder / "model.gguf", TENSORS, describe=describe, split_max_tensors=2)
    return sorted(folder.iterdir())


def test_any_split_or_their_folder_is_the_whole_model(loft, splits, tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", TENSORS, describe=describe)
    for source in splits[0], splits[2], splits[0].parent:
        (out,) = loft.pull(loft.push(source, "m"), tmp_path / "out.gguf")
        assert out.read_bytes() == whole.read_bytes()
    assert TensorTable.of_gguf(splits[1]) == TensorTable.of_gguf(whole)


@pytest.mark.parametrize(
    ("target", "options"),
    [("out/", {}), ("model-00001-of-00003.gguf", {}), ("model.gguf", {"shard_bytes": 120})],
)
def test_splits_are_written_as_the_gguf_package_writes_them(
    loft, splits, tmp_path, target, options
):
    written = loft.pull(loft.push(splits[0], "m"), f"{tmp_path}/{target}", **options)
    assert [(p.name, p.read_bytes()) for p in written] == [(p.name, p.read_bytes()) for p in splits]


def test_splits_that_do_not_make_a_model_are_refused(splits):
    splits[1].write_bytes(splits[2].read_bytes())
    with pytest.raises(InvalidInput, match="does not belong with the other splits"):
        read_all(splits[0])
    splits[1].unlink()
    with pytest.raises(InvalidInput, match=r"model-00002-of-00003\.gguf is missing"):
        read_all(splits[0])
    with pytest.raises(InvalidInput, match="found by their names"):
        read_all(splits[0].rename(splits[0].with_name("first.gguf")))


def test_a_saved_tree_reads_in_the_gguf_package(loft, tmp_path):
    tree = {"a": {"w": floats(2, 3)}, "none": floats(0, 2), "rate": 0.5, "step": 7}
    metadata = {"general.architecture": "toy", "general.alignment": "wide", "tags": ["x"]}
    (out,) = loft.pull(loft.save("t", tree, metadata=metadata), tmp_path / "out.gguf")

    reader = gguf.GGUFReader(out)
    assert_same(
        {t.name: t.data for t in reader.tensors}, {"a.w": floats(2, 3), "none": floats(0, 2)}
    )
    assert {key: field.contents() for key, field in list(reader.fields.items())[3:]} == {
        "general.architecture": "toy",
        "tags": '["x"]',
        "rate": 0.5,
        "step": 7,
    }


ROW = ("w", [8], 0, 0)
DEEP = struct.pack("<IQ", 9, 1) * 2000


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GGML" + bytes(40), "not a GGUF file"),
        (b"GGUF\3\0", "truncated"),
        (gguf_bytes(version=1), "version 1"),
        (gguf_bytes(version=3 << 24), "big-endian"),
        (gguf_bytes([ROW])[:40], "truncated: its header"),
        (gguf_bytes([ROW], data=bytes(31)), "truncated: the tensor 'w'"),
        (gguf_bytes([("w", [8], 0, 2**64 - 32)], data=bytes(32)), "truncated: the tensor 'w'"),
        (gguf_bytes([("a", [16], 0, 0), ("b", [8], 0, 32)], data=bytes(64)), "'a' and 'b' overlap"),
        (gguf_bytes([ROW, ("w", [8], 0, 32)], data=bytes(64)), "'w' twice"),
        (gguf_bytes([("w", [8], 0, 4)], data=bytes(64)), "alignment"),
        (gguf_bytes([("w", [8], 31, 0)]), "unknown GGUF type id 31"),
        (gguf_bytes([("w", [8], 8, 0)]), "whole blocks"),
        (gguf_bytes([("w", [], 8, 0)]), "whole blocks"),
        (gguf_bytes([(b"\xff", [8], 0, 0)]), "not UTF-8"),
        (gguf_bytes(pairs=[gguf_pair("k", 0, b"\1")] * 2), "'k' twice"),
        (gguf_bytes(pairs=[gguf_pair("k", 13, b"")]), "unknown value type 13"),
        (gguf_bytes(pairs=[gguf_pair("k", 9, DEEP)]), "nested"),
        (gguf_bytes(pairs=[gguf_pair("general.alignment", 4, bytes(4))]), "power of two"),
        (gguf_bytes(pairs=[gguf_pair("general.alignment", 4, b"\3\0\0\0")]), "power of two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, data, cause):
    (path := tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(InvalidInput, match=cause):
        read_all(path)


@pytest.mark.parametrize(
    "data",
    [
        gguf_bytes(counts=(2**60, 0)),
        gguf_bytes(counts=(0, 2**60)),
        gguf_bytes(pairs=[struct.pack("<Q", 2**60)]),
        gguf_bytes(pairs=[gguf_pair("k", 8, struct.pack("<Q", 100_000_001))]),
        *(gguf_bytes(pairs=[gguf_pair("k", 9, struct.pack("<IQ", k, 2**60))]) for k in (0, 8, 9)),
        gguf_bytes([("w", [1] * 33, 0, 0)]),
        gguf_bytes([("w", [2**63, 2**63], 0, 0)]),
    ],
    ids=lambda value: "",
)
def test_an_oversized_header_is_refused_by_its_limit(data):
    with pytest.raises(LimitExceeded, match="past the limit on"):
        GgufHeader.parse(data)
