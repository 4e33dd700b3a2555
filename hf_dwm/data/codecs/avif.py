"""AVIF: the file's own subsampling, color description and metadata, at about its size."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from PIL import Image

from hf_dwm.data.codecs.modes import perturb_image
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import UnusableImageError, encode_image, select_metadata

QUALITIES = range(25, 101, 5)
HIGH_BIT_DEPTH_FLAG = 0x40
# By the monochrome and the two chroma subsampling bits of the av1C box.
SUBSAMPLING_OPTIONS = {0b000: "4:4:4", 0b010: "4:2:2", 0b011: "4:2:0", 0b111: "4:0:0"}
COLOR_BOX = b"colrnclx"  # Then primaries, transfer and matrix (2 bytes each), and a range flag.


def encode_avif(data: bytes, image: Image.Image, change: StripedChange) -> bytes:
    """Return the AVIF file `data` with `change` added."""
    flags = data[data.index(b"av1C") + 6]
    if flags & HIGH_BIT_DEPTH_FLAG:
        raise UnusableImageError("unsupported bit depth (AVIF over 8 bits)")
    color_start = data.find(COLOR_BOX) + len(COLOR_BOX)
    color = data[color_start : color_start + 7] if COLOR_BOX in data else b""
    encode: Callable[..., bytes] = partial(
        encode_image,
        format_name="AVIF",
        subsampling=SUBSAMPLING_OPTIONS[flags >> 2 & 0b111],
        range="limited" if color and not color[6] & 0x80 else "full",
        advanced={"alpha:lossless": "1"} if image.mode == "RGBA" else None,
        **select_metadata(image),
    )
    # The file does not record its quality, so search for the one that gives its size. The alpha
    # plane is left out, because it is written losslessly whatever it was before.
    opaque = image.convert("RGB") if image.mode == "RGBA" else image
    index = bisect_left(
        QUALITIES[:-1],
        len(data),
        key=lambda quality: len(encode(opaque, quality=quality, advanced=None)),
    )
    result = encode(perturb_image(image, change), quality=QUALITIES[index])
    head, box, tail = result.partition(COLOR_BOX)
    # Pillow always declares sRGB primaries and transfer. Neither affects the coded samples.
    return head + box + color[:4] + tail[4:] if box and color else result
