"""JPEG and MPO: new scans under the file's own metadata, tables and coding options."""

import io
import re
import struct
from functools import cache

import numpy as np
from PIL import Image, ImageChops, JpegImagePlugin, TiffImagePlugin

from hf_dwm.data.codecs.modes import Samples, perturb_image, perturb_samples
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import Perturbation, UnusableImageError, encode_image

HUFFMAN_TABLE = 0xC4
START_OF_SCAN = 0xDA
RESTART_INTERVAL = 0xDD
METADATA_MARKERS = frozenset([*range(0xE0, 0xF0), 0xFE])  # APP0 to APP15, and COM.
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {HUFFMAN_TABLE, 0xCC}  # SOF0 to SOF15.
MARKER = re.compile(b"\xff[\xc0-\xfe]")
END_OF_IMAGE = b"\xff\xd9"
# Pillow's `subsampling` option, by the sampling factors of the first component.
SUBSAMPLING_OPTIONS = {(1, 1): 0, (2, 1): 1, (2, 2): 2}
ADOBE_RGB_TRANSFORM = 0
ADOBE_YCCK_TRANSFORM = 2
MP_ENTRIES_TAG = 0xB002
# JFIF's matrix in multiples of 1/1024. Its columns sum to 1, 0 and 0.
RGB_TO_YCBCR = np.array([[306, -173, 512], [601, -339, -429], [117, 512, -83]], np.float32) / 1024


def encode_jpeg(
    data: bytes, image: Image.Image, change: StripedChange, uses_stored_planes: bool = False
) -> bytes:
    """Return the JPEG or MPO file `data` with `change` added to its primary image.

    With `uses_stored_planes`, a YCbCr file is changed in that color space.
    """
    assert isinstance(image, JpegImagePlugin.JpegImageFile)
    segments, scan_start = _split_header(data)
    first_factors, *other_factors = (layer[1:3] for layer in image.layer)
    if first_factors not in SUBSAMPLING_OPTIONS or set(other_factors) - {(1, 1)}:
        raise UnusableImageError("unsupported JPEG subsampling")
    table_indices = [layer[3] for layer in image.layer]
    while len(table_indices) > 1 and table_indices[-1] == table_indices[-2]:
        table_indices.pop()  # Pillow gives the last table to all remaining components.
    intervals = [segment[4:6] for segment in segments if segment[1] == RESTART_INTERVAL]
    transform = image.info.get("adobe_transform")
    # libjpeg prefers JFIF, which implies YCbCr.
    is_rgb = image.mode == "RGB" and transform == ADOBE_RGB_TRANSFORM and "jfif" not in image.info
    if uses_stored_planes and image.mode == "RGB" and "jfif" in image.info:
        planes = _decode_stored_planes(data, first_factors == (2, 2))
        changed = perturb_image(planes, change, _perturb_ycbcr)
    else:
        changed = perturb_image(image, change)
    if image.mode == "CMYK" and transform == ADOBE_YCCK_TRANSFORM:
        changed = _convert_to_ycck(changed)
    encoded = encode_image(
        changed,
        "JPEG",
        qtables=[image.quantization[index] for index in table_indices],
        subsampling=SUBSAMPLING_OPTIONS[first_factors],
        progressive=bool(image.info.get("progressive")),
        optimize=_get_standard_huffman_table() not in data[:scan_start],
        restart_marker_blocks=int.from_bytes(intervals[0]) if intervals else 0,
        keep_rgb=is_rgb,
    )
    new_segments, new_scan_start = _split_header(encoded)
    frame_index = [segment[1] in FRAME_MARKERS for segment in segments].index(True)
    end = data.find(END_OF_IMAGE, scan_start)
    result = b"".join(
        [
            data[:2],
            *(segment for segment in segments[:frame_index] if segment[1] in METADATA_MARKERS),
            *(segment for segment in new_segments if segment[1] not in METADATA_MARKERS),
            *(segment for segment in segments[frame_index:] if segment[1] in METADATA_MARKERS),
            memoryview(encoded)[new_scan_start:],
            data[end + 2 :] if end >= 0 else b"",
        ]
    )
    return _update_mp_index(data, result, image.info["mp"]) if "mp" in image.info else result


def _decode_stored_planes(data: bytes, has_half_size_chroma: bool) -> Image.Image:
    """Return a YCbCr image that encodes to nearly the file's own coefficients."""
    with JpegImagePlugin.JpegImageFile(io.BytesIO(data)) as planes:
        planes.draft("YCbCr", None)
        planes.load()
    width, height = planes.size
    if not has_half_size_chroma or min(width, height) < 4:
        return planes
    with JpegImagePlugin.JpegImageFile(io.BytesIO(data)) as half:
        half.draft("YCbCr", (width // 2, height // 2))  # Chroma is not resampled at this scale.
        box = (0, 0, width / 2, height / 2)
        _, *chroma = half.resize(planes.size, Image.Resampling.NEAREST, box).split()
    return Image.merge("YCbCr", (planes.getchannel("Y"), *chroma))


def _perturb_ycbcr(samples: Samples, change: Perturbation) -> Samples:
    matrix = RGB_TO_YCBCR if change.shape[2] == 3 else RGB_TO_YCBCR.sum(0, keepdims=True)
    return perturb_samples(samples, change @ matrix)


def _convert_to_ycck(image: Image.Image) -> Image.Image:
    """Return an image that Pillow, which writes only inverted CMYK, stores as YCCK."""
    *cmy_planes, black = image.split()
    ycbcr = ImageChops.invert(Image.merge("RGB", cmy_planes).convert("YCbCr"))
    return Image.merge("CMYK", (*ycbcr.split(), black))


def _update_mp_index(original: bytes, result: bytes, index: bytes) -> bytes:
    """Correct the multi-picture `index`, which locates the previews and gain maps in `result`."""
    byte_order = ">" if index.startswith(b"MM") else "<"
    try:
        directory = TiffImagePlugin.ImageFileDirectory_v2(index[:8])
        stream = io.BytesIO(index)
        stream.seek(directory.next)
        directory.load(stream)
        table = directory[MP_ENTRIES_TAG]
        entries = [list(entry) for entry in struct.iter_unpack(f"{byte_order}LLLL", table)]
        growth = len(result) - len(original)
        index_shift = result.index(index) - original.index(index)
        entries[0][1] += growth  # The primary image's size.
        for entry in entries[1:]:
            entry[2] += growth - index_shift  # An offset from the index.
        new_table = b"".join(struct.pack(f"{byte_order}LLLL", *entry) for entry in entries)
    except LookupError, SyntaxError, TypeError, struct.error:
        return result  # A malformed index locates nothing, and is kept as it is.
    return result.replace(index, index.replace(table, new_table, 1), 1)


def _split_header(data: bytes) -> tuple[list[bytes], int]:
    """Return the segments before the first scan, and the offset of that scan."""
    segments: list[bytes] = []
    end = 2
    while marker := MARKER.search(data, end):  # Decoders skip bytes between segments.
        start = marker.start()
        if data[start + 1] == START_OF_SCAN:
            return segments, start
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segments.append(data[start:end])
    raise UnusableImageError("corrupt")


@cache
def _get_standard_huffman_table() -> bytes:
    segments, _ = _split_header(encode_image(Image.new("L", (8, 8)), "JPEG"))
    return max((segment[4:] for segment in segments if segment[1] == HUFFMAN_TABLE), key=len)
