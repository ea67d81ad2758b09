"""Arrays to save, the comparison of what comes back, and a look at the files behind them."""

import io

import numpy as np

MIB = 1 << 20


def noise(seed, size_bytes=4096):
    """Bits that no other seed has, as float32: NaNs with payloads among them."""
    return np.frombuffer(np.random.default_rng(seed).bytes(size_bytes), np.float32).copy()


def picture(seed, side):
    """A PNG file that no other seed has, of about three bytes a pixel."""
    from PIL import Image

    image = Image.frombytes("RGB", (side, side), np.random.default_rng(seed).bytes(3 * side**2))
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def bits(tree):
    """Return what is equal for two trees exactly when their structures and bits are."""
    if isinstance(tree, np.ndarray):
        return str(tree.dtype), tree.shape, tree.tobytes()
    if isinstance(tree, dict):
        return type(tree), [(key, bits(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [bits(each) for each in tree]
    return tree


def same(one, other):
    """For `assert`: pytest would take minutes to describe how megabytes differ."""
    return bits(one) == bits(other)


def blob_files(data):
    return sorted(path for path in (data / "blobs/packs").rglob("*") if path.is_file())


def blob_bytes(data):
    return sum(path.stat().st_size for path in blob_files(data))


def find_stored(data, array):
    """Return the file that holds an array, and its offset there."""
    beginning = array.tobytes()[:64]
    [place] = [
        (path, offset)
        for path in blob_files(data)
        if (offset := path.read_bytes().find(beginning)) >= 0
    ]
    return place


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))
