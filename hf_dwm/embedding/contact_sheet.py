"""The private contact sheet: full-size crops of the most visible changes."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from hf_dwm.data.distortion import Difference
from hf_dwm.data.images import compute_bytes_per_pixel, decode_image
from hf_dwm.schemes.base import Perturb
from hf_dwm.utils.filesystem import write_private_image

DISPLAYED_EXAMPLE_COUNT = 6
CROP_SIDE = 320
GAP = 8
CAPTION_HEIGHT = 26
FONT_SIZE = 14
MAX_NAME_LENGTH = 60
BLOCK_SIDE = 16
GAIN = 4
MIN_CONTRAST = 8.0  # The masking of a flat region, in levels times `GAIN`.


class Example(NamedTuple):
    """A row's name, and its file before and after marking."""

    name: str
    original: bytes
    marked: bytes


class _Crop(NamedTuple):
    visibility: float
    caption: str
    images: tuple[Image.Image, ...]


def estimate_visibility(original: bytes, edit: Perturb) -> float:
    """Rank candidates without decoding: a change shows most in a smooth, compressible image."""
    return -edit.file.difference.psnr - 10 * math.log10(compute_bytes_per_pixel(original))


def save_contact_sheet(examples: Iterable[Example], path: Path) -> None:
    """Show the most visible examples: original, marked and amplified difference."""
    crops = sorted(map(_crop_example, examples), key=lambda crop: -crop.visibility)
    crops = crops[:DISPLAYED_EXAMPLE_COUNT]
    height = CAPTION_HEIGHT + sum(CAPTION_HEIGHT + crop.images[0].height + GAP for crop in crops)
    sheet = Image.new("RGB", (GAP + 3 * (CROP_SIDE + GAP), height), "white")
    draw = ImageDraw.Draw(sheet)
    titles = ("Original", "Marked", f"Difference x{GAIN}") if crops else ("No pixel changed.",)
    for column, title in enumerate(titles):
        draw.text((GAP + column * (CROP_SIDE + GAP), GAP), title, "black", font_size=FONT_SIZE)
    top = CAPTION_HEIGHT
    for crop in crops:
        draw.text((GAP, top + GAP), crop.caption, "dimgray", font_size=FONT_SIZE)
        top += CAPTION_HEIGHT
        for column, image in enumerate(crop.images):
            sheet.paste(image, (GAP + column * (CROP_SIDE + GAP), top))
        top += crop.images[0].height + GAP
    write_private_image(sheet, path)


def _crop_example(example: Example) -> _Crop:
    """Crop around the block whose change is largest relative to its own contrast."""
    original, marked = (Image.fromarray(decode_image(data)) for data in example[1:])
    gray = original.convert("L")
    contrast = _average_blocks(ImageChops.difference(gray, gray.filter(ImageFilter.BoxBlur(2))))
    ratios = _average_blocks(ImageChops.difference(original, marked)) / (contrast + MIN_CONTRAST)
    row, column = np.unravel_index(ratios.argmax(), ratios.shape)
    width, height = (min(side, CROP_SIDE) for side in original.size)
    left = int(np.clip((column + 0.5) * BLOCK_SIDE - width / 2, 0, original.width - width))
    top = int(np.clip((row + 0.5) * BLOCK_SIDE - height / 2, 0, original.height - height))
    images = [image.crop((left, top, left + width, top + height)) for image in (original, marked)]
    difference = Difference.from_images(*map(np.asarray, images))
    images.append(Image.fromarray((128 + GAIN * difference.levels).clip(0, 255).astype(np.uint8)))
    scale = CROP_SIDE // max(width, height)
    caption = (
        f"{example.name[-MAX_NAME_LENGTH:]!a}, at ({left}, {top}), scale {scale}:1, "
        f"PSNR {difference.psnr:.1f} dB"
    )
    size = (scale * width, scale * height)
    enlarged = tuple(image.resize(size, Image.Resampling.NEAREST) for image in images)
    return _Crop(float(ratios.max()), caption, enlarged)


def _average_blocks(magnitudes: Image.Image) -> np.ndarray:
    """Amplify first, since `reduce` rounds to 8 bits."""
    blocks = magnitudes.point(lambda level: min(GAIN * level, 255)).reduce(BLOCK_SIDE)
    return np.atleast_3d(np.asarray(blocks, np.float32)).mean(2)
