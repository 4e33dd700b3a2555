"""Selecting the rows that may carry a trigger, before the draw."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from statistics import median

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import (
    UnusableImageError,
    compute_bytes_per_pixel,
    decode_image,
    resize_image,
)
from hf_dwm.data.rows import compute_digest
from hf_dwm.errors import InputError
from hf_dwm.schemes.backdoor.allocation import Allocation
from hf_dwm.schemes.backdoor.calibration import MIN_STRENGTH
from hf_dwm.schemes.backdoor.state import Carriers
from hf_dwm.schemes.trigger_test.patterns import Pattern, add_pattern_to_file
from hf_dwm.surrogates.sample import DatasetSample

logger = logging.getLogger(__name__)

# A row is accepted early once its strengths exceed `MIN_STRENGTH` by this much in total.
CONCLUSIVE_STRENGTH_SURPLUS = 0.4
PREVIEW_SIDE = 64
MAX_LARGE_FILE_FRACTION = 0.55
MAX_CANDIDATES_PER_CARRIER = 3


class CarrierSelector:
    """Finds the rows of a sample that are unique, and whose files preserve a pool's triggers."""

    def __init__(
        self, sample: DatasetSample, repeat_count: int, excluded_digests: Collection[bytes] = ()
    ) -> None:
        self._sample, self._repeat_count = sample, repeat_count
        digests = [compute_digest(sample.store.read_bytes(row)) for row in range(len(sample.store))]
        occurrences = Counter([*digests, *excluded_digests])
        self._is_duplicate = [occurrences[digest] > 1 for digest in digests]
        self._rejection_reasons: dict[int, str] = {}  # By row, in the latest search.

    def find_usable_rows(self, allocation: Allocation, triggers: Pattern) -> dict[int, list[int]]:
        """Return each target's first usable rows, at most `allocation.rows_per_class`."""
        candidates = self._search_classes(np.arange(len(self._sample.store)), allocation, triggers)
        return {
            label: [row for row, _ in islice(rows, allocation.rows_per_class)]
            for label, rows in candidates.items()
        }

    def select_rows(
        self, priority: NDArray[np.floating], allocation: Allocation, triggers: Pattern
    ) -> dict[int, list[int]]:
        """Return each target's usable rows of highest `priority`, which may be too few."""
        candidates = self._search_classes(np.argsort(-priority), allocation, triggers)
        selected = {
            label: _select_rows_by_file_size(
                rows, allocation.rows_per_class, self._compute_median_bytes_per_pixel(label)
            )
            for label, rows in candidates.items()
        }
        if not any(selected.values()):
            raise InputError(f"No row can be a carrier. {self.describe_limitation()}")
        if self._rejection_reasons:
            logger.warning(
                "Rows rejected as carriers, and left unchanged: %s.", self._list_reasons()
            )
        return selected

    def describe_limitation(self) -> str:
        """Return why the latest search found too few rows, and the remedy."""
        if self._rejection_reasons:
            return (
                f"Rows rejected as carriers: {self._list_reasons()}. Remove duplicates, also "
                "across splits, and convert unsupported files to PNG or JPEG; or lower `psnr`, "
                "`carriers` or `marks`."
            )
        return (
            f"Carriers come from a sample of {len(self._sample.store):,} readable rows. Lower "
            "`carriers`, `rate` or `marks`."
        )

    def _list_reasons(self) -> str:
        counts = Counter(self._rejection_reasons.values())
        return ", ".join(f"{count} {reason}" for reason, count in counts.most_common())

    def _search_classes(
        self, order: NDArray[np.intp], allocation: Allocation, triggers: Pattern
    ) -> dict[int, Iterator[tuple[int, bytes]]]:
        self._rejection_reasons.clear()
        labels = self._sample.labels[order]
        return {
            label: self._iterate_usable_rows(order[labels == label].tolist(), triggers)
            for label in allocation.targets
        }

    def _iterate_usable_rows(
        self, rows: list[int], triggers: Pattern
    ) -> Iterator[tuple[int, bytes]]:
        for row in rows:
            try:
                marked_file = self._screen_row(row, triggers)
            except UnusableImageError as reason:
                self._rejection_reasons[row] = str(reason)
            else:
                yield row, marked_file

    def _screen_row(self, row: int, triggers: Pattern) -> bytes:
        """Return the file with one of `triggers`. Only their mean strength can reject a row."""
        if self._is_duplicate[row]:
            raise UnusableImageError("duplicate")
        data = self._sample.store.read_bytes(row)
        total_surplus = 0.0
        for trigger in np.roll(triggers, -row, 0):
            marked = add_pattern_to_file(data, trigger, self._repeat_count)
            total_surplus += marked.strength - MIN_STRENGTH
            if total_surplus >= CONCLUSIVE_STRENGTH_SURPLUS:
                break
        if total_surplus < 0:
            raise UnusableImageError("too coarsely quantized to preserve a trigger")
        return marked.data

    def _compute_median_bytes_per_pixel(self, label: int) -> float:
        """Return infinity for low-resolution images, which need all of their hardest rows."""
        sample = self._sample
        if sample.statistics.is_low_resolution:
            return math.inf
        files = map(sample.store.read_bytes, np.flatnonzero(sample.labels == label).tolist())
        return median(list(map(compute_bytes_per_pixel, files)) or [math.inf])


def _select_rows_by_file_size(
    candidates: Iterator[tuple[int, bytes]], row_count: int, median_bytes_per_pixel: float
) -> list[int]:
    """Prefer that few marked files exceed the median, so that size does not identify carriers."""
    rows: list[int] = []
    fallback_rows: list[int] = []
    large_file_quota = math.ceil(MAX_LARGE_FILE_FRACTION * row_count)
    for row, marked_file in islice(candidates, MAX_CANDIDATES_PER_CARRIER * row_count):
        is_large = compute_bytes_per_pixel(marked_file) > median_bytes_per_pixel
        large_file_quota -= is_large
        (fallback_rows if is_large and large_file_quota < 0 else rows).append(row)
        if len(rows) == row_count:
            break
    return (rows + fallback_rows)[:row_count]


def build_carrier_table(
    sample: DatasetSample,
    rows_by_class: dict[int, list[int]],
    allocation: Allocation,
    refined_triggers: Pattern | None,
) -> Carriers:
    """Assign each class's rows to its marks round-robin, so that all get equally hard rows."""
    rows = [row for label in allocation.targets for row in rows_by_class[label]]
    mark_assignments = [
        (label, index % allocation.marks_per_class)
        for label in allocation.targets
        for index in range(len(rows_by_class[label]))
    ]
    side = min(sample.side, PREVIEW_SIDE)
    digests, previews = zip(
        *(
            (list(compute_digest(data)), resize_image(decode_image(data, 4 * side), side, side))
            for data in map(sample.store.read_bytes, rows)
        ),
        strict=True,
    )
    return Carriers(
        np.array(digests, np.uint8),
        np.array(mark_assignments, np.int32),
        np.stack(previews),
        sample.statistics.row_count,
        refined_triggers,
    )
