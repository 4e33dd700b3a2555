"""The triggers, probe images and plan of a decoy test, and the queries that follow from them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hf_dwm.data.images import Pixels, add_perturbation
from hf_dwm.errors import InputError
from hf_dwm.schemes.trigger_test.patterns import Pattern, render_pattern
from hf_dwm.scoring.transcript import QueryTable
from hf_dwm.serialization.records import require_condition
from hf_dwm.statistics.score_sum import count_assignments

MAX_CANDIDATES = 256
MAX_MARKS = 10
MAX_TARGETS = 16
EXTRA_CLASS = "watermark"
OTHER_CARRIERS_WEIGHT = 0.25

Statistic = Literal["rank-product-1", "score-sum-1", "carrier-sum-1"]


class Mark(NamedTuple):
    trigger: int
    label: int
    index_in_class: int  # The number of earlier marks with the same class.


@dataclass(frozen=True)
class QueryPlan:
    mark_count: int
    amplitudes: tuple[float, ...]  # One for each base image.
    contrast: float = 1.0  # The contrast that a base image keeps under a trigger.
    zoom: float = 1.0  # The size of a tile, relative to its size on carriers.
    statistic: Statistic = "score-sum-1"
    interim_image_count: int = 0  # The base images that the interim analysis uses.

    def compute_min_p_value(self, candidate_count: int, target_count: int) -> float:
        if self.statistic == "rank-product-1":
            return 1 / math.perm(candidate_count, self.mark_count)
        return 1 / count_assignments(candidate_count, self.mark_count, target_count)


@dataclass(frozen=True, eq=False, repr=False)
class TriggerPool:
    """Stored keys depend on every pixel of its queries."""

    classes: tuple[str, ...]
    targets: tuple[int, ...]  # The classes that marks can have; `len(classes)` is the extra class.
    repeat_count: int  # Tiles along an image's short side; 0 stretches one over the image.
    plan: QueryPlan
    triggers: Pattern
    probes: Pixels
    probe_labels: NDArray[np.int32]  # -1 where the class is unknown.
    # The probability of each target under each trigger, in the owner's never-marked surrogate.
    baseline: NDArray[np.float32] | None = None
    # With the statistic "carrier-sum-1", triggers are added to unmarked carriers, not to probes.
    carrier_images: Pixels | None = None
    carrier_labels: NDArray[np.int32] | None = None

    def __post_init__(self) -> None:
        triggers, probes, labels, plan = self.triggers, self.probes, self.probe_labels, self.plan
        images, image_labels = self.base_images
        image_count, class_count = len(plan.amplitudes), len(self.classes)
        require_condition(triggers.ndim == probes.ndim == 4, "stacks of triggers and probes")
        for condition, expected in (
            (len(set(self.targets)) == len(self.targets), "distinct targets"),
            (0 <= min(self.targets) <= max(self.targets) <= class_count, "known targets"),
            (plan.interim_image_count < image_count, "an interim analysis before the final one"),
            (triggers.dtype == np.int8 and triggers.size > 0, "int8 triggers"),
            (triggers.shape[3] in (1, 3), "gray or RGB triggers"),
            (probes.dtype == np.uint8 and probes.shape[3] == 3 and probes.size > 0, "RGB probes"),
            (labels.dtype == np.int32 and labels.shape == probes.shape[:1], "probe labels"),
            (-1 <= labels.min() <= labels.max() < class_count, "known probe labels"),
            (self.queries_carriers == (images is self.carrier_images), "the plan's base images"),
            (images.dtype == np.uint8 and image_labels.dtype == np.int32, "8-bit base images"),
            (images.shape == (image_count, *probes.shape[1:]), "an image for each amplitude"),
            (image_labels.shape == (image_count,), "a label for each base image"),
        ):
            require_condition(condition, expected)
        check_pool_size(len(triggers), plan.mark_count)
        if (baseline := self.baseline) is not None:
            require_condition(baseline.shape == (len(triggers), len(self.targets)), "a baseline")
            require_condition(((baseline >= 0) & (baseline <= 1)).all(), "baseline probabilities")

    @property
    def queries_carriers(self) -> bool:
        return self.plan.statistic == "carrier-sum-1"

    @property
    def has_extra_class(self) -> bool:
        return len(self.classes) in self.targets

    @property
    def base_images(self) -> tuple[Pixels, NDArray[np.int32]]:
        """The images to which each trigger is added, and their classes."""
        if self.carrier_images is not None and self.carrier_labels is not None:
            return self.carrier_images, self.carrier_labels
        image_count = len(self.plan.amplitudes)
        return self.probes[:image_count], self.probe_labels[:image_count]

    @cached_property
    def queries(self) -> QueryTable:
        """Each probe without a trigger, and then each trigger on each base image."""
        probe_count, plan = len(self.probes), self.plan
        triggers, images = np.indices((len(self.triggers), len(plan.amplitudes))).reshape(2, -1)
        return QueryTable(
            image_indices=np.r_[np.arange(probe_count), images],
            perturbation_indices=np.r_[np.full(probe_count, -1), triggers],
            amplitudes=np.r_[np.zeros(probe_count), np.array(plan.amplitudes)[images]],
            labels=np.r_[self.probe_labels, self.base_images[1][images]],
            is_reference=np.r_[np.ones(probe_count, bool), np.zeros(len(images), bool)],
            is_interim=np.r_[
                np.full(probe_count, plan.interim_image_count > 0),
                images < plan.interim_image_count,
            ],
        )

    def get_class_name(self, label: int) -> str:
        return (*self.classes, EXTRA_CLASS)[label]

    def render_queries(self, indices: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
        queries, (height, width) = self.queries, self.probes.shape[1:3]
        images: NDArray[np.floating] = self.base_images[0].astype(np.float32)
        if self.plan.contrast < 1:
            mean_colors = images.mean((1, 2), keepdims=True, dtype=np.float64).round()
            images = mean_colors + self.plan.contrast * (images - mean_colors)
        backgrounds = images.round().astype(np.uint8)
        repeat_count, rendered_trigger = self.repeat_count / self.plan.zoom, None
        for index in indices:
            trigger, image_index = queries.perturbation_indices[index], queries.image_indices[index]
            if trigger < 0:
                pixels = self.probes[image_index]
            else:
                if trigger != rendered_trigger:
                    pattern = render_pattern(self.triggers[trigger], repeat_count, height, width)
                    rendered_trigger = trigger
                amplitude = float(queries.amplitudes[index])
                pixels = add_perturbation(backgrounds[image_index], amplitude * pattern)
            image = Image.fromarray(pixels)
            yield index, image.convert("L") if self.triggers.shape[3] == 1 else image


def get_carrier_weights(is_own_class: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Weight a mark's own carriers most, because a suspect has partly memorized them."""
    return np.where(is_own_class, 1, OTHER_CARRIERS_WEIGHT)


def check_pool_size(candidate_count: int, mark_count: int) -> None:
    """Raise unless the exact test, which enumerates products of half of the ranks, is feasible."""
    if not 1 <= mark_count <= MAX_MARKS or not mark_count < candidate_count <= MAX_CANDIDATES:
        raise InputError(
            f"Can't draw {mark_count} marks from {candidate_count} candidates. Use 1 to "
            f"{MAX_MARKS} marks, and more candidates than marks, at most {MAX_CANDIDATES}."
        )
    if candidate_count ** math.ceil(mark_count / 2) > 2**30:
        raise InputError(
            f"The exact test for {mark_count} marks among {candidate_count} candidates is too "
            "large to compute. Use up to 64 candidates for 10 marks, 181 for 8, or 256 for 6."
        )
