"""Writing a filter's perturbation into an image file, within the image's budget."""

import math
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from hf_dwm.data.codecs import PerturbedFile, perturb_file
from hf_dwm.data.distortion import psnr_to_rms
from hf_dwm.data.images import Perturbation, Pixels, UnusableImageError
from hf_dwm.schemes.filter.perturbation import (
    CANONICAL_SIDE,
    MASK_SIDE,
    Kernel,
    clip_softly,
    compute_direction,
    compute_pixel_limits,
    compute_rms,
    compute_texture_budget,
    reduce_pixels,
)

MIN_BUDGET = 0.4  # In levels. Rounding to 8 bits would erase less.
MIN_GAIN = 0.2
MAX_GAIN = 2.5
MAX_ENCODE_COUNT = 5
MIN_BUDGET_USE = 0.93
TARGET_BUDGET_USE = 0.98
ROUNDING_VARIANCE = 1 / 12


@dataclass(frozen=True)
class _EnlargedPerturbation:
    """Resizes one strip at a time, so that a large photograph needs no full-size float array."""

    values: Perturbation
    height: int
    width: int

    def __getitem__(self, rows: slice) -> Perturbation:
        top, bottom, _ = rows.indices(self.height)
        scale = len(self.values) / self.height
        box = 0, top * scale, self.values.shape[1], min(bottom * scale, len(self.values))
        return _resize_planes(self.values, (self.width, bottom - top), box)


@dataclass
class _GainSearch:
    """The perturbation of one image, at a gain that `mark_file` adjusts."""

    kernel: Kernel
    psnr: float
    gain: float = 1.0
    budget: float = 0.0
    _last_trial: tuple[float, float] | None = None
    _fields: tuple[Perturbation, Perturbation] | None = field(default=None, repr=False)

    def compute_perturbation(self, pixels: Pixels) -> Perturbation | _EnlargedPerturbation:
        direction, limits = self._fields or self._analyze_image(pixels)
        values = clip_softly(self.gain * self.budget * direction, limits)
        if values.shape[:2] == pixels.shape[:2]:
            return values
        return _EnlargedPerturbation(values, *pixels.shape[:2])

    def adjust_gain(self, rms: float) -> bool:
        """Take a secant step toward the budget, in logarithms. Return whether the gain changed."""
        rms, slope = max(rms, 1e-3), 1.0
        if self._last_trial and self._last_trial[0] != self.gain:
            last_gain, last_rms = self._last_trial
            slope = min(max(math.log(rms / last_rms) / math.log(self.gain / last_gain), 0.25), 3)
        self._last_trial = self.gain, rms
        step = (TARGET_BUDGET_USE * self.budget / rms) ** (1 / slope)
        self.gain = round(min(max(self.gain * step, MIN_GAIN), MAX_GAIN), 3)
        return self.gain != self._last_trial[0]

    def _analyze_image(self, pixels: Pixels) -> tuple[Perturbation, Perturbation]:
        reduced = reduce_pixels(pixels, MASK_SIDE)
        canonical = reduce_pixels(reduced, CANONICAL_SIDE)
        self.budget = min(psnr_to_rms(self.psnr), compute_texture_budget(canonical))
        if self.budget < MIN_BUDGET:
            raise UnusableImageError("too little texture")
        direction = compute_direction(canonical, self.kernel)
        if direction.shape[:2] != reduced.shape[:2]:
            direction = _resize_planes(direction, reduced.shape[1::-1])
        limits = compute_pixel_limits(reduced)
        for _ in range(2):  # As for a lossless file, which then needs only one encoding.
            rms = compute_rms(clip_softly(self.gain * self.budget * direction, limits))
            self.adjust_gain(math.sqrt(rms * rms + ROUNDING_VARIANCE))
        self._fields, self._last_trial = (direction, limits), None
        return self._fields


def mark_file(data: bytes, kernel: Kernel, psnr: float) -> PerturbedFile:
    """Return the strongest tried version whose distortion, codec included, is within the budget.

    The budget is `psnr`, or less distortion for an image with little texture.

    Raises:
        UnusableImageError: If the image has too little texture, or no version meets the budget.
    """
    search, best = _GainSearch(kernel, psnr), None
    for _ in range(MAX_ENCODE_COUNT):
        file = perturb_file(data, search.compute_perturbation, uses_stored_planes=True)
        rms = psnr_to_rms(file.difference.psnr)
        if rms <= search.budget and (best is None or file.difference.psnr < best.difference.psnr):
            best = file
        if MIN_BUDGET_USE * search.budget <= rms <= search.budget or not search.adjust_gain(rms):
            break
    if best is None or not best.difference.largest_change:
        raise UnusableImageError("too coarse an encoding")
    return best


def _resize_planes(
    values: Perturbation,
    size: tuple[int, ...],
    box: tuple[float, float, float, float] | None = None,
) -> Perturbation:
    planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in values.transpose(2, 0, 1))
    width, height = size
    resized = (plane.resize((width, height), Image.Resampling.BICUBIC, box) for plane in planes)
    return np.stack(list(map(np.asarray, resized)), 2)
