"""Patterns made of a few plane waves."""

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import LOW_RESOLUTION_SIDE
from hf_dwm.schemes.trigger_test.patterns import Pattern

CHROMA_TO_LUMA_RATIO = 1.5  # Models learn chroma easily, and luma survives JPEG.
MIN_CYCLES = 6.5  # In an image.
MAX_PERIOD = 8  # In pixels.
MIN_PERIOD = 2.4
PATCH_SIDE = 16


def get_frequency_grid(shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Return the (vertical, horizontal) cycles for each cell of a map with zero at its center."""
    return np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) // 2


def get_half_plane_mask(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Select one of each pair of opposite frequencies, which are the same wave in a real image."""
    vertical, horizontal = np.moveaxis(get_frequency_grid(shape), -1, 0)
    return (vertical > 0) | ((vertical == 0) & (horizontal > 0))


def get_learnable_mask(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Select frequencies above those of image content, and low enough to survive resizing.

    In a large image they are also periodic in a transformer's patches.
    """
    cycles, sides = get_frequency_grid(shape), np.array(shape)
    cycles_per_pixel = np.linalg.norm(cycles / sides, axis=2)
    min_frequency = min(max(MIN_CYCLES / min(shape), 1 / MAX_PERIOD), 1 / (2 * MIN_PERIOD))
    steps = np.where(
        (sides > LOW_RESOLUTION_SIDE) & (sides % PATCH_SIDE == 0), sides // PATCH_SIDE, 1
    )
    return (
        (cycles_per_pixel >= min_frequency)
        & (cycles_per_pixel <= 1 / MIN_PERIOD)
        & (cycles % steps == 0).all(2)
    )


def generate_wave_patterns(
    band: NDArray[np.bool_],
    pattern_count: int,
    wave_count: int,
    channel_count: int,
    rms: float,
    rng: np.random.Generator,
) -> Pattern:
    """Return patterns of `wave_count` frequencies (0 for all), with an RMS of at most `rms`.

    Patterns are symmetric under a horizontal flip.
    """
    frequencies = get_frequency_grid(band.shape)[band & get_half_plane_mask(band.shape)]
    wave_count = min(wave_count or len(frequencies), len(frequencies))
    patterns = np.empty((pattern_count, *band.shape, channel_count), np.int8)
    for pattern in patterns:
        vertical, horizontal = rng.choice(frequencies, wave_count, replace=False).T
        chroma = rng.standard_normal((wave_count, channel_count))
        chroma -= chroma.mean(1, keepdims=True)
        chroma *= CHROMA_TO_LUMA_RATIO / np.sqrt((chroma**2).mean(1, keepdims=True)).clip(1e-9)
        spectrum = np.zeros(pattern.shape, np.complex64)
        spectrum[vertical, horizontal] = (1 + chroma) * np.exp(
            2j * np.pi * rng.random((wave_count, 1))
        )
        values = np.fft.ifft2(spectrum, axes=(0, 1)).real
        values = values + values[:, ::-1]
        values *= rms / np.sqrt((values**2).mean())
        while ((levels := np.rint(values).clip(-127, 127)) ** 2).mean() > rms**2:
            values *= 0.995
        pattern[:] = levels
    return patterns
