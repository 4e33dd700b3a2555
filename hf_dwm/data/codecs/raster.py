"""GIF, BMP, PPM and the other simple lossless formats: new pixels under the file's own header."""

import io
from typing import Any

import numpy as np
from PIL import Image

from hf_dwm.data.codecs.modes import perturb_image
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import FORMATS, UnusableImageError, encode_image

GIF_FLAGS_OFFSET = 10
TGA_FOOTER_BYTES = 26  # The offsets of two metadata areas, and a signature.
TGA_SIGNATURE = b"TRUEVISION-XFILE.\0"


def encode_gif(data: bytes, image: Image.Image, change: StripedChange) -> bytes:
    """Return the GIF file `data` with `change` added. Only its LZW blocks differ."""
    ((_, box, start, (code_size, is_interlaced, _)),) = _read_tiles(data)
    changed = perturb_image(image, change).crop(box)
    if image.mode == "L":  # The levels are indices into a gray palette, which may be short.
        last_index = (2 << (data[GIF_FLAGS_OFFSET] & 7)) - 1
        changed = changed.point([min(level, last_index) for level in range(256)])
    end = start
    while data[end]:
        end += 1 + data[end]
    return data[:start] + changed.tobytes("gif", image.mode, code_size, is_interlaced) + data[end:]


def encode_raster(data: bytes, image: Image.Image, change: StripedChange) -> bytes:
    """Return the file `data`, in a format without a codec of its own, with `change` added."""
    changed = perturb_image(image, change)
    tiles = _read_tiles(data)
    if tiles and all(tile[0] == "raw" for tile in tiles):
        result = _overwrite_raw_tiles(data, tiles, image, changed)
    else:
        result = _replace_compressed_pixels(data, tiles, image, changed)
    if Image.open(io.BytesIO(result), formats=FORMATS).tobytes() != changed.tobytes():
        raise ValueError("the header describes another encoding than Pillow writes")
    return result


def _read_tiles(data: bytes) -> list[Any]:
    """Return each decoder name, box, offset and argument, which Pillow clears on loading."""
    stream = io.BytesIO(data)
    tiles = Image.open(stream, formats=FORMATS).tile
    # The DDS plugin leaves the offset at 0, and reads from the end of the header.
    return [
        (name, box, offset or stream.tell(), arguments) for name, box, offset, arguments in tiles
    ]


def _overwrite_raw_tiles(
    data: bytes, tiles: list[Any], image: Image.Image, changed: Image.Image
) -> bytes:
    result = np.frombuffer(data, np.uint8).copy()
    for _, box, offset, arguments in tiles:
        # XOR with the old and the new pixels leaves padding and unused channels as they are.
        for source in (image, changed):
            packed = np.frombuffer(source.crop(box).tobytes("raw", arguments), np.uint8)
            target = result[offset : offset + len(packed)]
            target ^= packed[: len(target)]
    return result.tobytes()


def _replace_compressed_pixels(
    data: bytes, tiles: list[Any], image: Image.Image, changed: Image.Image
) -> bytes:
    if data.endswith(TGA_SIGNATURE) and any(data[-TGA_FOOTER_BYTES : -len(TGA_SIGNATURE)]):
        raise UnusableImageError("metadata not preserved (TGA extension area)")
    encoded = encode_image(
        changed, image.format, **{str(key): value for key, value in image.info.items()}
    )
    if not tiles:
        return encoded
    return data[: tiles[0][2]] + encoded[_read_tiles(encoded)[0][2] :]
