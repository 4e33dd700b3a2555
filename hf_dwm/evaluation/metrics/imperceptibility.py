"""PSNR, SSIM, the L-infinity distance and, on request, LPIPS between images and their originals."""

import datasets
import evaluate
import numpy as np

from hf_dwm.evaluation.visibility import measure_visibility

INPUTS_DESCRIPTION = """
predictions: marked images, as 8-bit arrays of height, width and RGB.
references: their originals.
lpips: whether to add LPIPS, which needs the lpips extra and downloads VGG-16 once.
"""

ImageRows = list[list[list[int]]]


class Imperceptibility(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        image = datasets.List(datasets.List(datasets.List(datasets.Value("uint8"))))
        features = datasets.Features(predictions=image, references=image)
        return evaluate.MetricInfo(__doc__, "", features, INPUTS_DESCRIPTION)

    def _compute(
        self, predictions: list[ImageRows], references: list[ImageRows], lpips: bool = False
    ) -> dict[str, float]:
        originals, marked = (
            [np.array(image, np.uint8) for image in images] for images in (references, predictions)
        )
        return measure_visibility(originals, marked, lpips)
