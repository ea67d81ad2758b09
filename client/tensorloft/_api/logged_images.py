"""Images, as `Trial` is given them: arrays, PIL images, figures, files, and batches of those."""

import io
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorloft._api.logged_values import as_array, as_text
from tensorloft._core.errors import InvalidInput
from tensorloft.proto.v1.runs_pb2 import MediaPoint

Caption: TypeAlias = str | int | Sequence[Any] | None

_PNG: Final = b"\x89PNG\r\n\x1a\n"
_IMAGE_MAGIC: Final = (_PNG, b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_PNG_COLOUR_FOR_CHANNELS: Final = {1: 0, 2: 4, 3: 2, 4: 6}
_CLIPPED_SHARE: Final = 0.25
"""Values this far outside an image's range are an overshoot. Further out, it has another range."""


@dataclass(frozen=True, eq=False)
class Image:
    """Marks a value of `Trial.log` as an image. The fields are as for `Trial.log_image`."""

    image: Any
    caption: Caption = None


def is_image(value: Any) -> bool:
    """Say whether a value can only be an image, as an array need not be."""
    is_figure = hasattr(value, "savefig") or hasattr(value, "get_figure")
    is_file = isinstance(value, bytes) and value.startswith(_IMAGE_MAGIC)
    return is_figure or is_file or isinstance(value, Image) or hasattr(value, "getbands")


def looks_like_images(value: Any) -> bool:
    """Say whether a value of `log` is meant as images, and is not a metric that needs reducing."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(looks_like_images, value))
    if is_image(value):
        return True
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) in (3, 4):
        has_channels = min(shape[-3], shape[-1]) in _PNG_COLOUR_FOR_CHANNELS
    else:
        has_channels = len(shape) == 2
    if not has_channels or sum(size > 1 for size in shape[-3:]) < 2:
        return False
    pixels = as_array(value, "an image")
    top = 255 if pixels.dtype.kind in "iu" else 1
    return not ((pixels < 0) | (pixels > top)).any()


def as_images(images: Any, caption: Caption = None) -> list[MediaPoint.Image]:
    """Return one image or each of a batch, with one caption for all or a caption for each."""
    if isinstance(images, Image):
        return as_images(images.image, images.caption if caption is None else caption)
    caption = caption.tolist() if caption is not None and hasattr(caption, "tolist") else caption
    captions = list(caption) if isinstance(caption, list | tuple) else None
    if not _is_batch(images):
        if captions is not None and len(captions) != 1:
            raise InvalidInput(
                f"there are {len(captions)} captions for one image; pass a single caption"
            )
        image, caption = _as_image(images), captions[0] if captions else caption
        image.caption = "" if caption is None else as_text(str(caption))
        return [image]
    batch = images if isinstance(images, list | tuple) else as_array(images, "a batch of images")
    if captions is not None and len(captions) != len(batch):
        raise InvalidInput(
            f"there are {len(captions)} captions for {len(batch)} images; pass one caption for "
            "each image, or a single caption for all"
        )
    pairs = zip(batch, [caption] * len(batch) if captions is None else captions, strict=True)
    return [image for pair in pairs for image in as_images(*pair)]


def _is_batch(images: Any) -> bool:
    if isinstance(images, list | tuple):  # Otherwise it is the rows of one image.
        return all(
            is_image(each) or isinstance(each, str | os.PathLike) or getattr(each, "ndim", 0) >= 2
            for each in images
        )
    return getattr(images, "ndim", 0) == 4


def _as_image(image: Any) -> MediaPoint.Image:
    if hasattr(image, "get_figure") and not hasattr(image, "savefig"):  # matplotlib's Axes.
        image = image.get_figure()
    if hasattr(image, "savefig"):
        image.savefig(file := io.BytesIO(), format="png")
        image = file.getvalue()
    if isinstance(image, str | os.PathLike):
        image = _file_bytes(Path(image))
    if isinstance(image, bytes):
        if not image.startswith(_IMAGE_MAGIC):
            raise InvalidInput(
                "these bytes are not a PNG, JPEG or GIF file; pass the bytes of such a file, or an "
                "array"
            )
        has_size = image.startswith(_PNG) and image[12:16] == b"IHDR" and len(image) >= 24
        width, height = struct.unpack_from(">ii", image, 16) if has_size else (0, 0)
        return MediaPoint.Image(width=width, height=height, encoded=image)
    if hasattr(image, "getbands") and image.mode.partition(";")[0] not in ("L", "RGB", "F", "I"):
        image = image.convert("RGBA")  # From PIL, where an array of it may be a palette's indices.
    pixels = as_array(image, "an image")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[2] not in _PNG_COLOUR_FOR_CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _PNG_COLOUR_FOR_CHANNELS or not pixels.size:
        raise InvalidInput(
            f"an image cannot have shape {tuple(np.shape(image))}; pass (height, width), or add an "
            "axis of 1 to 4 channels first or last. A batch has four axes, or is a list"
        )
    pixels = pixels if pixels.dtype == np.uint8 else _eight_bits(pixels)
    return MediaPoint.Image(height=pixels.shape[0], width=pixels.shape[1], encoded=_png(pixels))


def _file_bytes(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"an image cannot be read: {error!s:.300}; check its path") from None


def _eight_bits(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    top = 255 if pixels.dtype.kind in "iu" else 1
    values = pixels.astype(np.float64) / top
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=1)
    if max(-low, high - 1) > _CLIPPED_SHARE:
        values = (values - low) / (high - low)
    return np.asarray((np.nan_to_num(values).clip(0, 1) * 255).round(), np.uint8)


def _png(pixels: NDArray[np.uint8]) -> bytes:
    height, width, channels = pixels.shape
    # Each row begins with its filter, which is none.
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))
    header = struct.pack(">IIBBxxx", width, height, 8, _PNG_COLOUR_FOR_CHANNELS[channels])
    parts = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes(), 3), b"IEND"
    return _PNG + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part))
        for part in parts
    )
