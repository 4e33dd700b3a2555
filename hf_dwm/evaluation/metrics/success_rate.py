"""How often triggered images get the mark's class.

It is no evidence by itself: compare it with the rate of a never-marked model.
"""

import datasets
import evaluate
import numpy as np

from hf_dwm.errors import InputError

INPUTS_DESCRIPTION = """
predictions: the class given to each triggered image.
references: each image's true class. Images of the target class are left out.
target: the mark's class.
"""


class SuccessRate(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        label = datasets.Value("int64")
        features = datasets.Features(predictions=label, references=label)
        return evaluate.MetricInfo(__doc__, "", features, INPUTS_DESCRIPTION)

    def _compute(
        self, predictions: list[int], references: list[int], target: int
    ) -> dict[str, float]:
        outputs = np.array(predictions)[np.array(references) != target]
        if not len(outputs):
            raise InputError("All images are of the target class. Add triggers to other classes.")
        return {"success_rate": float((outputs == target).mean())}
