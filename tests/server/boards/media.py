"""Event files with one of each kind of summary that a board is asked for here."""

import struct
import zlib

import numpy as np
from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary

SVG = (
    b'<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8">'
    b'<script>document.documentElement.setAttribute("data-ran", "yes")</script></svg>'
)


def png(pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def noise(seed, side=32):
    return png(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8))


def write_images(folder, **encoded):
    with SummaryWriter(str(folder)) as writer:
        for tag, data in encoded.items():
            image = Summary.Image(height=8, width=8, encoded_image_string=data)
            writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), 0)


def write_sweep(folder):
    rng = np.random.default_rng(0)
    for rate in 0.1, 0.01:
        with SummaryWriter(str(folder / f"rate-{rate}")) as writer:
            for step in range(30):
                writer.add_scalar("loss", float(np.exp(-rate * step)), step)
                writer.add_histogram("weights", rng.normal(step * rate, 1, 500), step, max_bins=30)
            writer.add_text("notes", f"The rate is **{rate}**.", 0)
            writer.add_hparams({"rate": rate}, {"final": float(np.exp(-rate * 30))}, name="end")
    write_images(folder / "pictures", sample=noise(0))
