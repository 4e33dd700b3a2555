"""One small image file for each format and coding option that marking supports."""

import io
import struct

import numpy as np
import png
from PIL import ExifTags, Image, ImageChops, ImageCms, PngImagePlugin

from tests.support.data import encode_test_image as encode
from tests.support.data import make_synthetic_image

PHOTO = make_synthetic_image(0, np.random.default_rng(0), (96, 64))
GRAY = PHOTO.convert("L")
GRAY_16 = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
TRANSLUCENT = Image.merge("RGBA", (*PHOTO.split(), Image.linear_gradient("L").resize(PHOTO.size)))
SEPIA = GRAY.copy()
SEPIA.putpalette(bytes(np.uint8(np.arange(256)[:, None] * [1, 0.95, 0.85])))
PREVIEW = PHOTO.resize((24, 16))
MEDIAN_LEVEL = int(np.median(GRAY))
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"/>'
PNG_TEXT = PngImagePlugin.PngInfo()
PNG_TEXT.add_text("Author", "someone")


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Make] = "Maker"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.LensModel] = "Lens"
    return exif.tobytes()


def encode_with_pypng(samples, **options):
    samples = np.atleast_3d(samples).astype(int)
    height, width, channel_count = samples.shape
    if "palette" not in options:
        options |= {"greyscale": channel_count < 3, "alpha": channel_count in (2, 4)}
    buffer = io.BytesIO()
    png.Writer(width, height, **options).write(buffer, samples.reshape(height, -1).tolist())
    return buffer.getvalue()


def encode_ycck_jpeg():
    ycbcr = ImageChops.invert(PHOTO.convert("YCbCr"))
    stored = Image.merge("CMYK", (*ycbcr.split(), Image.new("L", PHOTO.size)))
    data = bytearray(encode(stored, "JPEG", quality=90))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


def move_icc_profile_after_frame(data):
    start, end, scan = (data.index(bytes([0xFF, marker])) for marker in (0xE2, 0xDB, 0xDA))
    return data[:start] + data[end:scan] + data[start:end] + data[scan:]


def encode_top_down_bmp():
    data = bytearray(encode(TRANSLUCENT, "BMP"))
    struct.pack_into("<i", data, 22, -PHOTO.height)
    return bytes(data)


LOSSY_FILES = {
    "jpeg": encode(PHOTO, "JPEG", quality=83, icc_profile=ICC_PROFILE, comment="a", dpi=(300, 300)),
    "jpeg 4:4:4": encode(PHOTO, "JPEG", quality=95, subsampling=0, optimize=True),
    "jpeg 4:2:2 restarts": encode(PHOTO, "JPEG", subsampling=1, restart_marker_blocks=3),
    "jpeg progressive": encode(PHOTO, "JPEG", progressive=True),
    "jpeg gray": encode(GRAY, "JPEG"),
    "jpeg gray 2x2": encode(GRAY, "JPEG", subsampling=2),
    "jpeg cmyk": encode(PHOTO.convert("CMYK"), "JPEG"),
    "jpeg ycck": encode_ycck_jpeg(),
    "jpeg rgb": encode(PHOTO, "JPEG", keep_rgb=True),
    "jpeg late icc": move_icc_profile_after_frame(encode(PHOTO, "JPEG", icc_profile=ICC_PROFILE)),
    "jpeg fill bytes": encode(PHOTO, "JPEG").replace(b"\xff\xc0", b"\xff\xff\xff\xc0", 1),
    **{
        f"jpeg orientation {orientation}": encode(PHOTO, "JPEG", exif=make_exif(orientation))
        for orientation in range(1, 9)
    },
    "mpo": encode(PHOTO, "MPO", save_all=True, append_images=[PREVIEW], exif=make_exif(6)),
    "webp": encode(PHOTO, "WEBP", quality=90, icc_profile=ICC_PROFILE, exif=make_exif(3), xmp=XMP),
    "webp alpha": encode(TRANSLUCENT, "WEBP", quality=90),
    "avif": encode(PHOTO, "AVIF", quality=85, icc_profile=ICC_PROFILE, exif=make_exif(6), xmp=XMP),
    "avif 4:4:4 alpha": encode(TRANSLUCENT, "AVIF", quality=85, subsampling="4:4:4"),
    "avif gray": encode(GRAY, "AVIF", quality=85, range="limited"),
    "jpeg 2000 lossy": encode(PHOTO, "JPEG2000", irreversible=True, mct=1, quality_layers=[4]),
    "tiff jpeg": encode(PHOTO, "TIFF", compression="jpeg"),
}
LOSSLESS_FILES = {
    "png": encode(PHOTO, pnginfo=PNG_TEXT, icc_profile=ICC_PROFILE, exif=make_exif(6)),
    "png alpha": encode(TRANSLUCENT),
    "png gray alpha": encode(TRANSLUCENT.convert("LA")),
    "png palette": encode(SEPIA, transparency=MEDIAN_LEVEL),
    "png gray color key": encode(GRAY, transparency=MEDIAN_LEVEL),
    "png rgb color key": encode(GRAY.convert("RGB"), transparency=(MEDIAN_LEVEL,) * 3),
    "png gray 16": encode(GRAY_16),
    "png gray 16 color key": encode(GRAY_16, transparency=257 * MEDIAN_LEVEL),
    "png rgb 16": encode_with_pypng(np.asarray(PHOTO, int) * 257, bitdepth=16),
    "png gray alpha 16": encode_with_pypng(
        np.asarray(TRANSLUCENT.convert("LA"), int) * 257, bitdepth=16
    ),
    "png gray 4": encode_with_pypng(np.asarray(GRAY) // 16, bitdepth=4),
    "png interlaced": encode_with_pypng(PHOTO, interlace=True),
    "png interlaced gray 16": encode_with_pypng(GRAY_16, bitdepth=16, interlace=True),
    "png interlaced palette": encode_with_pypng(
        GRAY, palette=[(level,) * 3 for level in range(256)], interlace=True
    ),
    "png interlaced palette 4": encode_with_pypng(
        np.asarray(GRAY) // 16,
        palette=[(level,) * 3 for level in range(64, 192, 8)],
        bitdepth=4,
        interlace=True,
    ),
    "webp lossless": encode(TRANSLUCENT, "WEBP", lossless=True),
    "tiff": encode(PHOTO, "TIFF", description="scan", dpi=(150, 150)),
    "tiff lzw": encode(PHOTO, "TIFF", compression="tiff_lzw", icc_profile=ICC_PROFILE),
    "tiff lzw non-ascii": encode(
        PHOTO, "TIFF", compression="tiff_lzw", tiffinfo={33432: b"\xa9 someone"}, dpi=(37.79, 37.79)
    ),
    "tiff gray 16": encode(GRAY_16, "TIFF"),
    "tiff palette": encode(SEPIA, "TIFF"),
    **{
        f"tiff orientation {orientation}": encode(PHOTO, "TIFF", exif=make_exif(orientation))
        for orientation in (3, 6, 7)
    },
    "bmp": encode(PHOTO, "BMP", dpi=(200, 200)),
    "bmp palette": encode(SEPIA, "BMP"),
    "bmp top-down 32": encode_top_down_bmp(),
    "ppm": encode(PHOTO, "PPM").replace(b"P6\n", b"P6\n# scanner\n", 1),
    "pgm 16": encode(GRAY_16, "PPM"),
    "gif": encode(SEPIA, "GIF", comment="a", transparency=MEDIAN_LEVEL),
    "gif gray": encode(GRAY, "GIF", interlace=False, optimize=False),
    "jpeg 2000": encode(TRANSLUCENT, "JPEG2000", comment="a", xmp=XMP, tile_size=(64, 64)),
    "jpeg 2000 codestream 16": encode(GRAY_16, "JPEG2000", no_jp2=True),
    "tga": encode(TRANSLUCENT, "TGA", id_section=b"scan"),
    "tga rle": encode(PHOTO, "TGA", rle=True, orientation=1),
    "pcx": encode(SEPIA, "PCX"),
    "ico": encode(PHOTO, "ICO", sizes=[PHOTO.size]),
    **{name.lower(): encode(PHOTO, name) for name in ("DDS", "DIB", "QOI", "SGI")},
}
IMAGE_FILES = LOSSY_FILES | LOSSLESS_FILES
