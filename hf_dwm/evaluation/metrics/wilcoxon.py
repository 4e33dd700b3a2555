"""The Wilcoxon statistic of Chen et al. (2024), for comparison with their tables.

It is never a verdict. It ranks differences of class numbers and discards matches, so it is
"significant" for most models that were never marked.
"""

import datasets
import evaluate
import numpy as np
from scipy import stats

INPUTS_DESCRIPTION = """
predictions: the class given to each triggered image.
target: the mark's class.
"""


class Wilcoxon(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(predictions=datasets.Value("int64"))
        return evaluate.MetricInfo(__doc__, "", features, INPUTS_DESCRIPTION)

    def _compute(self, predictions: list[int], target: int) -> dict[str, float]:
        differences = np.subtract(predictions, target)
        if not differences.any():  # With matches discarded, nothing is left to rank.
            return {"statistic": 0.0, "nominal_p": 1.0}
        result = stats.wilcoxon(differences)
        return {"statistic": float(result.statistic), "nominal_p": float(result.pvalue)}
