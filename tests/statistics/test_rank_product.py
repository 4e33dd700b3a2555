import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hf_dwm import InputError
from hf_dwm.statistics.correction import check_alpha_reachable
from hf_dwm.statistics.rank_product import compute_rank_product_p_value, compute_ranks


def enumerate_p_values(responses, columns):
    draws = itertools.permutations(range(len(responses)), len(columns))
    return np.array(
        [
            compute_rank_product_p_value(
                compute_ranks(responses, list(zip(drawn, columns, strict=True))), len(responses)
            )
            for drawn in draws
        ]
    )


@given(
    arrays(float, st.tuples(st.integers(4, 6), st.just(2)), elements=st.sampled_from([0, 0.5, 1])),
    st.lists(st.integers(0, 1), min_size=1, max_size=3),
)
def test_p_values_are_valid_with_ties_and_repeated_classes(responses, columns):
    p_values = enumerate_p_values(responses, columns)
    for alpha in np.unique(p_values):
        assert (p_values <= alpha).mean() <= alpha + 1e-12


@pytest.mark.parametrize("columns", [(0,), (0, 0, 0), (0, 1, 0, 1)])
def test_p_values_are_uniform_without_ties(columns):
    p_values = enumerate_p_values(np.random.default_rng(0).random((7, 2)), columns)
    for alpha in np.unique(p_values):
        assert (p_values <= alpha).mean() == pytest.approx(alpha)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_p_value_matches_enumeration(observed):
    tuples = list(itertools.product(*(range(1, 10 - index) for index in range(len(observed)))))
    expected = sum(math.prod(other) <= math.prod(observed) for other in tuples) / len(tuples)
    assert compute_rank_product_p_value(observed, 9) == pytest.approx(expected)


def test_extreme_ranks_at_the_largest_size():
    assert compute_rank_product_p_value([1] * 10, 64) == 1 / math.perm(64, 10)
    assert compute_rank_product_p_value(range(64, 54, -1), 64) == 1


def test_ties_count_against_the_owner():
    assert compute_ranks(np.ones((5, 1)), [(0, 0), (3, 0)]) == [5, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_responses_are_rejected(value):
    responses = np.zeros((5, 1))
    responses[0] = value
    with pytest.raises(ValueError, match="finite"):
        compute_ranks(responses, [(0, 0)])


def test_unreachable_alpha_is_rejected():
    check_alpha_reachable(0.001, 1e-6, test_count=1000)
    with pytest.raises(InputError, match="out of reach"):
        check_alpha_reachable(0.001, 1e-6, test_count=1001)


@pytest.mark.parametrize("alpha", [0, -1, 0.5, 1, math.nan])
def test_invalid_alpha_is_rejected(alpha):
    with pytest.raises(InputError, match="`alpha` must"):
        check_alpha_reachable(alpha, 1e-9)
