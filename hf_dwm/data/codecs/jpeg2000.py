"""JPEG 2000: a new codestream with the file's own coding options, among its own boxes."""

import struct
from functools import partial

from PIL import Image

from hf_dwm.data.codecs.modes import perturb_image
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import UnusableImageError, encode_image

CODESTREAM_MAGIC_NUMBER = b"\xff\x4f\xff\x51"
IMAGE_SIZE_MARKER = 0x51
CODING_STYLE_MARKER = 0x52
COMMENT_MARKER = 0x64
START_OF_TILE_MARKER = 0x90
PROGRESSIONS = ("LRCP", "RLCP", "RPCL", "PCRL", "CPRL")
LOSSLESS_SIZE_FRACTION = 0.95  # A file this close to the lossless size counts as lossless.
LOSSY_SIZE_GROWTH = 1.2  # The perturbation needs bits of its own.


def encode_jpeg2000(data: bytes, image: Image.Image, change: StripedChange) -> bytes:
    """Return the JP2 file or raw codestream `data` with `change` added."""
    box_start, start, end = _find_codestream(data)
    segments, _ = _split_main_header(data[start:end])
    image_size = _get_segment_body(segments, IMAGE_SIZE_MARKER)
    tile_size = struct.unpack_from(">II", image_size, 18)
    progression, _, color_transform, level_count, block_width, block_height, _, is_reversible = (
        struct.unpack_from(">BHBBBBBB", _get_segment_body(segments, CODING_STYLE_MARKER), 1)
    )
    encode = partial(
        encode_image,
        format_name="JPEG2000",
        no_jp2=True,
        tile_size=tile_size,
        progression=PROGRESSIONS[progression],
        mct=color_transform,
        num_resolutions=level_count + 1,
        codeblock_size=(4 << block_width, 4 << block_height),
        irreversible=not is_reversible,
    )
    changed = perturb_image(image, change)
    # The reversible transform is also used in lossy files, whose codestream is truncated.
    if is_reversible and end - start >= LOSSLESS_SIZE_FRACTION * len(encode(image)):
        codestream = encode(changed)
    else:
        sample_bytes = 2 if image.mode.startswith("I") else 1
        raw_size = image.width * image.height * len(image.getbands()) * sample_bytes
        codestream = encode(changed, quality_layers=[raw_size / (end - start) / LOSSY_SIZE_GROWTH])
    new_segments, tiles = _split_main_header(codestream)
    # From this offset, the segment has each component's bit depth and subsampling.
    if _get_segment_body(new_segments, IMAGE_SIZE_MARKER)[34:] != image_size[34:]:
        raise UnusableImageError("unsupported JPEG 2000 bit depth or subsampling")
    codestream = b"".join(
        [
            codestream[:2],
            *(segment for segment in new_segments if segment[1] != COMMENT_MARKER),
            *(segment for segment in segments if segment[1] == COMMENT_MARKER),
            tiles,
        ]
    )
    box_header = struct.pack(">I4s", len(codestream) + 8, b"jp2c") if start else b""
    return data[:box_start] + box_header + codestream + data[end:]


def _find_codestream(data: bytes) -> tuple[int, int, int]:
    """Return the offsets of the codestream's box, of its start and of its end."""
    if data.startswith(CODESTREAM_MAGIC_NUMBER):
        return 0, 0, len(data)
    box_start = 0
    while True:
        size, box_type = struct.unpack_from(">I4s", data, box_start)
        start = box_start + 8
        if size == 1:  # A 64-bit size follows.
            (size,) = struct.unpack_from(">Q", data, start)
            start += 8
        end = box_start + size if size else len(data)
        if box_type == b"jp2c":
            return box_start, start, end
        box_start = end


def _split_main_header(codestream: bytes) -> tuple[list[bytes], bytes]:
    """Return the segments before the first tile, and the rest of `codestream`."""
    segments = []
    start = 2
    while codestream[start + 1] != START_OF_TILE_MARKER:
        end = start + 2 + int.from_bytes(codestream[start + 2 : start + 4])
        segments.append(codestream[start:end])
        start = end
    return segments, codestream[start:]


def _get_segment_body(segments: list[bytes], marker: int) -> bytes:
    return next(segment[4:] for segment in segments if segment[1] == marker)
