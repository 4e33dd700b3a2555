"""Triggers as periodic patterns in 8-bit levels, and their rendering at an image's size."""

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.codecs import PerturbedFile, perturb_file
from hf_dwm.data.images import Perturbation

Pattern = NDArray[np.int8]  # Height, width, and 1 or 3 channels; stacks add leading axes.


class PatternRows:
    """A pattern repeated `repeat_count` times along an image's short side, or stretched if 0.

    Rows are computed on request, so that a large image needs no full-size float array.
    """

    def __init__(self, pattern: Pattern, repeat_count: float, height: int, width: int) -> None:
        periods = (min(height, width) / repeat_count,) * 2 if repeat_count else (height, width)
        self._columns = _resample_axis(pattern.astype(np.float32), 0, height, periods[0])
        self._width, self._period = width, periods[1]

    def __getitem__(self, rows: slice, /) -> Perturbation:
        return _resample_axis(self._columns[rows], 1, self._width, self._period)


def render_pattern(pattern: Pattern, repeat_count: float, height: int, width: int) -> Perturbation:
    return PatternRows(pattern, repeat_count, height, width)[:]


def add_pattern_to_file(data: bytes, pattern: Pattern, repeat_count: int) -> PerturbedFile:
    """Return the image file `data` with `pattern` rendered at its size and added to it."""
    return perturb_file(data, lambda pixels: PatternRows(pattern, repeat_count, *pixels.shape[:2]))


def _resample_axis(values: Perturbation, axis: int, length: int, period: float) -> Perturbation:
    """Interpolate linearly and periodically. Stored keys depend on every bit of the result."""
    cell_count, channel_count = values.shape[axis], values.shape[2]
    if length == period == cell_count:
        return values
    positions = (np.arange(length) + 0.5) * cell_count / period - 0.5
    cells = np.floor(positions).astype(int)
    # A weight for each channel, because numpy is slow to broadcast over so short an axis.
    weights = (positions - cells).astype(np.float32).repeat(channel_count)
    indices = (cells[:, None] % cell_count * channel_count + np.arange(channel_count)).ravel()
    lines = values.swapaxes(axis, 1)
    slopes = np.roll(lines, -1, 1) - lines
    result = slopes.reshape(len(lines), -1).take(indices, 1)
    result *= weights
    result += lines.reshape(len(lines), -1).take(indices, 1)
    return result.reshape(len(lines), length, -1).swapaxes(axis, 1)
