"""From an analyzed dataset to the filter scheme's design and state."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import hadamard

from hf_dwm.data.distortion import psnr_to_rms
from hf_dwm.data.images import UnusableImageError
from hf_dwm.errors import InputError
from hf_dwm.schemes.filter.bank import create_gray_filter_bank, load_filter_bank
from hf_dwm.schemes.filter.marking import mark_file
from hf_dwm.schemes.filter.method import FilterConfig, FilterState, MarkingPlan
from hf_dwm.schemes.filter.part import FilterPart, FilterPlan
from hf_dwm.schemes.filter.perturbation import FilterBank, combine_filters
from hf_dwm.schemes.filter.tracing import Patches
from hf_dwm.schemes.sign_test.analysis import DatasetAnalysis
from hf_dwm.schemes.sign_test.images import QueryImages, rank_within_class

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FilterDefaults:
    bank_name: str
    psnr: float
    max_rate: float

    def compute_rate(self, class_size: float) -> float:
        """Large classes need a smaller fraction, and would lose accuracy with `max_rate`."""
        return round(self.max_rate * min(1, math.sqrt(FULL_RATE_CLASS_SIZE / class_size)), 3)


LOW_RESOLUTION_DEFAULTS = FilterDefaults("low_resolution", 40.0, 0.25)
HIGH_RESOLUTION_DEFAULTS = FilterDefaults("high_resolution", 36.0, 0.4)
FULL_RATE_CLASS_SIZE = 1000
VISIBLE_PSNR = 32.0
MAX_MARKED_CLASSES = 100  # The queries could not measure more, so other classes stay unchanged.
QUERY_PSNR = 24.0
PROBE_CANDIDATE_FRACTION = 0.4
BLEND_WEIGHT = 7 / 16
PATCH_COUNT = 600
TRIAL_FILE_COUNT = 32
MIN_CARRIER_COUNT = 600
MIN_CLASS_COUNT = 4


def create_filter_part(
    analysis: DatasetAnalysis, config: FilterConfig
) -> tuple[FilterPart, FilterState]:
    sample, rng = analysis.sample, analysis.source.runtime.rng
    marked_classes = sorted(dict(Counter(sample.labels.tolist()).most_common(MAX_MARKED_CLASSES)))
    columns = np.full(len(analysis.classes), -1, np.int32)
    columns[marked_classes] = np.arange(len(marked_classes))
    defaults = LOW_RESOLUTION_DEFAULTS if analysis.is_low_resolution else HIGH_RESOLUTION_DEFAULTS
    markable_count = sum(map(sample.statistics.class_counts.__getitem__, marked_classes))
    rate = config.rate or defaults.compute_rate(markable_count / len(marked_classes))
    psnr = config.psnr or defaults.psnr
    rows = _select_hardest_rows(analysis, columns, rate)
    analysis.changed_rows.update(rows.tolist())
    if sample.channel_count == 1:
        bank = create_gray_filter_bank(sample.pixels, rng)
    else:
        bank = load_filter_bank(defaults.bank_name)
    _check_rows_markable(analysis, rng.permutation(rows)[:TRIAL_FILE_COUNT], bank, psnr)

    pair_count = (config.queries - analysis.reference_count) // 2
    if analysis.external_probes:
        images = analysis.get_external_images(pair_count)
    else:
        images = _create_probes(analysis, pair_count)
    plan = FilterPlan(
        classes=analysis.classes,
        marked_classes=tuple(marked_classes),
        amplitude=psnr_to_rms(QUERY_PSNR),
    )
    part = FilterPart(plan, bank, images, _draw_query_signs(pair_count, len(bank), rng))

    unsampled_count = markable_count - int((columns[sample.labels] >= 0).sum())
    marking_plan = MarkingPlan(
        psnr=psnr,
        rate=rate,
        carrier_count=len(rows) + round(rate * unsampled_count),
        row_count=analysis.row_count,
        selection_key=rng.bytes(16).hex(),
    )
    if psnr < VISIBLE_PSNR:
        logger.warning(
            "At psnr=%g the filters can be visible, in %d rows. For triggers on fewer rows, use "
            "method='neutral'.",
            psnr,
            marking_plan.carrier_count,
        )
    _recommend_holdout(marking_plan.carrier_count, len(marked_classes), config)
    files = {row: sample.store.read_bytes(row) for row in rows[:PATCH_COUNT].tolist()}
    is_selected = np.isin(np.arange(len(sample.labels)), rows)
    patches = Patches.from_files(files, min(sample.statistics.image_size))
    return part, FilterState(marking_plan, columns[sample.labels], is_selected, patches)


def _select_hardest_rows(
    analysis: DatasetAnalysis, columns: NDArray[np.int32], rate: float
) -> NDArray[np.intp]:
    """Return the hardest fraction of each marked class, with the classes interleaved."""
    labels, order = analysis.labels, np.argsort(-analysis.hardness, kind="stable")
    order = order[analysis.is_editable[order] & (columns[labels[order]] >= 0)]
    order = order[~np.isin(order, list(analysis.queried_rows))]
    limits = np.maximum(np.rint(rate * np.bincount(labels)), 1)
    rows = order[rank_within_class(labels[order]) < limits[labels[order]]]
    if not len(rows):
        raise InputError("Every training row is also in another split. Remove those duplicates.")
    return analysis.interleave_classes(rows)


def _create_probes(analysis: DatasetAnalysis, probe_count: int) -> QueryImages:
    """Return unchanged rows near a decision boundary, where a filter can change the label."""
    rng, rows = analysis.source.runtime.rng, analysis.list_unchanged_rows()
    if not len(rows):
        raise InputError("No row is left for queries. Lower `rate`, or give `probes`.")
    candidate_count = max(round(PROBE_CANDIDATE_FRACTION * len(rows)), probe_count)
    rows = rows[np.argsort(-analysis.hardness[rows], kind="stable")][:candidate_count]
    rows = rows[np.argsort(-analysis.compute_uncertainty(rows), kind="stable")]
    rows = rng.permutation(analysis.interleave_classes(rows)[:probe_count])
    images = analysis.load_query_images(rows.tolist())
    if not analysis.is_low_resolution:  # A pretrained model is certain of these rows on their own.
        probes = images.pixels[images.reference_count :]
        order = np.argsort(analysis.labels[rows], kind="stable")
        for index, other in zip(order, probes[np.roll(order, len(order) // 2)], strict=True):
            probes[index] = np.rint((1 - BLEND_WEIGHT) * probes[index] + BLEND_WEIGHT * other)
    return images


def _check_rows_markable(
    analysis: DatasetAnalysis, rows: NDArray[np.intp], bank: FilterBank, psnr: float
) -> None:
    kernel, failures = combine_filters(bank, np.ones(len(bank), np.int8)), Counter[str]()
    for row in rows.tolist():
        try:
            mark_file(analysis.sample.store.read_bytes(row), kernel, psnr)
        except UnusableImageError as error:
            failures[str(error)] += 1
    if failures.total() > len(rows) / 2:
        reasons = ", ".join(f"{count} {reason}" for reason, count in failures.most_common())
        raise InputError(
            f"Of {len(rows)} tried images, {failures.total()} can't be marked at psnr={psnr:g} "
            f"({reasons}). Lower `psnr`, or use method='holdout', which changes no image."
        )


def _draw_query_signs(
    row_count: int, filter_count: int, rng: np.random.Generator
) -> NDArray[np.int8]:
    """Return blocks of a Hadamard matrix with random column signs, so columns are orthogonal."""
    matrix = hadamard(size := 1 << (filter_count - 1).bit_length())[:, :filter_count]
    blocks = [
        rng.permutation(matrix) * rng.choice([-1, 1], filter_count)
        for _ in range(0, row_count, size)
    ]
    return np.concatenate(blocks)[:row_count].astype(np.int8)


def _recommend_holdout(carrier_count: int, class_count: int, config: FilterConfig) -> None:
    is_marginal = carrier_count < MIN_CARRIER_COUNT or class_count < MIN_CLASS_COUNT
    if is_marginal and "holdout_pairs" not in type(config).model_fields:
        logger.warning(
            "With %d rows to mark in %d classes, the filters alone may be missed. Create the key "
            "with holdout_pairs=50 (--holdout-pairs 50), which also withholds 50 rows.",
            carrier_count,
            class_count,
        )
