"""Changing an image's pixels and nothing else about its file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from hf_dwm.data.codecs import avif, jpeg, jpeg2000, png, raster, tiff, webp
from hf_dwm.data.codecs.strips import RowSource, StripedChange
from hf_dwm.data.codecs.validation import check_metadata, check_pixels
from hf_dwm.data.distortion import DistortionTotals
from hf_dwm.data.images import (
    Pixels,
    UnusableImageError,
    convert_to_upright_rgb,
    get_orientation,
    open_image,
)

__all__ = ["PerturbedFile", "RowSource", "perturb_file"]

# Each takes the file, its decoded image and the change, and returns the new file. The other
# formats of `images.FORMATS` use `raster.encode_raster`.
ENCODERS: dict[str | None, Callable[[bytes, Image.Image, StripedChange], bytes]] = {
    "AVIF": avif.encode_avif,
    "GIF": raster.encode_gif,
    "JPEG": jpeg.encode_jpeg,
    "JPEG2000": jpeg2000.encode_jpeg2000,
    "MPO": jpeg.encode_jpeg,
    "PNG": png.encode_png,
    "TIFF": tiff.encode_tiff,
    "WEBP": webp.encode_webp,
}
LOSSY_FORMATS = ("AVIF", "JPEG", "JPEG2000", "MPO")


@dataclass(frozen=True, eq=False, repr=False)
class PerturbedFile:
    """A new image file, and its measured difference from the original."""

    data: bytes
    difference: DistortionTotals

    @property
    def strength(self) -> float:
        """The fraction of the perturbation that remains after clipping, palette and codec."""
        return self.difference.strength


def perturb_file(
    data: bytes,
    compute_perturbation: Callable[[Pixels], RowSource],
    *,
    match_file_size: bool = False,
    uses_stored_planes: bool = False,
) -> PerturbedFile:
    """Add a perturbation to an image file, and keep its format, mode, transparency and metadata.

    The new file is decoded and checked before it is returned.

    Args:
        data: The image file.
        compute_perturbation: Called once with the read-only, upright RGB pixels. Returns a float32
            array of their height and width with 1 or 3 channels, in 8-bit levels, or a `RowSource`
            that computes its rows on request. Each row is read at least twice.
        match_file_size: Search for the quality that keeps the size of a lossy WebP file, which
            takes seven more encodings than reading the quality from its header.
        uses_stored_planes: Change a JPEG file's YCbCr planes instead of its RGB pixels. The round
            trip through RGB clips colors and blurs chroma, which can exceed a 36 dB budget.

    Raises:
        UnusableImageError: The file can't be decoded, or can't be written with this change alone.
    """
    image = open_image(data)
    with _reraise_as_unusable("corrupt"):
        # The other frames of an MPO are previews, which image loaders do not read.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise UnusableImageError("animated or multi-page")
    pixels = np.asarray(convert_to_upright_rgb(image))
    change = StripedChange(compute_perturbation(pixels), image.size, get_orientation(image))
    encode = ENCODERS.get(image.format, raster.encode_raster)
    if image.format == "WEBP":
        encode = partial(webp.encode_webp, match_file_size=match_file_size)
    elif encode is jpeg.encode_jpeg:
        encode = partial(jpeg.encode_jpeg, uses_stored_planes=uses_stored_planes)
    with _reraise_as_unusable(f"unsupported {image.format} encoding"):
        result = encode(data, image, change)
        try:
            written = open_image(result)
        except UnusableImageError as error:
            raise ValueError("the written file does not decode") from error
        check_metadata(image, written)
        difference = check_pixels(image, pixels, written, change, _is_lossy(data, image))
    return PerturbedFile(result, difference)


def _is_lossy(data: bytes, image: Image.Image) -> bool:
    if image.format == "WEBP":
        return not webp.is_lossless_webp(data)
    if image.format == "TIFF":
        return image.info["compression"] in tiff.LOSSY_COMPRESSIONS
    return image.format in LOSSY_FORMATS


@contextmanager
def _reraise_as_unusable(reason: str) -> Iterator[None]:
    try:
        yield
    except MemoryError, UnusableImageError:
        raise
    except Exception as error:  # Parsers and encoders raise many types on malformed files.
        raise UnusableImageError(reason) from error
