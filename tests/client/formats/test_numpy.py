import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

from tensorloft import InvalidInput
from tensorloft._formats import fortran
from tests.client.formats.files import assert_same, bits, floats, read_all

ARRAYS = {
    "plain": floats(3, 4),
    "fortran": np.asfortranarray(floats(3, 4, 5)),
    "big/endian": (floats(2, 3) + 1j).astype(">c16").T,
    "flag": np.array(True),
    "empty": np.zeros((0, 2), np.uint16),
}


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


def saved(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize("name", ARRAYS)
def test_an_npy_file_is_one_array(loft, tmp_path, name):
    np.save(tmp_path / "in.npy", ARRAYS[name])
    (out,) = loft.pull(loft.push(tmp_path / "in.npy", "a"), tmp_path / "out.npy")
    assert bits(loft.load("a")) == bits(np.load(out)) == bits(native(ARRAYS[name]))


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_versions_of_the_format_are_read(tmp_path, version):
    (path := tmp_path / "a.npy").write_bytes(saved(floats(3), version=version))
    assert read_all(path)[1] == [floats(3).tobytes()]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_is_a_flat_dict_with_its_strings(loft, tmp_path, save):
    save(tmp_path / "in.npz", **ARRAYS, config="né", raw=b"\xff")
    expected = {name: native(array) for name, array in ARRAYS.items()}

    (out,) = loft.pull(loft.push(tmp_path / "in.npz", "m"), tmp_path / "out.npz")

    tree, pulled = loft.load("m"), dict(np.load(out))
    assert list(pulled) == [*ARRAYS, "config", "raw"]
    for arrays in tree, pulled:
        assert (arrays.pop("config"), arrays.pop("raw")) == ("né", b"\xff")
        assert_same(arrays, expected)


@pytest.mark.parametrize("shape", [(50, 7), (2, 300), (3, 1, 40, 5), (300, 1)])
def test_a_fortran_array_larger_than_the_window_is_transposed_in_parts(
    tmp_path, monkeypatch, shape
):
    monkeypatch.setattr(fortran, "WINDOW_BYTES", 256)
    array = np.asfortranarray(floats(*shape))
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array)
    assert read_all(tmp_path / "a.npy")[1] == read_all(tmp_path / "a.npz")[1] == [array.tobytes()]


GOOD = saved(floats(3))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (GOOD[:-1], "truncated"),
        (GOOD[:40], "header of .* is truncated or damaged"),
        (GOOD + GOOD, "several arrays"),
        (GOOD.replace(b"(3,), ", b"(-3,),"), "not a tuple of counts"),
        (GOOD.replace(b"(3,), }" + b" " * 13, b"(99999999999999,), }"), "limit"),
        (GOOD[:6] + b"\x09" + GOOD[7:], "unknown version"),
        (saved(np.array([{}])), "pickle"),
        (saved(np.array(["a", "b"])), "unsupported dtype <U1"),
        (saved(np.zeros(2, "i4,f4")), "unsupported dtype"),
        (saved(np.zeros(2, ml_dtypes.bfloat16)), "use safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_refused_with_the_cause_alone_or_in_an_archive(tmp_path, data, cause):
    (tmp_path / "a.npy").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("a.npy", data)
    for name in "a.npy", "a.npz":
        with pytest.raises(InvalidInput, match=cause):
            read_all(tmp_path / name)


def test_a_flipped_byte_in_an_archive_stores_nothing(loft, tmp_path):
    np.savez(path := tmp_path / "a.npz", w=floats(100_000))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(InvalidInput, match=r"'w\.npy' in .* damaged \(Bad CRC"):
        loft.push(path, "m")
    assert loft.trees() == []


def test_another_kind_of_archive_is_named_as_such(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    with pytest.raises(InvalidInput, match=r"not an \.npz: it holds 'config\.json'"):
        read_all(tmp_path / "model.keras")
