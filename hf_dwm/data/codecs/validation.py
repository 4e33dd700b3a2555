"""Checking a written file, as decoded, against its original and the intended change."""

import math
from numbers import Real

import numpy as np
from PIL import ExifTags, Image

from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.distortion import Difference, DistortionTotals, compute_max_magnitude
from hf_dwm.data.images import Pixels, UnusableImageError, convert_to_rgb

ROUNDING_TOLERANCE = 1  # In 8-bit levels, beyond the rounded-up budget.
LOSSY_RMS_TOLERANCE = 4.0  # In 8-bit levels.
CODEC_BLOCK_SIDE = 8
# Entries of `Image.info` that are file offsets or decoder state.
VOLATILE_INFO = frozenset(["mp", "mpoffset", "timestamp", "duration", "loop", "background"])


def check_metadata(original: Image.Image, written: Image.Image) -> None:
    """Raise `UnusableImageError` unless the two decoded files have the same properties."""
    for name in ("format", "mode", "size"):
        if getattr(written, name) != getattr(original, name):
            raise UnusableImageError(f"{name} not preserved")
    if original.mode == "P" and written.getpalette(None) != original.getpalette(None):
        raise UnusableImageError("palette not preserved")
    if written.info == original.info:
        return
    for key in (original.info.keys() | written.info.keys()) - VOLATILE_INFO:
        before, after = original.info.get(key), written.info.get(key)
        if is_equal_metadata(before, after):
            continue
        # WebP omits the EXIF prefix, and AVIF moves the orientation out of the block and back.
        if key == "exif" and (
            (before and after and before.endswith(after))
            or is_equal_metadata(_read_exif_tags(original), _read_exif_tags(written))
        ):
            continue
        raise UnusableImageError(f"metadata not preserved ({key})")


def is_equal_metadata(before: object, after: object) -> bool:
    """Compare metadata values. Fractions may be NaN, and libtiff rounds them to float32."""
    if isinstance(before, tuple) and isinstance(after, tuple):
        return len(before) == len(after) and all(map(is_equal_metadata, before, after, strict=True))
    if isinstance(before, dict) and isinstance(after, dict):
        return before.keys() == after.keys() and all(
            is_equal_metadata(value, after[key]) for key, value in before.items()
        )
    if isinstance(before, Real) and isinstance(after, Real) and not isinstance(before, int):
        return bool(np.isclose(float(before), float(after), rtol=1e-6, equal_nan=True))
    return before == after


def check_pixels(
    original: Image.Image,
    original_pixels: Pixels,
    written: Image.Image,
    change: StripedChange,
    is_lossy: bool,
) -> DistortionTotals:
    """Measure the change from `original` to `written`, and check it against the intended one.

    In a lossless file, no sample may change by more than the largest intended change, apart from
    rounding. In a lossy file, requantization can double the change, and the codec can lose detail
    within its blocks, so the root mean square is bounded by the sum of the two.

    Args:
        original: The decoded input.
        original_pixels: Its upright RGB pixels.
        written: The decoded output.
        change: The intended change.
        is_lossy: Whether the codec adds error of its own.

    Raises:
        UnusableImageError: The transparency differs, or the change is over its bound.
    """
    totals = DistortionTotals()
    budget = 0.0
    has_transparency = original.has_transparency_data
    for strip in change:
        after = strip.crop_image(written)
        if has_transparency and _read_alpha(after) != _read_alpha(strip.crop_image(original)):
            raise UnusableImageError("transparency not preserved")
        pixels = np.asarray(convert_to_rgb(after))
        before = original_pixels[strip.rows]
        totals.add_strip(Difference.from_images(before, pixels), strip.change)
        if not is_lossy:
            budget = max(budget, compute_max_magnitude(strip.change))
    if is_lossy:
        rms = math.sqrt(totals.energy / totals.sample_count)
        limit = 2 * math.sqrt(totals.intended_energy / totals.sample_count) + LOSSY_RMS_TOLERANCE
        if rms > limit and rms > limit + _measure_block_detail(original_pixels):
            raise UnusableImageError("codec error over the pixel budget")
    elif totals.largest_change > math.ceil(budget) + ROUNDING_TOLERANCE:
        raise UnusableImageError("change over the pixel budget")
    return totals


def _read_exif_tags(image: Image.Image) -> dict[int, object]:
    exif = image.getexif()
    tags = {ExifTags.Base.Orientation: 1, **exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    return {tag: value for tag, value in tags.items() if tag not in ExifTags.IFD}


def _read_alpha(image: Image.Image) -> bytes:
    if image.mode.startswith("I"):  # `convert` would clip the samples before it applies the key.
        return bytes((np.asarray(image) == image.info["transparency"]).tobytes())
    return (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A").tobytes()


def _measure_block_detail(pixels: Pixels) -> float:
    """Return the root mean square deviation of `pixels` from the means of their blocks."""
    energy = 0.0
    for top in range(0, len(pixels), CODEC_BLOCK_SIDE):
        rows = Image.fromarray(pixels[top : top + CODEC_BLOCK_SIDE])
        means = rows.reduce(CODEC_BLOCK_SIDE).resize(rows.size, Image.Resampling.NEAREST)
        levels = Difference.from_images(np.asarray(means), np.asarray(rows)).levels
        energy += float(np.vdot(levels, levels))
    return math.sqrt(energy / pixels.size)
