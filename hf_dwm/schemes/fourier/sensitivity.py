"""Preparing a trained model and its validation images for the heat map."""

import math
from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np
import torch
from PIL import Image

from hf_dwm.data.images import UnusableImageError, decode_image
from hf_dwm.data.rows import Split
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.schemes.fourier.heat_map import (
    HeatMap,
    PerturbationEvaluator,
    compute_heat_map,
    fit_coefficient,
)
from hf_dwm.schemes.fourier.model_inputs import infer_normalization, select_preprocessing
from hf_dwm.schemes.trigger_test.pool import EXTRA_CLASS, MAX_TARGETS
from hf_dwm.schemes.trigger_test.probes import check_probe_count
from hf_dwm.surrogates.sample import DatasetStatistics
from hf_dwm.suspects.local import LocalModel

IMAGE_COUNT = 128
PREPROCESSING_IMAGE_COUNT = 48


class FourierSensitivityAnalyzer:
    """A model, and some of its validation images at its input size, before normalization."""

    def __init__(
        self,
        model: LocalModel,
        split: Split,
        has_known_preprocessing: bool,
        rng: np.random.Generator,
    ) -> None:
        statistics = DatasetStatistics.from_split(split)
        images, names = _read_balanced_images(statistics, rng)
        check_probe_count(len(images), "Give a larger validation split.")
        with reraise_as_input_error(
            "The model can't classify these images", "Give its preprocessing as `processor`."
        ):
            self.classes = _resolve_classes(model, statistics)
            labels = torch.tensor([self.classes.index(name) for name in names])
            preprocess, subset = model.preprocess, slice(PREPROCESSING_IMAGE_COUNT)
            if not has_known_preprocessing:
                preprocess = select_preprocessing(model, images[subset], labels[subset])
            self.mean, self.std = infer_normalization(preprocess, images[0].size)
            mean, std = self.mean.view(-1, 1, 1), self.std.view(-1, 1, 1)
            pixels = (preprocess(images) * std + mean).clamp(0, 1)
            logits = model.compute_logits((pixels - mean) / std)
        _check_output_count(logits.shape[1], self.classes, model.class_names)
        self.evaluator = PerturbationEvaluator(
            lambda batch: model.compute_logits((batch - mean) / std), pixels, labels, rng
        )
        self.is_correct = (logits.argmax(1) == labels).numpy()
        self.accuracy = float(self.is_correct.mean())
        self.chance_accuracy = float(labels.bincount().max()) / len(labels)
        standard_error = math.sqrt(self.chance_accuracy * (1 - self.chance_accuracy) / len(labels))
        if self.accuracy <= self.chance_accuracy + 3 * standard_error:
            raise InputError(
                f"The model's accuracy on this data is at chance ({self.accuracy:.0%}), so its "
                "heat map would be noise. Train it first, without a watermark, and check that the "
                "labels and `processor` are those that it was trained with."
            )

    def fit_coefficient(self) -> float:
        return fit_coefficient(self.evaluator, 1 - self.accuracy, 1 - self.chance_accuracy)

    def compute_heat_map(
        self, coefficient: float | None = None, threshold: float | None = None
    ) -> HeatMap:
        coefficient = coefficient or self.fit_coefficient()
        return compute_heat_map(self.evaluator, coefficient, threshold, 1 - self.accuracy)


def _read_balanced_images(
    statistics: DatasetStatistics, rng: np.random.Generator
) -> tuple[list[Image.Image], list[str]]:
    """Return images of up to `MAX_TARGETS` random classes, interleaved, and their class names."""
    labels = rng.permutation(list(statistics.class_counts))[:MAX_TARGETS].tolist()
    images_per_class = math.ceil(IMAGE_COUNT / len(labels))
    pairs_by_class: dict[str, list[tuple[Image.Image, str]]] = {
        statistics.classes[label]: [] for label in labels
    }
    for row in statistics.split.read():
        if row.label in pairs_by_class and len(pairs_by_class[row.label]) < images_per_class:
            try:
                image = Image.fromarray(decode_image(row.data, 512))
            except UnusableImageError:
                continue
            pairs_by_class[row.label].append((image, row.label))
            if all(len(pairs) == images_per_class for pairs in pairs_by_class.values()):
                break
    pairs = list(filter(None, chain.from_iterable(zip_longest(*pairs_by_class.values()))))
    return [image for image, _ in pairs], [name for _, name in pairs]


def _resolve_classes(model: LocalModel, statistics: DatasetStatistics) -> tuple[str, ...]:
    """Return the classes in the order of the model's outputs. The split may lack some of them."""
    model_names, classes = model.class_names or (), statistics.classes
    if set(classes) <= set(model_names):
        return tuple(name for name in model_names if name != EXTRA_CLASS or name in classes)
    if not statistics.split.declared_classes and all(name.isdecimal() for name in classes):
        return tuple(map(str, range(max(int(classes[-1]) + 1, len(model_names)))))
    return classes


def _check_output_count(
    output_count: int, classes: Sequence[str], model_names: Sequence[str] | None
) -> None:
    has_extra_class = (
        model_names is not None and model_names[-1] == EXTRA_CLASS and EXTRA_CLASS not in classes
    )
    if output_count - has_extra_class != len(classes):
        raise InputError(
            f"The model has {output_count} outputs, and the data has {len(classes)} classes. "
            "Train the model on this data first, without a watermark."
        )
