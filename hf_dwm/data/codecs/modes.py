"""Adding an RGB change to an image in the image's own color mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hf_dwm.data.codecs.strips import StripedChange
from hf_dwm.data.images import LUMA, Perturbation, UnusableImageError

Samples = NDArray[Any]  # Height, width, channels.
ColorKey = int | tuple[int, ...] | None  # The one color that is transparent.
StripFunction = Callable[[Samples, Perturbation], Samples]

PALETTE_CHANGE_FRACTIONS = (0.5, 0.75, 1)


def perturb_samples(
    samples: Samples, change: Perturbation, peak: int = 255, color_key: ColorKey = None
) -> Samples:
    """Return gray, gray and alpha, RGB or RGBA `samples` plus `change`, with equal transparency.

    Args:
        samples: Values from 0 to `peak`.
        change: In 8-bit levels. Gray samples get its luma.
        peak: The value of white.
        color_key: Pixels of this color keep it, and no other pixel gets it.
    """
    color_count = 3 if samples.shape[2] >= 3 else 1
    if color_count < change.shape[2]:
        change = (change @ LUMA)[:, :, None]
    elif color_count > change.shape[2]:
        change = change.repeat(color_count, 2)  # Faster than broadcasting over so short an axis.
    levels = samples[:, :, :color_count].astype(np.promote_types(samples.dtype, np.float32))
    levels += change if peak == 255 else change * (peak / 255)
    np.rint(levels, levels).clip(0, peak, levels)
    result = levels.astype(samples.dtype)
    if color_count < samples.shape[2]:
        result = np.concatenate([result, samples[:, :, color_count:]], 2, dtype=samples.dtype)
    elif color_key is not None:
        is_keyed = (samples == color_key).all(2) | (result == color_key).all(2)
        result[is_keyed] = samples[is_keyed]
    return result


def perturb_image(
    image: Image.Image, change: StripedChange, perturb_strip: StripFunction | None = None
) -> Image.Image:
    """Return a new image with the mode and palette of `image`, and with `change` added.

    Raises:
        UnusableImageError: The mode has no levels for a small change, such as 1-bit.
    """
    perturb_strip = perturb_strip or _select_strip_function(image, change)
    result = Image.new(image.mode, image.size, None)
    for strip in change:
        samples = perturb_strip(np.atleast_3d(np.asarray(strip.crop_image(image))), strip.change)
        size = (samples.shape[1], samples.shape[0])
        strip.paste_image(Image.frombytes(image.mode, size, samples.tobytes()), result)
    if image.mode == "P" and image.palette:
        result.putpalette(image.getpalette(image.palette.mode) or [], image.palette.mode)
    return result


def _select_strip_function(image: Image.Image, change: StripedChange) -> StripFunction:
    color_key = image.info.get("transparency")
    if image.mode in ("L", "LA", "RGB", "RGBA"):
        return partial(perturb_samples, color_key=color_key)
    if image.mode == "CMYK":  # CMYK is subtractive, so the sign is inverted.
        return lambda samples, strip_change: perturb_samples(samples, -strip_change)
    if image.mode == "P":
        return _PaletteQuantizer(image, change.budget).perturb_indices
    if image.mode.startswith("I;16") or (image.mode == "I" and _fits_16_bits(image)):
        return partial(perturb_samples, peak=65535, color_key=color_key)
    raise UnusableImageError(f"unsupported mode ({image.mode})")


def _fits_16_bits(image: Image.Image) -> bool:
    minimum, maximum = np.array(image.getextrema())
    return bool(minimum >= 0 and maximum <= 65535)


class _PaletteQuantizer:
    """Moves pixels among the palette entries that the image uses."""

    def __init__(self, image: Image.Image, budget: float) -> None:
        from scipy.spatial import KDTree  # Half a second to import, and palettes are rare.

        all_entries = image.crop((0, 0, 256, 1))  # Has the image's palette and transparency.
        all_entries.frombytes(bytes(range(256)))
        self.colors = np.asarray(all_entries.convert("RGBA"))[0].astype(np.float32)
        self.used_indices = np.flatnonzero(image.histogram()).astype(np.uint8)
        self.tree = KDTree(self.colors[self.used_indices])
        self.budget = budget

    def perturb_indices(self, indices: Samples, change: Perturbation) -> Samples:
        """Use a fraction of `change` where the nearest entry is over budget or has other alpha."""
        result = indices[:, :, 0]
        colors = self.colors[result]
        for fraction in PALETTE_CHANGE_FRACTIONS:
            targets = perturb_samples(colors, fraction * change)
            nearest = self.used_indices[self.tree.query(targets)[1]]
            distances = np.abs(self.colors[nearest] - colors)
            is_allowed = (distances.max(2) <= self.budget) & (distances[:, :, 3] == 0)
            result = np.where(is_allowed, nearest, result)
        return result
