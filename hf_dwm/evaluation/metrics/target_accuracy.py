"""Accuracy on untriggered images: overall, and on the classes that carry marks."""

import datasets
import evaluate
import numpy as np

from hf_dwm.errors import InputError

INPUTS_DESCRIPTION = """
predictions: the class given to each image.
references: each image's true class.
targets: the classes that carry marks.
"""


class TargetAccuracy(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        label = datasets.Value("int64")
        features = datasets.Features(predictions=label, references=label)
        return evaluate.MetricInfo(__doc__, "", features, INPUTS_DESCRIPTION)

    def _compute(
        self, predictions: list[int], references: list[int], targets: list[int]
    ) -> dict[str, float]:
        is_correct, is_target = np.equal(predictions, references), np.isin(references, targets)
        if not is_target.any():
            raise InputError("No image is of a target class. Include some that are.")
        return {
            "accuracy": float(is_correct.mean()),
            "target_accuracy": float(is_correct[is_target].mean()),
        }
