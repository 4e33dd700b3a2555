"""The exact sign-flip test.

If the weights do not depend on the draw, each sign is an independent fair coin. p is the
probability that random signs give a weighted sum at least as large as the drawn ones, so ties
count against the owner. The weights are rounded to integers first, without the signs, and the
distribution of the sum is then a finite convolution. Stored reports depend on this arithmetic.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Signs = NDArray[np.int8]
Weights = NDArray[np.float64]

MAX_LEVEL = 64
MAX_SIGN_COUNT = 8192
MIN_P_VALUE = 1e-300  # Smaller tails underflow, and a larger p is always valid.


@dataclass(frozen=True, eq=False)
class SignTest:
    """The null distribution of one vector of weights, which serves any number of draws."""

    levels: NDArray[np.int64]

    @classmethod
    def from_weights(cls, weights: Weights) -> SignTest:
        if not np.isfinite(weights).all():
            raise ValueError("Weights must be finite.")
        if weights.ndim != 1 or len(weights) > MAX_SIGN_COUNT:
            raise ValueError(f"Weights must be a vector of at most {MAX_SIGN_COUNT} values.")
        largest = np.abs(weights).max(initial=0)
        return cls(np.rint(MAX_LEVEL * (weights / (largest or 1))).astype(np.int64))

    def compute_p_value(self, signs: Signs) -> float:
        if signs.shape != self.levels.shape or (np.abs(signs) != 1).any():
            raise ValueError("There must be one sign of -1 or 1 for each weight.")
        agreeing_sum = int(np.abs(self.levels)[self.levels * signs > 0].sum())
        return float(np.clip(self._tail_probabilities[agreeing_sum], MIN_P_VALUE, 1))

    def compute_agreement(self, signs: Signs) -> float:
        """Return the fraction of the absolute weight that has the drawn sign; 0.5 is chance."""
        total = np.abs(self.levels).sum()
        return float(0.5 + self.levels @ signs / (2 * total)) if total else 0.5

    @cached_property
    def _tail_probabilities(self) -> NDArray[np.float64]:
        """P(S >= s), where S adds each magnitude with probability 1/2."""
        magnitudes = np.sort(np.abs(self.levels[self.levels != 0])).tolist()
        probabilities, end = np.zeros(sum(magnitudes) + 1), 1
        probabilities[0] = 1
        for magnitude in magnitudes:
            probabilities[:end] /= 2
            probabilities[magnitude : end + magnitude] += probabilities[:end].copy()
            end += magnitude
        return probabilities[::-1].cumsum()[::-1]


def compute_min_sign_p_value(sign_count: int) -> float:
    return max(0.5**sign_count, MIN_P_VALUE)
