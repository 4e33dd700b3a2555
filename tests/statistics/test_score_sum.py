import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hf_dwm.statistics.score_sum import (
    compute_score_sum_p_value,
    count_assignments,
    quantize_responses,
)

RESPONSES = arrays(
    float, st.tuples(st.integers(5, 6), st.just(3)), elements=st.sampled_from([-1, 0, 0.1, 0.5, 1])
)


@given(RESPONSES, st.lists(st.integers(0, 2), min_size=1, max_size=4))
def test_p_value_matches_enumeration(responses, columns):
    draws = list(itertools.permutations(range(len(responses)), len(columns)))
    totals = quantize_responses(responses)[draws, columns].sum(1)
    p_values = np.array(
        [
            compute_score_sum_p_value(responses, list(zip(drawn, columns, strict=True)))
            for drawn in draws
        ]
    )
    assert p_values == pytest.approx([(totals >= total).mean() for total in totals])
    for alpha in np.unique(p_values):
        assert (p_values <= alpha).mean() <= alpha + 1e-12


@pytest.mark.parametrize(("candidates", "classes"), [(20, 10), (20, 3), (64, 10), (64, 1)])
def test_perfect_marks_reach_the_minimum_p_value(candidates, classes):
    marks = [(trigger, trigger % classes) for trigger in range(10)]
    responses = np.zeros((candidates, classes))
    responses[tuple(zip(*marks, strict=True))] = 1
    assert compute_score_sum_p_value(responses, marks) == 1 / count_assignments(
        candidates, 10, classes
    )
    assert count_assignments(candidates, 10, 10) == math.perm(candidates, 10)


def test_constant_responses_give_no_evidence():
    assert compute_score_sum_p_value(np.full((20, 2), 0.3), [(0, 0), (1, 1)]) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_responses_are_rejected(value):
    with pytest.raises(ValueError, match="finite"):
        compute_score_sum_p_value(np.array([[value], [0], [0]]), [(0, 0)])
