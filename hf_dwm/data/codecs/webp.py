"""WebP: lossless stays lossless, and lossy keeps its quality setting or its file size."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from PIL import Image

from hf_dwm.data.codecs.modes import perturb_image
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import UnusableImageError, encode_image, select_metadata

VP8_FRAME_HEADER_BYTES = 10
MAX_QUANTIZER = 127


def encode_webp(
    data: bytes, image: Image.Image, change: StripedChange, match_file_size: bool = False
) -> bytes:
    """Return the WebP file `data` with `change` added.

    A lossy file gets the quality that its quantizers imply or, with `match_file_size`, the quality
    at which its unchanged pixels encode to its size. That search takes seven more encodings.
    """
    encode: Callable[..., bytes] = partial(
        encode_image, format_name="WEBP", **select_metadata(image)
    )
    changed = perturb_image(image, change)
    if is_lossless_webp(data):
        return encode(changed, lossless=True, exact=True)
    if match_file_size:
        quality = bisect_left(
            range(100), len(data), key=lambda quality: len(encode(image, quality=quality))
        )
        return encode(changed, quality=quality)
    return encode(changed, quality=estimate_quality(data), exact=True)


def is_lossless_webp(data: bytes) -> bool:
    """Return whether the WebP file `data` has a lossless bitstream."""
    return _find_bitstream(data)[0] == b"VP8L"


def estimate_quality(data: bytes) -> float:
    """Return the libwebp quality, from 0 to 100, that gives the quantizers of a lossy file."""
    # libwebp sets a segment's quantizer to 127 * (1 - c ** e). The cube of c is piecewise linear
    # in the quality, and the exponents e average 1 over the image.
    log_compression = sum(
        weight * math.log(max(1 - (quantizer + 0.5) / MAX_QUANTIZER, 1e-3))
        for quantizer, weight in _read_quantizers(data)
    )
    linear = math.exp(3 * log_compression)
    return 100 * min(1.5 * linear, (linear + 1) / 2, 1)


def _find_bitstream(data: bytes) -> tuple[bytes, int]:
    """Return the type of the chunk with the pixels, and the offset of its body."""
    start = 12
    while (chunk_type := data[start : start + 4]) not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        start += 8 + size + size % 2
    return chunk_type, start + 8


def _read_quantizers(data: bytes) -> list[tuple[int, float]]:
    """Return each segment's quantizer and fraction of the image (RFC 6386, section 19.2)."""
    chunk_type, start = _find_bitstream(data)
    if not chunk_type:
        raise UnusableImageError("animated")
    reader = _HeaderReader(data[start + VP8_FRAME_HEADER_BYTES :][: _HeaderReader.WINDOW_BYTES])
    reader.read_bits(2)  # Color space and clamping type.
    quantizers = [0] * 4
    is_absolute = False
    probabilities = [255] * 3  # Of the left branch at each node of the segment tree.
    if reader.read_bits(1):
        has_map = reader.read_bits(1)
        if reader.read_bits(1):
            is_absolute = bool(reader.read_bits(1))
            quantizers = reader.read_optional_values(4, 7)
            reader.read_optional_values(4, 6)  # Loop filter levels.
        if has_map:
            probabilities = [reader.read_bits(8) if reader.read_bits(1) else 255 for _ in range(3)]
    reader.read_bits(10)  # Loop filter type, level and sharpness.
    if reader.read_bits(1) and reader.read_bits(1):
        reader.read_optional_values(8, 6)  # Loop filter adjustments.
    reader.read_bits(2)  # Partition count.
    base = 0 if is_absolute else reader.read_bits(7)
    root, left, right = (probability / 255 for probability in probabilities)
    weights = (root * left, root * (1 - left), (1 - root) * right, (1 - root) * (1 - right))
    return [(base + value, weight) for value, weight in zip(quantizers, weights, strict=True)]


class _HeaderReader:
    """VP8's boolean decoder, for header fields, whose bits all have probability one half."""

    WINDOW_BYTES = 48

    def __init__(self, data: bytes) -> None:
        self.value = int.from_bytes(data.ljust(self.WINDOW_BYTES, b"\0"))
        self.unread_bits = 8 * (self.WINDOW_BYTES - 1)
        self.range = 255

    def read_bits(self, count: int) -> int:
        result = 0
        for _ in range(count):
            split = (self.range + 1) // 2
            bit = self.value >> self.unread_bits >= split
            if bit:
                self.value -= split << self.unread_bits
            self.range = self.range - split if bit else split
            shift = 8 - self.range.bit_length()
            self.range <<= shift
            self.unread_bits -= shift
            result = 2 * result + bit
        return result

    def read_optional_values(self, count: int, bit_count: int) -> list[int]:
        """Read `count` values, each a presence flag followed by a magnitude and a sign."""
        return [
            self.read_bits(bit_count) * (1 - 2 * self.read_bits(1)) if self.read_bits(1) else 0
            for _ in range(count)
        ]
