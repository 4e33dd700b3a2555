"""Choosing pairs of rows, withholding one of each, and tracing which ones a leak has."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hf_dwm.data.rows import Drop, Keep, Row, RowEdit
from hf_dwm.errors import InputError
from hf_dwm.schemes.base import AlreadyMarkedError, EditCounts, KeySource
from hf_dwm.schemes.holdout.part import MAX_VIEW_COUNT, HoldoutPart, HoldoutPlan
from hf_dwm.schemes.sign_test.row_index import MAX_MATCH_DISTANCE, RowMatch
from hf_dwm.schemes.sign_test.scheme import PartEditor, PartTracer, SignConfig, SignMethod
from hf_dwm.serialization.container import Payload
from hf_dwm.statistics.sign_flip import Signs, Weights

if TYPE_CHECKING:
    from hf_dwm.schemes.sign_test.analysis import DatasetAnalysis

MIN_PAIR_COUNT = 16  # With fewer, even a perfect result barely reaches the default alpha.
MAX_PAIR_COUNT = 2048
DEFAULT_LOW_RESOLUTION_PAIRS = 240
DEFAULT_PAIRS = 96
MAX_DEFAULT_FRACTION = 1 / 20
MAX_CLASS_FRACTION = 1 / 4  # Of a class's sampled rows, in pairs.
MIN_SINGLE_FRACTION = 0.9  # A random subset leaves one row of at most about half of the pairs.
NEAR_DUPLICATE_DISTANCE = 2 * MAX_MATCH_DISTANCE


class HoldoutConfig(SignConfig):
    holdout_pairs: int | None = Field(None, ge=MIN_PAIR_COUNT, le=MAX_PAIR_COUNT)


@dataclass(frozen=True, eq=False, repr=False)
class HoldoutState:
    pairs: NDArray[np.int32]  # Two indices into the sampled rows for each pair.

    def to_payload(self) -> Payload:
        return Payload({}, {"pairs": self.pairs})


@dataclass(frozen=True, repr=False)
class HoldoutEditor(PartEditor):
    withheld_rows: frozenset[int]
    pair_digests: tuple[tuple[int, int], ...]  # Of the kept and the withheld row.
    listed_digests: frozenset[int]
    can_drop = True

    def edit_row(self, row: Row, match: RowMatch) -> RowEdit:
        return Drop() if match.index in self.withheld_rows else Keep()

    def check_complete(self, counts: EditCounts) -> float:
        """A pair is evidence if the output has its kept row and lacks the other one."""
        found, pair_count = counts.found_digests, len(self.pair_digests)
        states = Counter((kept in found, withheld in found) for kept, withheld in self.pair_digests)
        single_count = states[True, False] + states[False, True]
        if (
            states[False, True]
            and not states[True, True]
            and single_count >= MIN_SINGLE_FRACTION * pair_count
        ):
            raise AlreadyMarkedError(
                "The input is already marked with this key: it has one row of each holdout pair. "
                "Mark the original dataset, once for each recipient."
            )
        released = found - counts.edited_digests
        evidence_count = sum(
            kept in found and withheld not in released for kept, withheld in self.pair_digests
        )
        # Resized rows have other digests, so only their drops can be counted.
        evidence_count += counts.dropped_count - sum(
            withheld in counts.edited_digests for _, withheld in self.pair_digests
        )
        if evidence_count < MIN_PAIR_COUNT and not counts.replaced_count:
            raise InputError(
                f"Only {evidence_count} of the {pair_count} holdout pairs can be used in the "
                "input, which is too few for a detection. Mark the original dataset, uncropped, "
                "or create a key for this one."
            )
        return min(evidence_count / pair_count, 1)


class HoldoutTracer(PartTracer):
    def __init__(self, pairs: NDArray[np.int32]) -> None:
        self.pairs = pairs
        self.found_rows: set[int] = set()

    def add_row(self, row: Row, match: RowMatch) -> None:
        if match.index is not None:
            self.found_rows.add(match.index)

    def compute_weights(self) -> tuple[Weights, int]:
        is_found = np.isin(self.pairs, list(self.found_rows))
        return is_found @ np.array([1.0, -1.0]), int(is_found.sum())


class HoldoutMethod(SignMethod[HoldoutPart, HoldoutState]):
    name = "holdout"
    config_class = HoldoutConfig
    drops_rows = True

    def check_source(self, source: KeySource) -> None:
        if source.probes is not None:
            raise InputError(
                "The holdout queries suspects with the dataset's own rows, so it can't use "
                "`probes`. Leave one of them out."
            )

    def create_part(
        self, analysis: DatasetAnalysis, config: HoldoutConfig
    ) -> tuple[HoldoutPart, HoldoutState]:
        default_count = min(
            DEFAULT_LOW_RESOLUTION_PAIRS if analysis.is_low_resolution else DEFAULT_PAIRS,
            int(MAX_DEFAULT_FRACTION * analysis.row_count),
            (config.queries - analysis.reference_count) // 2,
        )
        pair_count = config.holdout_pairs or max(default_count, MIN_PAIR_COUNT)
        view_count = (config.queries - analysis.reference_count) // (2 * pair_count)
        if not view_count:
            raise InputError(
                f"holdout_pairs={pair_count} needs queries="
                f"{analysis.reference_count + 2 * pair_count} or more, got {config.queries}."
            )
        pairs = np.array(list(islice(_generate_pairs(analysis), pair_count)), np.int32)
        if len(pairs) < MIN_PAIR_COUNT:
            raise InputError(
                f"The dataset has only {len(pairs)} pairs of rows without near duplicates, and a "
                f"holdout needs at least {MIN_PAIR_COUNT}. Use more data."
            )
        if len(pairs) < (config.holdout_pairs or 0):
            raise InputError(
                f"The dataset has only {len(pairs)} pairs of rows without near duplicates, and "
                f"{pair_count} are needed. Lower `holdout_pairs`, or use more data."
            )
        images = analysis.load_query_images(pairs.ravel().tolist())
        plan = HoldoutPlan(classes=analysis.classes, view_count=min(view_count, MAX_VIEW_COUNT))
        return HoldoutPart(plan, images), HoldoutState(pairs)

    def load_part(self, payload: Payload) -> HoldoutPart:
        return HoldoutPart.from_payload(payload)

    def load_state(self, payload: Payload) -> HoldoutState:
        return HoldoutState(payload.tensors["pairs"].reshape(-1, 2))

    def describe_plan(self, part: HoldoutPart, state: HoldoutState) -> Mapping[str, int | float]:
        return {"withheld": len(state.pairs)}

    def create_editor(
        self, part: HoldoutPart, state: HoldoutState, signs: Signs, digests: Mapping[int, int]
    ) -> PartEditor:
        pairs = np.where(signs[:, None] > 0, state.pairs, state.pairs[:, ::-1]).tolist()
        return HoldoutEditor(
            frozenset(withheld for _, withheld in pairs),
            tuple((digests[kept], digests[withheld]) for kept, withheld in pairs),
            frozenset(digests[row] for row in state.pairs.ravel().tolist()),
        )

    def create_tracer(self, part: HoldoutPart, state: HoldoutState) -> PartTracer:
        return HoldoutTracer(state.pairs)


def _generate_pairs(analysis: DatasetAnalysis) -> Iterator[tuple[int, int]]:
    """Yield pairs of one class that are adjacent in hardness, from the hardest on."""
    row_index, labels = analysis.row_index, analysis.labels.tolist()
    class_sizes, paired_counts = Counter(labels), Counter[int]()
    unpaired: dict[int, int] = {}
    for row in np.argsort(-analysis.hardness, kind="stable").tolist():
        label = labels[row]
        if paired_counts[label] >= MAX_CLASS_FRACTION * class_sizes[label]:
            continue
        # A near duplicate would still expose a model to the withheld row.
        neighbors, _ = row_index.find_neighbors(row_index.outlines[row], NEAR_DUPLICATE_DISTANCE)
        if len(neighbors) > 1 or not analysis.is_editable[row]:
            continue
        if label in unpaired:
            paired_counts[label] += 2
            yield unpaired.pop(label), row
        else:
            unpaired[label] = row


HOLDOUT = HoldoutMethod()
