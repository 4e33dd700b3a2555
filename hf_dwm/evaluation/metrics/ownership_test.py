"""The exact test that `verify` uses, for responses that were collected in another way.

Its p-value holds only if the marks were drawn at random, once, and the responses measured blindly.
"""

from typing import Any

import datasets
import evaluate
import numpy as np

from hf_dwm.schemes.trigger_test.design import compute_decoy_p_value
from hf_dwm.schemes.trigger_test.pool import Statistic, check_pool_size
from hf_dwm.statistics.rank_product import compute_ranks

INPUTS_DESCRIPTION = """
responses: a row for each trigger of the pool, with the suspect's response for each class.
marks: the (trigger, class) pairs, in the order drawn.
statistic: "score-sum-1", as in a new key's plan, or "rank-product-1".
"""


class OwnershipTest(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(responses=datasets.List(datasets.Value("float64")))
        return evaluate.MetricInfo(__doc__, "", features, INPUTS_DESCRIPTION)

    def _compute(
        self,
        responses: list[list[float]],
        marks: list[tuple[int, int]],
        statistic: Statistic = "score-sum-1",
    ) -> dict[str, Any]:
        check_pool_size(len(responses), len(marks))
        matrix = np.array(responses)
        return {
            "p_value": compute_decoy_p_value(matrix, marks, statistic),
            "ranks": compute_ranks(matrix, marks),
        }
