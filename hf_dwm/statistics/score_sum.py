"""The exact randomization test on the sum of the marks' responses.

If the responses do not depend on the draw, every assignment of distinct triggers to the marks'
classes is equally likely. p is the fraction of assignments whose sum is at least the observed
one, so ties count against the owner. Assignments are counted in integers, not sampled.
"""

import math
from collections import Counter
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hf_dwm.statistics.rank_product import MarkIndices, ResponseMatrix, check_marks

MAX_LEVEL = 32


def compute_score_sum_p_value(responses: ResponseMatrix, marks: MarkIndices) -> float:
    check_marks(responses, marks)
    levels = quantize_responses(responses)
    mark_counts = sorted(Counter(column for _, column in marks).items())
    tail_counts = _count_tail_assignments(
        tuple((tuple(levels[:, column].tolist()), count) for column, count in mark_counts)
    )
    return int(tail_counts[sum(levels[index] for index in marks)]) / int(tail_counts[0])


def quantize_responses(responses: ResponseMatrix) -> NDArray[np.int64]:
    """Scale each column to integers from 0 for its minimum to `MAX_LEVEL` for its maximum."""
    shifted = responses - responses.min(0)
    return np.rint(MAX_LEVEL * shifted / shifted.max(0).clip(1e-12)).astype(np.int64)


def count_assignments(candidate_count: int, mark_count: int, class_count: int) -> int:
    """Return the number of draws that a sum distinguishes: order within a class is ignored."""
    mark_counts = Counter(index % class_count for index in range(mark_count)).values()
    return math.perm(candidate_count, mark_count) // math.prod(map(math.factorial, mark_counts))


@lru_cache(maxsize=64)
def _count_tail_assignments(columns: tuple[tuple[tuple[int, ...], int], ...]) -> NDArray[np.int64]:
    """Return the number of assignments with at least each sum. A column is (levels, mark count)."""
    mark_counts = [count for _, count in columns]
    sum_count = MAX_LEVEL * sum(mark_counts) + 1
    # Indexed by each class's marks so far, and their sum. The pool size limit keeps it in 63 bits.
    counts = np.zeros([*(count + 1 for count in mark_counts), sum_count], np.int64)
    counts.flat[0] = 1
    for trigger_levels in zip(*(levels for levels, _ in columns), strict=True):
        previous = counts.copy()
        for axis, level in enumerate(trigger_levels):
            target, source = np.moveaxis(counts, axis, 0), np.moveaxis(previous, axis, 0)
            target[1:, ..., level:] += source[:-1, ..., : sum_count - level]
    tail_counts: NDArray[np.int64] = counts[tuple(mark_counts)][::-1].cumsum()[::-1]
    return tail_counts
