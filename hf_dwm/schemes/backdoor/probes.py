"""The probe images of a dataset key, and a never-marked model's responses to its queries."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hf_dwm.data.images import Pixels, crop_center, decode_image, resize_image
from hf_dwm.data.rows import Split
from hf_dwm.schemes.backdoor.allocation import Allocation
from hf_dwm.schemes.trigger_test.pool import TriggerPool
from hf_dwm.schemes.trigger_test.probes import (
    ProbeConfig,
    check_probe_count,
    load_external_probes,
    select_balanced_probes,
)
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample, DatasetStatistics

# Higher amplitudes activate decoys too, so the probes' contrast is reduced instead. Pretrained
# suspects depend most on image content. The zoom is that of a typical random crop.
LOW_RESOLUTION_PROBE_CONFIG = ProbeConfig((1.0,), contrast=0.6)
HIGH_RESOLUTION_PROBE_CONFIG = ProbeConfig((1.0, 1.5), contrast=0.3, zoom=1.4)
MAX_PROBE_SIDE = 256
MIN_PROBE_CLASSES = 10
HARD_ROW_QUANTILE = 0.8

Probes = tuple[Pixels, NDArray[np.int32]]


class ProbeSource(Protocol):
    """Its constructor raises `InputError` if it will have too few images."""

    def select_probes(self, priority: NDArray[np.floating], carrier_rows: list[int]) -> Probes: ...


class ExternalProbeSource:
    """Images that the owner gives as `probes`."""

    def __init__(
        self, split: Split, sample: DatasetSample, allocation: Allocation, rng: np.random.Generator
    ) -> None:
        statistics = sample.statistics
        resize = partial(_resize_probe, statistics)
        self._probes = load_external_probes(
            split, statistics.classes, allocation.targets, resize, rng
        )

    def select_probes(self, priority: NDArray[np.floating], carrier_rows: list[int]) -> Probes:
        return self._probes


class SampleProbeSource:
    """Rows that are no carriers, of the targets and of up to `MIN_PROBE_CLASSES` classes in all."""

    def __init__(
        self, sample: DatasetSample, allocation: Allocation, rng: np.random.Generator
    ) -> None:
        targets, labels = allocation.targets, rng.permutation(np.unique(sample.labels)).tolist()
        classes = list(dict.fromkeys([*targets, *labels]))[: max(len(targets), MIN_PROBE_CLASSES)]
        self._sample = sample
        self._rows = rng.permutation(np.flatnonzero(np.isin(sample.labels, classes)))
        check_probe_count(
            len(self._rows) - allocation.rows_per_class * len(targets),
            "Carriers can't be probes: lower `carriers`, or give other images as `probes`.",
        )

    def select_probes(self, priority: NDArray[np.floating], carrier_rows: list[int]) -> Probes:
        """Prefer rows that are not hard."""
        sample, rows = self._sample, self._rows[~np.isin(self._rows, carrier_rows)]
        is_hard = priority[rows] > np.quantile(priority[rows], HARD_ROW_QUANTILE)
        order = rows[np.argsort(is_hard, kind="stable")].tolist()
        selected = select_balanced_probes(sample.labels, order)
        images = [
            _resize_probe(sample.statistics, decode_image(data, 2 * MAX_PROBE_SIDE))
            for data in map(sample.store.read_bytes, selected)
        ]
        return np.stack(images), sample.labels[selected].astype(np.int32)


def get_probe_config(statistics: DatasetStatistics) -> ProbeConfig:
    if statistics.is_low_resolution:
        return LOW_RESOLUTION_PROBE_CONFIG
    return HIGH_RESOLUTION_PROBE_CONFIG


def measure_baseline(
    pool: TriggerPool, classify: Callable[[Tensor], Tensor], sample: DatasetSample, runtime: Runtime
) -> NDArray[np.float32]:
    """Return each target's mean probability under each trigger, on probes of other classes."""
    queries = pool.render_queries(np.flatnonzero(~pool.queries.is_reference).tolist())
    images = np.stack(
        [
            resize_image(np.asarray(image.convert("RGB")), sample.side, sample.side)
            for _, image in queries
        ]
    )
    logits = runtime.map_batches(images, classify, "Measuring the baseline")
    columns = np.searchsorted(np.unique(sample.labels), pool.targets)
    probabilities = logits.softmax(1).cpu().numpy()[:, columns]
    probabilities = probabilities.reshape(len(pool.triggers), len(pool.plan.amplitudes), -1)
    is_other_class = pool.base_images[1][:, None] != pool.targets
    weights = is_other_class / is_other_class.sum(0).clip(1)
    means: NDArray[np.float32] = (probabilities * weights).sum(1)
    return means.astype(np.float32).clip(0, 1)


def _resize_probe(statistics: DatasetStatistics, image: Pixels) -> Pixels:
    if statistics.is_low_resolution and max(statistics.image_size) <= MAX_PROBE_SIDE:
        return resize_image(image, *statistics.image_size)
    side = min(*statistics.image_size, MAX_PROBE_SIDE)
    return crop_center(image, side, side)
