"""Selecting probe images, and planning the queries that are made from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import Pixels, UnusableImageError, decode_image
from hf_dwm.data.rows import Split
from hf_dwm.errors import InputError
from hf_dwm.schemes.trigger_test.pool import QueryPlan
from hf_dwm.statistics.correction import (
    DEFAULT_ALPHA,
    REPLY_ALPHA_FRACTIONS,
    get_alpha_fraction,
)

PROBE_COUNT = 64
MIN_PROBE_COUNT = 16
MAX_INTERIM_QUERIES = 300


@dataclass(frozen=True)
class ProbeConfig:
    amplitudes: tuple[float, ...]  # They repeat cyclically over the probes.
    contrast: float
    zoom: float = 1.0

    def create_plan(
        self, mark_count: int, max_query_count: int, candidate_count: int, probe_count: int
    ) -> QueryPlan:
        """Query each probe once without a trigger, and each trigger on equally many probes."""
        image_count = min((max_query_count - probe_count) // candidate_count, probe_count)
        if image_count < 2:
            raise InputError(
                f"queries={max_query_count} is too few for {candidate_count} candidates. Raise "
                f"`queries` to {probe_count + 2 * candidate_count} or more, or lower `candidates`."
            )
        interim_count = (MAX_INTERIM_QUERIES - probe_count) // candidate_count
        return QueryPlan(
            mark_count=mark_count,
            amplitudes=tuple(np.resize(self.amplitudes, image_count).tolist()),
            contrast=self.contrast,
            zoom=self.zoom,
            interim_image_count=interim_count if 2 <= interim_count <= image_count / 2 else 0,
        )


def check_plan_reaches_alpha(plan: QueryPlan, candidate_count: int, target_count: int) -> None:
    """Reject, before the long optimization, a plan that can never give a detection."""
    fraction = get_alpha_fraction(plan.interim_image_count > 0, False) * min(
        REPLY_ALPHA_FRACTIONS.values()
    )
    min_p_value = plan.compute_min_p_value(candidate_count, target_count) / fraction
    if min_p_value > DEFAULT_ALPHA:
        raise InputError(
            f"With {plan.mark_count} marks among {candidate_count} candidates, p can't go below "
            f"{min_p_value:.2g}, so alpha={DEFAULT_ALPHA:g} is out of reach. Raise `candidates` or "
            "`marks`."
        )


def check_probe_count(image_count: int, remedy: str) -> None:
    if image_count < MIN_PROBE_COUNT:
        raise InputError(
            f"Only {image_count} images can serve as probes, and {MIN_PROBE_COUNT} are needed. "
            f"{remedy}"
        )


def select_balanced_probes(labels: NDArray[np.integer], order: Sequence[int]) -> list[int]:
    """Return up to `PROBE_COUNT` rows of `order`, interleaved by class."""
    rows_by_class: dict[int, list[int]] = {}
    for row in order:
        rows_by_class.setdefault(int(labels[row]), []).append(row)
    interleaved = chain.from_iterable(zip_longest(*rows_by_class.values()))
    return [row for row in interleaved if row is not None][:PROBE_COUNT]


def load_external_probes(
    split: Split,
    classes: Sequence[str],
    targets: Sequence[int],
    resize: Callable[[Pixels], Pixels],
    rng: np.random.Generator,
) -> tuple[Pixels, NDArray[np.int32]]:
    """Return probes from `split`, with the label -1 for those that are of no target class."""
    target_indices = {classes[label]: label for label in targets if label < len(classes)}
    images: list[Pixels] = []
    labels: list[int] = []
    for row in split.read():
        label = target_indices.get(row.label or "", -1)
        if labels.count(label) < PROBE_COUNT:
            try:
                images.append(resize(decode_image(row.data, 512)))
            except UnusableImageError:
                continue
            labels.append(label)
    check_probe_count(len(images), "Give more readable images as `probes`.")
    label_array = np.array(labels, np.int32)
    rows = select_balanced_probes(label_array, rng.permutation(len(labels)).tolist())
    return np.stack([images[row] for row in rows]), label_array[rows]
