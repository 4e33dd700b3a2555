"""The filter scheme: which rows it marks, and with which signed sum of filters."""

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hf_dwm.data.images import UnusableImageError
from hf_dwm.data.rows import Keep, Row, RowEdit, compute_digest
from hf_dwm.errors import InputError
from hf_dwm.schemes.base import AlreadyMarkedError, EditCounts, Perturb, Skip
from hf_dwm.schemes.filter.marking import mark_file
from hf_dwm.schemes.filter.part import FilterPart
from hf_dwm.schemes.filter.perturbation import Kernel, combine_filters
from hf_dwm.schemes.filter.tracing import FilterTracer, Patches
from hf_dwm.schemes.sign_test.row_index import RowMatch
from hf_dwm.schemes.sign_test.scheme import PartEditor, PartTracer, SignConfig, SignMethod
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record
from hf_dwm.statistics.sign_flip import Signs

if TYPE_CHECKING:
    from hf_dwm.schemes.sign_test.analysis import DatasetAnalysis

MIN_MARKED_FRACTION = 0.25  # Of the rows that the plan would mark in an input of this size.
LISTED_ROW_COUNT = 64
# At any `rate`, changes that ignore the selection reach these counts with probability below 1e-6.
MIN_ALTERED_SELECTED_COUNT = 30
MAX_ALTERED_UNSELECTED_COUNT = 2


class FilterConfig(SignConfig):
    psnr: float | None = Field(None, ge=24, le=50)
    rate: float | None = Field(None, gt=0, le=0.5)


class MarkingPlan(Record):
    """Its fields are the stored format."""

    psnr: float
    rate: float  # Within a marked class.
    carrier_count: int
    row_count: int
    selection_key: str  # Of the hash that selects rows whose hardness is unknown.


@dataclass(frozen=True, eq=False, repr=False)
class FilterState:
    plan: MarkingPlan
    # For each sampled row: its position among the marked classes, or -1, and whether it is marked.
    columns: NDArray[np.int32]
    is_selected: NDArray[np.bool_]
    patches: Patches

    @classmethod
    def from_payload(cls, payload: Payload) -> FilterState:
        header, tensors = payload.get_part("selection")
        patches = Patches.from_payload(payload.get_part("patches"))
        plan = MarkingPlan.model_validate(header)
        return cls(plan, tensors["columns"], tensors["is_selected"], patches)

    def to_payload(self) -> Payload:
        tensors = {"columns": self.columns, "is_selected": self.is_selected}
        selection = Payload(self.plan.model_dump(), tensors)
        return Payload.from_parts({"selection": selection, "patches": self.patches.to_payload()})


@dataclass(frozen=True, eq=False, repr=False)
class FilterEditor(PartEditor):
    plan: MarkingPlan
    columns: NDArray[np.int32]
    is_selected: NDArray[np.bool_]
    class_columns: dict[str, int]
    kernels: list[Kernel]
    listed_digests: frozenset[int]

    def edit_row(self, row: Row, match: RowMatch) -> RowEdit:
        column = self.class_columns.get(row.label or "", -1)
        if match.index is None:
            is_selected = not match.is_held_out and self._is_selected_by_hash(row.data)
        else:
            is_selected = self.is_selected[match.index]
            column = self.columns[match.index] if column < 0 else column
        if column < 0 or not is_selected:
            return Keep()
        try:
            file = mark_file(row.data, self.kernels[column], self.plan.psnr)
        except UnusableImageError as error:
            return Skip(str(error))
        return Perturb(file.data, file)

    def check_complete(self, counts: EditCounts) -> float:
        plan = self.plan
        expected_count = plan.carrier_count * counts.row_count / plan.row_count
        if counts.replaced_count < max(MIN_MARKED_FRACTION * expected_count, 1):
            raise InputError(
                f"Only {counts.replaced_count} of {counts.row_count} rows could be marked, where "
                f"the key plans about {expected_count:.0f}. Check that the rows have the key's "
                "class names, which `hf-dwm info` lists."
            )
        return min(counts.replaced_count / plan.carrier_count, 1)

    def check_unrecorded(self, matches: Iterable[RowMatch]) -> None:
        """In a copy, the selected rows are altered and the other rows have their original bytes."""
        selected_count = unselected_count = 0
        has_original = False
        for match in matches:
            if match.index is None:
                continue
            if match.is_identical:
                has_original = True
            elif self.is_selected[match.index]:
                selected_count += 1
            else:
                unselected_count += 1
            if unselected_count > MAX_ALTERED_UNSELECTED_COUNT:
                return
            if has_original and selected_count >= MIN_ALTERED_SELECTED_COUNT:
                raise AlreadyMarkedError(
                    "The input is already marked with this key: only the key's selected rows "
                    "differ from the originals. Mark the original dataset, and add the earlier "
                    "copy to the record with `hf-dwm restore`."
                )

    def _is_selected_by_hash(self, data: bytes) -> bool:
        digest = hmac.digest(self.plan.selection_key.encode(), compute_digest(data), "sha256")
        return int.from_bytes(digest[:4]) < self.plan.rate * 2**32


class FilterMethod(SignMethod[FilterPart, FilterState]):
    name = "filter"
    config_class = FilterConfig

    def create_part(
        self, analysis: DatasetAnalysis, config: FilterConfig
    ) -> tuple[FilterPart, FilterState]:
        from hf_dwm.schemes.filter.creation import create_filter_part

        return create_filter_part(analysis, config)

    def load_part(self, payload: Payload) -> FilterPart:
        return FilterPart.from_payload(payload)

    def load_state(self, payload: Payload) -> FilterState:
        return FilterState.from_payload(payload)

    def describe_plan(self, part: FilterPart, state: FilterState) -> Mapping[str, int | float]:
        plan = state.plan
        return {"carriers": plan.carrier_count, "psnr": plan.psnr, "filters": len(part.bank)}

    def create_editor(
        self, part: FilterPart, state: FilterState, signs: Signs, digests: Mapping[int, int]
    ) -> PartEditor:
        selected_digests = (digest for row, digest in digests.items() if state.is_selected[row])
        marked_classes = part.plan.marked_classes
        return FilterEditor(
            state.plan,
            state.columns,
            state.is_selected,
            {part.classes[index]: column for column, index in enumerate(marked_classes)},
            [combine_filters(part.bank, row) for row in signs.reshape(len(marked_classes), -1)],
            frozenset(sorted(selected_digests)[:LISTED_ROW_COUNT]),
        )

    def create_tracer(self, part: FilterPart, state: FilterState) -> PartTracer:
        return FilterTracer(part.bank, state.patches, state.columns, len(part.plan.marked_classes))


FILTER = FilterMethod()
