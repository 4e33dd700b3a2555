"""Adjusting each trigger to the carriers' codec, before the draw."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np
from scipy import ndimage

from hf_dwm.errors import InputError
from hf_dwm.schemes.trigger_test.patterns import Pattern, add_pattern_to_file

logger = logging.getLogger(__name__)

# Strength is the fraction of a trigger that remains after clipping, palette and codec.
MIN_STRENGTH = 0.2
TARGET_STRENGTH = 0.3
MIN_STRENGTH_GAIN = 0.05
# Repairs, least invasive first: a Gaussian's sigma in cells, and whether to convert to gray.
REPAIRS = ((0.6, False), (0.9, False), (0, True), (0.6, True), (0.9, True), (1.4, True))
FILES_PER_TRIGGER = 16
PSNR_MARGIN = 0.15
MIN_SCALE = 0.5


@dataclass(frozen=True)
class PsnrTarget:
    value: float
    is_explicit: bool  # Then missing it is an error, and otherwise a warning.


@dataclass(frozen=True)
class MeasuredTrigger:
    pattern: Pattern
    strength: float
    psnr: float


def calibrate_triggers(
    triggers: Pattern,
    file_count: int,
    read_file: Callable[[int], bytes],
    repeat_count: int,
    psnr: PsnrTarget | None,
) -> Pattern:
    """Return the pool with every trigger strong enough, and within `psnr`, in written files.

    Raises:
        InputError: If the files can't preserve a trigger, or reach an explicit `psnr`.
    """
    results = []
    stride = max(file_count // FILES_PER_TRIGGER, 1)
    for index, trigger in enumerate(triggers):
        files = list(map(read_file, range(index % stride, file_count, stride)))
        measure = partial(_measure_trigger, files, repeat_count)
        results.append(_calibrate_trigger(trigger, measure, psnr.value if psnr else -np.inf))
    if (strength := min(result.strength for result in results)) < MIN_STRENGTH:
        raise InputError(
            f"The files preserve only {strength:.0%} of a trigger, and {MIN_STRENGTH:.0%} "
            "is needed. Lower `psnr`, raise `budget`, or store the images at a higher quality."
        )
    if psnr and (reached := fmean(result.psnr for result in results)) < psnr.value:
        message = f"Re-encoding these files limits their PSNR to {reached:.1f} dB"
        if psnr.is_explicit:
            raise InputError(f"{message}, below psnr={psnr.value:g}. Lower `psnr`, or use PNG.")
        logger.warning("%s. For %g dB, convert them to PNG.", message, psnr.value)
    return np.stack([result.pattern for result in results])


def _calibrate_trigger(
    trigger: Pattern, measure: Callable[[Pattern], MeasuredTrigger], min_psnr: float
) -> MeasuredTrigger:
    """Lossy codecs quantize high frequencies and chroma most, so a weak trigger gets less."""
    best = _scale_to_psnr(trigger, measure, min_psnr)
    for sigma, is_gray in REPAIRS:
        if best.strength >= TARGET_STRENGTH:
            break
        repaired = _scale_to_psnr(_repair_trigger(trigger, sigma, is_gray), measure, min_psnr)
        if repaired.strength >= best.strength + MIN_STRENGTH_GAIN:
            best = repaired
    return best


def _scale_to_psnr(
    trigger: Pattern, measure: Callable[[Pattern], MeasuredTrigger], min_psnr: float
) -> MeasuredTrigger:
    """Scale down until the written files reach `min_psnr`: a lossy codec adds its own error."""
    scale, result = 1.0, measure(trigger)
    while (deficit := min_psnr + PSNR_MARGIN - result.psnr) > 0 and scale > MIN_SCALE:
        scale = max(scale * min(10 ** (-deficit / 20), 0.99), MIN_SCALE)
        result = measure(np.rint(trigger * scale).astype(np.int8))
    return result


def _repair_trigger(trigger: Pattern, sigma: float, is_gray: bool) -> Pattern:
    """Keep the trigger's norm, as far as its largest absolute value allows."""
    values = trigger.astype(np.float32)
    smoothed = ndimage.gaussian_filter(values, sigma, mode="wrap", axes=(0, 1))
    if is_gray:  # The first principal component, since the luma of a weak trigger may be 0.
        color_axis = np.linalg.svd(smoothed.reshape(-1, values.shape[2]), full_matrices=False).Vh[0]
        smoothed = (smoothed @ color_axis)[..., None].repeat(values.shape[2], 2)
    smoothed *= np.linalg.norm(values) / max(np.linalg.norm(smoothed), 1e-6)
    limit = np.abs(values).max()
    pattern: Pattern = np.rint(smoothed).clip(-limit, limit).astype(np.int8)
    return pattern


def _measure_trigger(files: list[bytes], repeat_count: int, trigger: Pattern) -> MeasuredTrigger:
    marked_files = (add_pattern_to_file(data, trigger, repeat_count) for data in files)
    strength, psnr = np.mean([(file.strength, file.difference.psnr) for file in marked_files], 0)
    return MeasuredTrigger(trigger, float(strength), float(psnr))
