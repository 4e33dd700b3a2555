"""How far a changed image is from its original."""

import math
from dataclasses import dataclass

import numpy as np

from hf_dwm.data.images import Perturbation, Pixels

IDENTICAL_PSNR = 100.0


@dataclass(frozen=True, eq=False)
class Difference:
    """The signed difference of two images, in 8-bit levels."""

    levels: Perturbation

    @classmethod
    def from_images(cls, before: Pixels, after: Pixels) -> Difference:
        """Return `after - before`."""
        return cls(np.subtract(after, before, dtype=np.float32))

    @property
    def psnr(self) -> float:
        """The peak signal-to-noise ratio in decibels; `IDENTICAL_PSNR` for equal images."""
        return _compute_psnr(_compute_dot_product(self.levels, self.levels) / self.levels.size)

    @property
    def largest_change(self) -> int:
        """The largest absolute change of a sample."""
        return int(compute_max_magnitude(self.levels))

    def compute_strength(self, intended: Perturbation) -> float:
        """Return the fraction of the `intended` change that is present, by projection."""
        totals = DistortionTotals()
        totals.add_strip(self, intended)
        return totals.strength


@dataclass
class DistortionTotals:
    """The measures of a `Difference`, accumulated over the strips of an image."""

    sample_count: int = 0
    energy: float = 0.0  # The sum of squares of the measured change.
    intended_energy: float = 0.0
    correlation: float = 0.0  # The dot product of the measured and the intended change.
    largest_change: int = 0

    def add_strip(self, difference: Difference, intended: Perturbation) -> None:
        """Add the measured and the `intended` change of one strip."""
        levels = difference.levels
        if intended.shape != levels.shape:
            intended = intended.repeat(levels.shape[-1], -1)
        self.sample_count += levels.size
        self.energy += _compute_dot_product(levels, levels)
        self.intended_energy += _compute_dot_product(intended, intended)
        self.correlation += _compute_dot_product(levels, intended)
        self.largest_change = max(self.largest_change, difference.largest_change)

    @property
    def psnr(self) -> float:
        """The peak signal-to-noise ratio in decibels; `IDENTICAL_PSNR` for equal images."""
        return _compute_psnr(self.energy / self.sample_count)

    @property
    def strength(self) -> float:
        """The fraction of the intended change that is present, by projection."""
        return self.correlation / max(self.intended_energy, 1e-9)


def psnr_to_rms(decibels: float) -> float:
    """Return the root mean square, in 8-bit levels, of a change with a PSNR of `decibels`."""
    return float(255 / 10 ** (decibels / 20))


def compute_max_magnitude(values: Perturbation) -> float:
    """Return the largest absolute value, without a temporary array."""
    return float(max(values.max(), -values.min()))


def _compute_psnr(mean_squared_error: float) -> float:
    return 10 * math.log10(255**2 / mean_squared_error) if mean_squared_error else IDENTICAL_PSNR


def _compute_dot_product(first: Perturbation, second: Perturbation) -> float:
    """Sum row by row, because one float32 sum over a large image loses its small terms."""
    row_sums = np.vecdot(first.reshape(len(first), -1), second.reshape(len(second), -1))
    return math.fsum(row_sums.tolist())
