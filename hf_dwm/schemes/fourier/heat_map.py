"""The Fourier heat map: a model's error rate under each single wave.

The map is symmetric and smooth, and matters only near the threshold. So half of it is measured,
first on a coarse lattice. Further frequencies and images are spent only near the threshold.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.interpolate import griddata
from torch import Tensor

from hf_dwm.schemes.fourier.waves import get_frequency_grid, get_half_plane_mask, get_learnable_mask
from hf_dwm.utils.progress import show_progress

HeatMap = NDArray[np.float32]
Frequencies = NDArray[np.int64]

IMAGES_PER_ROUND = 16
MAX_IMAGES_PER_FREQUENCY = 64
# For each stage: the lattice's intervals along a side, and its budget of forward passes.
STAGES = ((8, 900), (16, 1200), (32, 2400))
SENSITIVE_FRACTION = 2 / 3
TARGET_ERROR_FRACTION = 0.35  # Of the distance from the clean error rate to that of chance.


@dataclass(frozen=True)
class PerturbationEvaluator:
    """A model with its labeled images, which are (image, channel, height, width) from 0 to 1."""

    compute_logits: Callable[[Tensor], Tensor]
    images: Tensor
    labels: Tensor
    rng: np.random.Generator

    @property
    def shape(self) -> tuple[int, int]:
        return self.images.shape[2], self.images.shape[3]

    def compute_errors(
        self, frequencies: Frequencies, rows: NDArray[np.intp], coefficient: float
    ) -> NDArray[np.bool_]:
        """Return whether each row is misclassified under the unit-norm wave of its frequency.

        Each channel's coefficient is uniform within ±`coefficient`, as in the paper.
        """
        height, width = self.shape
        cycles = torch.from_numpy(frequencies).float()
        phases = cycles[:, :1, None] * torch.arange(height)[:, None] / height
        phases = phases + cycles[:, 1:, None] * torch.arange(width) / width
        unit_amplitude = math.sqrt(2 / (height * width))
        waves = torch.cos(2 * math.pi * phases + math.pi / 4)[:, None] * unit_amplitude
        shape = (len(rows), self.images.shape[1], 1, 1)
        weights = torch.from_numpy(self.rng.uniform(-coefficient, coefficient, shape)).float()
        perturbed = (self.images[rows] + weights * waves).clamp_(0, 1)
        return (self.compute_logits(perturbed).argmax(1) != self.labels[rows]).numpy()


def fit_coefficient(
    evaluator: PerturbationEvaluator, clean_error: float, chance_error: float
) -> float:
    """Bisect, on a log scale, between root mean squares of 1 and 128 levels."""
    shape = evaluator.shape
    candidates = get_frequency_grid(shape)[get_half_plane_mask(shape) & get_learnable_mask(shape)]
    frequencies = evaluator.rng.choice(candidates, 96)
    rows = np.arange(len(frequencies)) % len(evaluator.images)
    coefficient_per_level = math.sqrt(3 * math.prod(shape)) / 255
    target_error = clean_error + TARGET_ERROR_FRACTION * (chance_error - clean_error)
    low, high = 0.0, 7.0
    for _ in range(4):
        middle = (low + high) / 2
        errors = evaluator.compute_errors(frequencies, rows, coefficient_per_level * 2**middle)
        low, high = (middle, high) if errors.mean() < target_error else (low, middle)
    return float(coefficient_per_level * 2 ** ((low + high) / 2))


def compute_heat_map(
    evaluator: PerturbationEvaluator,
    coefficient: float,
    threshold: float | None,
    clean_error: float,
) -> HeatMap:
    shape = evaluator.shape
    error_rates: dict[tuple[int, int], float] = {(0, 0): clean_error}
    heat_map: HeatMap | None = None
    for interval_count, forward_budget in STAGES:
        lattice = _create_lattice(shape, interval_count)
        frequencies = np.array([point for point in lattice if point not in error_rates])
        if not len(frequencies):
            break
        stage_threshold = threshold
        if heat_map is not None:
            cells = (frequencies + np.array(shape) // 2) % shape
            if stage_threshold is None:
                stage_threshold = compute_default_threshold(heat_map)
                is_learnable = get_learnable_mask(shape)[tuple(cells.T)]  # As the band will be.
                frequencies, cells = frequencies[is_learnable], cells[is_learnable]
            order = np.argsort(np.abs(heat_map[tuple(cells.T)] - stage_threshold), kind="stable")
            frequencies = frequencies[order[: forward_budget // (2 * IMAGES_PER_ROUND)]]
        if not len(frequencies):
            break
        rates = _measure_error_rates(
            evaluator, frequencies, coefficient, stage_threshold, forward_budget
        )
        error_rates |= dict(zip(map(tuple, frequencies.tolist()), rates.tolist(), strict=True))
        heat_map = _interpolate_heat_map(error_rates, shape)
    assert heat_map is not None
    return heat_map


def compute_default_threshold(heat_map: HeatMap) -> float:
    return float(np.quantile(heat_map[get_learnable_mask(heat_map.shape)], 1 - SENSITIVE_FRACTION))


def _create_lattice(shape: tuple[int, int], interval_count: int) -> list[tuple[int, int]]:
    axes = (np.linspace(-(side // 2), side // 2, interval_count + 1) for side in shape)
    rows, columns = (np.unique(axis.round().astype(int)).tolist() for axis in axes)
    return [(row, column) for row in rows for column in columns if (row, column) > (0, 0)]


def _measure_error_rates(
    evaluator: PerturbationEvaluator,
    frequencies: Frequencies,
    coefficient: float,
    threshold: float | None,
    forward_budget: int,
) -> NDArray[np.float64]:
    """Add images in rounds, to the frequencies within two standard errors of `threshold`."""
    error_counts, image_counts = np.zeros((2, len(frequencies)))
    active_indices = np.arange(len(frequencies))
    for start in range(0, min(MAX_IMAGES_PER_FREQUENCY, len(evaluator.images)), IMAGES_PER_ROUND):
        rows = np.arange(start, start + IMAGES_PER_ROUND) % len(evaluator.images)
        for index in show_progress(active_indices, "Heat map", unit="frequency"):
            repeated = np.tile(frequencies[index], (len(rows), 1))
            error_counts[index] += evaluator.compute_errors(repeated, rows, coefficient).sum()
        image_counts[active_indices] += len(rows)
        rates = error_counts / image_counts
        center = np.median(rates) if threshold is None else threshold
        distances = np.abs(rates - center) * np.sqrt(image_counts)
        max_active_count = max(forward_budget - int(image_counts.sum()), 0) // IMAGES_PER_ROUND
        active_indices = active_indices[np.argsort(distances[active_indices])]
        active_indices = active_indices[distances[active_indices] < 1][:max_active_count]
    return error_counts / image_counts


def _interpolate_heat_map(
    error_rates: dict[tuple[int, int], float], shape: tuple[int, int]
) -> HeatMap:
    frequencies, rates = np.array(list(error_rates)), np.array(list(error_rates.values()))
    symmetric_frequencies = np.concatenate([frequencies, -frequencies])
    heat_map = griddata(symmetric_frequencies, np.tile(rates, 2), get_frequency_grid(shape))
    return heat_map.astype(np.float32)
