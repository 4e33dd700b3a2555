"""The exact randomization test on the ranks of the responses.

If the responses do not depend on the draw, the rank of mark j, with ties broken at random, is
uniform on 1..K-j and independent of the other ranks. Counting ties against the owner only
raises ranks, so the probability of a rank product this small bounds the false-positive rate.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

ResponseMatrix = NDArray[np.float64]  # A row for each trigger, and a column for each class.
MarkIndices = Sequence[tuple[int, int]]  # The (row, column) of each mark, in the order drawn.


def check_marks(responses: ResponseMatrix, marks: MarkIndices) -> None:
    if not np.isfinite(responses).all():
        raise ValueError("Responses must be finite: a NaN would outrank every decoy.")
    if len({trigger for trigger, _ in marks}) < len(marks):
        raise ValueError("Marks must have distinct triggers.")


def compute_ranks(responses: ResponseMatrix, marks: MarkIndices) -> list[int]:
    """Return each mark's rank in its column, among the triggers that no earlier mark has."""
    check_marks(responses, marks)
    is_available = np.ones(len(responses), bool)
    ranks = []
    for trigger, column in marks:
        ranks.append(int((responses[is_available, column] >= responses[trigger, column]).sum()))
        is_available[trigger] = False
    return ranks


def compute_rank_product_p_value(ranks: Sequence[int], candidate_count: int) -> float:
    """Return the fraction of all draws whose rank product is at most that of `ranks`."""
    bounds = tuple(range(candidate_count, candidate_count - len(ranks), -1))
    left_products, left_counts = _enumerate_products(bounds[::2])
    right_products, right_counts = _enumerate_products(bounds[1::2])
    cumulative_counts = np.concatenate([[0], np.cumsum(right_counts)])
    limits = np.searchsorted(right_products, math.prod(ranks) // left_products, side="right")
    return int(left_counts @ cumulative_counts[limits]) / math.prod(bounds)


@lru_cache(maxsize=8)
def _enumerate_products(bounds: tuple[int, ...]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the sorted products of one factor from each 1..bound, and their multiplicities."""
    values = counts = np.ones(1, np.int64)
    for bound in bounds:
        # Both fit 31 bits, and sorting the packed pair is ten times as fast as an argsort.
        pairs = np.sort(np.outer(np.arange(1, bound + 1), values << 32) | counts, axis=None)
        products = pairs >> 32
        starts = np.flatnonzero(np.diff(products, prepend=0))
        values, counts = products[starts], np.add.reduceat(pairs & 0xFFFFFFFF, starts)
    return values, counts
