"""Image formats, and decoding a file's bytes to the upright 8-bit pixels that a model sees."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

Pixels = NDArray[np.uint8]  # Height, width, RGB.
Perturbation = NDArray[np.float32]  # Height, width, 1 or 3 channels; in 8-bit levels.

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
MAX_PIXELS = 64_000_000
LOW_RESOLUTION_SIDE = 64  # The largest side, in pixels, of a low-resolution dataset's images.

# The still formats that Pillow reads and writes in its own process, in the order in which they are
# tried. TGA is last because it has no magic number.
FORMATS = (
    *("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF", "JPEG2000"),
    *("QOI", "SGI", "PCX", "DDS", "ICO", "DIB", "TGA"),
)
SUFFIXES = frozenset(
    suffix
    for suffix, format_name in Image.registered_extensions().items()
    if format_name in (*FORMATS, "MPO")
)
# For each image format that cannot be marked: its suffixes, and (offset, magic number) pairs.
UNSUPPORTED_FORMATS: dict[str, tuple[str, list[tuple[int, bytes]]]] = {
    "HEIF": (".heic .heif .hif", [(4, b"ftyphe"), (4, b"ftypmif1"), (4, b"ftypmsf1")]),
    "JPEG XL": (".jxl", [(0, b"\xff\x0a"), (4, b"JXL ")]),
    "JPEG XR": (".jxr .wdp", [(0, b"II\xbc")]),
    "camera raw": (".arw .cr2 .cr3 .dng .nef .orf .raf .rw2", [(4, b"ftypcrx "), (0, b"FUJIFILM")]),
    "DICOM": (".dcm .dicom", [(128, b"DICM")]),
    "OpenEXR": (".exr", [(0, b"v/1\x01")]),
    "FITS": (".fit .fits", [(0, b"SIMPLE")]),
    "PSD": (".psd", [(0, b"8BPS")]),
    "ICNS": (".icns", [(0, b"icns")]),
    "Sun raster": (".ras", [(0, b"\x59\xa6\x6a\x95")]),
    "X11 bitmap": (".xbm .xpm", [(0, b"#define"), (0, b"/* XPM */")]),
    "BLP": (".blp", [(0, b"BLP")]),
    "IM": (".im", [(0, b"Image type:")]),
    "MSP": (".msp", [(0, b"DanM"), (0, b"LinS")]),
    "EPS": (".eps .ps", [(0, b"%!PS"), (0, b"\xc5\xd0\xd3\xc6")]),
    "WMF": (".wmf .emf", [(0, b"\xd7\xcd\xc6\x9a"), (40, b" EMF")]),
    "SVG": (".svg", [(0, b"<svg")]),
}
UNSUPPORTED_SUFFIXES = {
    suffix: f"unsupported format ({format_name})"
    for format_name, (suffixes, _) in UNSUPPORTED_FORMATS.items()
    for suffix in suffixes.split()
}
# From stored to upright, by EXIF orientation.
UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Every other orientation is its own inverse.


class UnusableImageError(Exception):
    """An image that must be left unchanged. The message is a short reason that can be counted."""


def open_image(data: bytes, min_side: int | None = None) -> ImageFile.ImageFile:
    """Decode an image file, as stored: its mode is kept and its orientation is not applied.

    Args:
        data: The file's bytes.
        min_side: If given, a JPEG may be decoded at a reduced scale with sides at least this long.

    Raises:
        UnusableImageError: The file is corrupt, too large, or in an unsupported format.
    """
    with _open_header(data) as image:
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
    return image


def read_image_size(data: bytes) -> tuple[int, int]:
    """Return the stored width and height from the header. Raises as `open_image` does."""
    with _open_header(data) as image:
        return image.size


@contextmanager
def _open_header(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Open an image lazily, and convert any error in the block to `UnusableImageError`."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
        raise UnusableImageError(f"too large (over {MAX_PIXELS:,} pixels)") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        for format_name, (_, magic_numbers) in UNSUPPORTED_FORMATS.items():
            if any(data.startswith(magic, offset) for offset, magic in magic_numbers):
                raise UnusableImageError(f"unsupported format ({format_name})") from error
        raise UnusableImageError("corrupt") from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of a decoded image: 1 if it is absent or malformed."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in UPRIGHT_TRANSPOSES else 1
    except Exception:  # Pillow's EXIF parser raises many types.
        return 1


def transpose_to_upright(image: Image.Image, orientation: int) -> Image.Image:
    """Apply an EXIF `orientation`. Unlike `exif_transpose`, this accepts damaged metadata."""
    return image if orientation == 1 else image.transpose(UPRIGHT_TRANSPOSES[orientation])


def transpose_to_stored(image: Image.Image, orientation: int) -> Image.Image:
    """Invert `transpose_to_upright`."""
    return transpose_to_upright(image, INVERSE_ORIENTATIONS.get(orientation, orientation))


def convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Return a decoded `image` as a model sees it.

    Raises:
        UnusableImageError: Pillow can't convert the image's mode to RGB.
    """
    try:
        return transpose_to_upright(convert_to_rgb(image), get_orientation(image))
    except (TypeError, ValueError) as error:
        raise UnusableImageError(f"unsupported mode ({image.mode})") from error


def select_metadata(image: Image.Image) -> dict[str, Any]:
    """Return the ICC profile, EXIF and XMP of `image`, as options for `encode_image`."""
    return {key: image.info[key] for key in ("icc_profile", "exif", "xmp") if key in image.info}


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, without transparency."""
    if image.mode.startswith("I"):  # `convert` would clip 16-bit gray to white.
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_image(data: bytes, short_side: int | None = None) -> Pixels:
    """Return a file's upright RGB pixels, downscaled if the short side exceeds `short_side`.

    Raises:
        UnusableImageError: The file is corrupt, too large, or in an unsupported format.
    """
    image = convert_to_upright_rgb(open_image(data, short_side))
    if short_side and min(image.size) > short_side:
        scale = short_side / min(image.size)
        size = (round(image.width * scale), round(image.height * scale))
        image = image.resize(size, Image.Resampling.BILINEAR)
    return np.array(image)


def resize_image(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize bilinearly to `height` by `width`, without keeping the aspect ratio."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def crop_center(pixels: Pixels, height: int, width: int) -> Pixels:
    """Take the largest central crop with the aspect ratio of `height` by `width`, and resize it."""
    fitted = ImageOps.fit(Image.fromarray(pixels), (width, height), Image.Resampling.BILINEAR)
    return np.array(fitted)


def add_perturbation(pixels: Pixels, change: Perturbation) -> Pixels:
    """Return `pixels + change`, rounded and clipped to 8 bits."""
    return np.rint(pixels + change).clip(0, 255).astype(np.uint8)


def encode_image(image: Image.Image, format_name: str | None, **options: Any) -> bytes:
    """Return the bytes that `image.save` writes with `format_name` and `options`."""
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def compute_bytes_per_pixel(data: bytes) -> float:
    """Return the file's size divided by its pixel count."""
    return len(data) / math.prod(read_image_size(data))
