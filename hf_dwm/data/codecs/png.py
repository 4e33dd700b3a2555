"""PNG: new pixel chunks among the file's own other chunks."""

import io
import struct
import zlib

import numpy as np
import png
from PIL import Image

from hf_dwm.data.codecs.modes import Samples, perturb_image, perturb_samples
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import encode_image

BIT_DEPTH_OFFSET = 24
INTERLACE_OFFSET = 28
ZLIB_LEVELS = (1, 3, 6, 9)  # By the two FLEVEL bits in the header of a zlib stream.


def encode_png(data: bytes, image: Image.Image, change: StripedChange) -> bytes:
    """Return the PNG file `data` with `change` added. Only its IDAT chunks differ."""
    bit_depth = data[BIT_DEPTH_OFFSET]
    is_interlaced = bool(data[INTERLACE_OFFSET])
    start, bodies, end = _find_pixel_chunks(data)
    level = ZLIB_LEVELS[b"".join(body[:2] for body in bodies[:3])[1] >> 6]
    # Pillow converts 16-bit color and low-bit-depth gray to 8 bits, and does not interlace.
    if (bit_depth == 16 and image.mode != "I;16") or (bit_depth < 8 and image.mode == "L"):
        samples = _perturb_stored_samples(data, change)
        encoded = _encode_samples(samples, bit_depth, is_interlaced, level)
    elif is_interlaced:
        samples = np.atleast_3d(np.asarray(perturb_image(image, change)))
        encoded = _encode_samples(samples, bit_depth, is_interlaced, level)
    else:
        changed = perturb_image(image, change)
        encoded = encode_image(changed, "PNG", compress_level=level, bits=bit_depth)
    stream = b"".join(_find_pixel_chunks(encoded)[1])
    chunk_size = len(bodies[0]) if len(bodies) > 1 and bodies[0] else len(stream)
    parts = [data[:start]]
    for offset in range(0, len(stream), chunk_size):
        chunk = b"IDAT" + stream[offset : offset + chunk_size]
        parts += [(len(chunk) - 4).to_bytes(4), chunk, zlib.crc32(chunk).to_bytes(4)]
    return b"".join([*parts, data[end:]])


def _find_pixel_chunks(data: bytes) -> tuple[int, list[memoryview], int]:
    """Return the start offset, the bodies and the end offset of the run of IDAT chunks."""
    start = len(png.signature)
    while data[start + 4 : start + 8] != b"IDAT":
        start += 12 + struct.unpack_from(">I", data, start)[0]
    bodies = []
    end = start
    while data[end + 4 : end + 8] == b"IDAT":
        (length,) = struct.unpack_from(">I", data, end)
        bodies.append(memoryview(data)[end + 8 : end + 8 + length])
        end += 12 + length
    return start, bodies, end


def _perturb_stored_samples(data: bytes, change: StripedChange) -> Samples:
    """Return the samples at the file's own bit depth, with `change` added."""
    width, height, rows, info = png.Reader(bytes=data).read()
    samples = np.array(list(rows)).reshape(height, width, info["planes"])
    peak = 2 ** info["bitdepth"] - 1
    # Rounding to a coarse level may exceed the budget by at most one 8-bit level.
    level_step = 255 / peak
    limit = (change.budget + 1) // level_step * level_step
    for strip in change:
        view = strip.slice_array(samples)
        view[:] = perturb_samples(
            view, strip.change.clip(-limit, limit), peak, info.get("transparent")
        )
    return samples


def _encode_samples(samples: Samples, bit_depth: int, is_interlaced: bool, level: int) -> bytes:
    """Palette indices are written as gray levels, which gives the same IDAT chunks."""
    height, width, channel_count = samples.shape
    writer = png.Writer(
        width,
        height,
        greyscale=channel_count < 3,
        alpha=channel_count in (2, 4),
        bitdepth=bit_depth,
        interlace=is_interlaced,
        compression=level,
    )
    buffer = io.BytesIO()
    writer.write(buffer, (row.ravel().tolist() for row in samples))
    return buffer.getvalue()
