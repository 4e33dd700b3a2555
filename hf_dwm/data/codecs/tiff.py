"""TIFF: new strips under the file's own tags."""

import io
from typing import Any

from PIL import ExifTags, Image, TiffImagePlugin

from hf_dwm.data.codecs.modes import perturb_image
from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.codecs.validation import is_equal_metadata
from hf_dwm.data.images import (
    UnusableImageError,
    encode_image,
    get_orientation,
    transpose_to_stored,
)

LOSSY_COMPRESSIONS = ("jpeg", "tiff_jpeg", "webp")
# These locate the pixels. Pillow writes strips, also for a tiled file.
STORAGE_TAGS = (
    TiffImagePlugin.STRIPOFFSETS,
    TiffImagePlugin.STRIPBYTECOUNTS,
    TiffImagePlugin.TILEWIDTH,
    TiffImagePlugin.TILELENGTH,
    TiffImagePlugin.TILEOFFSETS,
    TiffImagePlugin.TILEBYTECOUNTS,
)
SUBDIRECTORY_TAGS = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo)


def encode_tiff(data: bytes, image: Image.Image, change: StripedChange) -> bytes:
    """Return the TIFF file `data` with `change` added."""
    header = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
    # Loading a TIFF makes its pixels upright, and removes the orientation tag from the image.
    changed = transpose_to_stored(perturb_image(image, change), get_orientation(header))
    tags = _read_tags(header)
    result = encode_image(changed, "TIFF", tiffinfo=tags, compression=image.info["compression"])
    written = _read_tags(TiffImagePlugin.TiffImageFile(io.BytesIO(result)))
    for tag, value in tags.items():
        if not is_equal_metadata(value, written.get(tag)):
            raise UnusableImageError(f"metadata not preserved (TIFF tag {tag})")
    return result


def _read_tags(header: TiffImagePlugin.TiffImageFile) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Return the tags, with the content of each subdirectory in place of its offset."""
    tags = header.tag_v2
    exif = header.getexif()
    for tag in STORAGE_TAGS:
        tags.pop(tag, None)
    for tag in (TiffImagePlugin.FILLORDER, TiffImagePlugin.PLANAR_CONFIGURATION):
        if tag in tags:
            tags[tag] = 1  # Pillow writes interleaved samples, most significant bit first.
    if set(tags.get(TiffImagePlugin.SAMPLEFORMAT, ())) == {1}:
        del tags[TiffImagePlugin.SAMPLEFORMAT]  # The default, which Pillow can't write for RGB.
    for tag, value in list(tags.items()):
        if isinstance(value, str) and not value.isascii():  # Pillow would write question marks.
            tags[tag] = value.encode("latin-1")
    for tag in SUBDIRECTORY_TAGS:
        if tag in tags:
            subdirectory: dict[int, Any] = exif.get_ifd(tag)
            if ExifTags.IFD.Interop in subdirectory:
                subdirectory[ExifTags.IFD.Interop] = exif.get_ifd(ExifTags.IFD.Interop)
            tags[tag] = subdirectory
    return tags
