from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from hf_dwm.schemes.sign_test.design import SignResponses
from hf_dwm.statistics.sign_flip import SignTest

WEIGHTS = st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=9).map(np.array)


def enumerate_signs(sign_count):
    return np.array(list(product([-1, 1], repeat=sign_count)), np.int8)


@given(WEIGHTS)
def test_p_value_equals_the_fraction_of_all_signs_with_at_least_that_sum(weights):
    test, all_signs = SignTest.from_weights(weights), enumerate_signs(len(weights))
    sums = all_signs @ test.levels
    assert [test.compute_p_value(signs) for signs in all_signs] == [
        (sums >= observed).mean() for observed in sums
    ]


@given(WEIGHTS.map(lambda weights: weights[:4]), WEIGHTS.map(lambda weights: weights[:5]))
def test_two_parts_and_their_sum_together_keep_every_level(first, second):
    responses = SignResponses.from_weights({"first": first, "second": second}, 1)
    p_values = np.array(
        [
            responses.compute_p_value({"first": signs[: len(first)], "second": signs[len(first) :]})
            for signs in enumerate_signs(len(first) + len(second))
        ]
    )
    assert all((p_values <= level).mean() <= level for level in p_values)


@pytest.mark.parametrize("agreeing_count", [500, 600, 900])
def test_equal_weights_give_the_binomial_tail(agreeing_count):
    signs = np.where(np.arange(1000) < agreeing_count, 1, -1)
    p_value = SignTest.from_weights(np.ones(1000)).compute_p_value(signs)
    assert p_value == pytest.approx(binom.sf(agreeing_count - 1, 1000, 0.5), rel=1e-9, abs=0)


def test_p_value_never_underflows_to_zero():
    assert SignTest.from_weights(np.ones(1200)).compute_p_value(np.ones(1200, np.int8)) == 1e-300


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_non_finite_weight_is_rejected(weight):
    with pytest.raises(ValueError, match="finite"):
        SignTest.from_weights(np.array([1, weight]))
