"""A scheme that draws signs for one method, or for several at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model

from hf_dwm.data.rows import Drop, Keep, Row, RowEdit, Split
from hf_dwm.schemes.base import EditCounts, KeySource, RowEditor, Scheme, State, TraceResponses
from hf_dwm.schemes.sign_test.design import SignAssignment, SignDesign, SignPart, SignResponses
from hf_dwm.schemes.sign_test.row_index import RowIndex, RowMatch
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record
from hf_dwm.statistics.sign_flip import Signs, Weights

if TYPE_CHECKING:
    from hf_dwm.schemes.sign_test.analysis import DatasetAnalysis

INDEX_PART = "rows"
MAX_MISSING_FRACTION = 0.25


class SignConfig(Record):
    queries: int = Field(1024, ge=128, le=65_536)  # For each method.
    surrogate: str | None = None


class PartEditor(ABC):
    """Like a `RowEditor`, but it is told which of the key's rows it has."""

    can_drop = False
    # Files of which a copy lacks at least half, whatever its signs.
    listed_digests: frozenset[int]

    @abstractmethod
    def edit_row(self, row: Row, match: RowMatch) -> RowEdit: ...

    @abstractmethod
    def check_complete(self, counts: EditCounts) -> float: ...

    def check_unrecorded(self, matches: Iterable[RowMatch]) -> None:  # noqa: B027
        """See `RowEditor.check_unrecorded`. At most one part of a scheme may consume `matches`."""


class PartTracer(ABC):
    """Accumulates weights from leaked files, without the signs."""

    @abstractmethod
    def add_row(self, row: Row, match: RowMatch) -> None: ...

    @abstractmethod
    def compute_weights(self) -> tuple[Weights, int]:
        """Return a weight for each sign, and the number of rows that were recognized."""


class SignMethod[Part: SignPart, PartState: State](ABC):
    """One way to put signs into a dataset."""

    name: str
    config_class: type[SignConfig]
    drops_rows = False

    @abstractmethod
    def create_part(self, analysis: DatasetAnalysis, config: Any) -> tuple[Part, PartState]: ...

    @abstractmethod
    def load_part(self, payload: Payload) -> Part: ...

    @abstractmethod
    def load_state(self, payload: Payload) -> PartState: ...

    @abstractmethod
    def describe_plan(self, part: Part, state: PartState) -> Mapping[str, int | float]: ...

    @abstractmethod
    def create_editor(
        self, part: Part, state: PartState, signs: Signs, digests: Mapping[int, int]
    ) -> PartEditor:
        """`digests` has the shortened digest of each sampled row that may be edited."""

    @abstractmethod
    def create_tracer(self, part: Part, state: PartState) -> PartTracer: ...

    def check_source(self, source: KeySource) -> None:  # noqa: B027
        """Reject unusable inputs before the surrogate is trained."""


@dataclass(frozen=True, eq=False, repr=False)
class SignState:
    row_index: RowIndex
    parts: dict[str, Any]

    def to_payload(self) -> Payload:
        parts = {name: part.to_payload() for name, part in self.parts.items()}
        return Payload.from_parts({INDEX_PART: self.row_index.to_payload(), **parts})


class SignEditor(RowEditor):
    def __init__(self, row_index: RowIndex, editors: Iterable[PartEditor]) -> None:
        self.row_index = row_index
        self.editors = sorted(editors, key=lambda editor: not editor.can_drop)
        self.can_drop = self.editors[0].can_drop
        self.can_replace = not self.editors[-1].can_drop
        self.uses_labels = self.can_replace
        self.listed_digests = frozenset().union(*(part.listed_digests for part in self.editors))

    def edit_row(self, row: Row) -> RowEdit:
        match = self.row_index.find_row(row.data)
        edit: RowEdit = Keep()
        for editor in self.editors:
            if isinstance(edit := editor.edit_row(row, match), Drop):
                break
        return edit

    def check_complete(self, counts: EditCounts) -> float:
        return fmean(editor.check_complete(counts) for editor in self.editors)

    def is_dropped(self, row: Row) -> bool:
        if not self.can_drop:
            return False
        return isinstance(self.editors[0].edit_row(row, self.row_index.find_row(row.data)), Drop)

    def needs_trace(self, counts: EditCounts) -> bool:
        return any(
            len(editor.listed_digests - counts.found_digests)
            > MAX_MISSING_FRACTION * len(editor.listed_digests)
            for editor in self.editors
        )

    def check_unrecorded(self, rows: Iterable[Row]) -> None:
        matches = (self.row_index.find_row(row.data) for row in rows)
        for editor in self.editors:
            editor.check_unrecorded(matches)

    def is_altered(self, row: Row) -> bool:
        match = self.row_index.find_row(row.data)
        return match.index is not None and not match.is_identical


class SignScheme(Scheme[SignDesign, SignState, SignAssignment]):
    """Its methods have independent signs, and one analysis of the dataset in common."""

    def __init__(self, *methods: SignMethod[Any, Any]) -> None:
        self.methods = {method.name: method for method in methods}
        bases = tuple(method.config_class for method in methods)
        self.config_class = create_model("SignSchemeConfig", __base__=bases)

    def create_design(self, source: KeySource, config: SignConfig) -> tuple[SignDesign, SignState]:
        for method in self.methods.values():
            method.check_source(source)
        from hf_dwm.schemes.sign_test.analysis import DatasetAnalysis  # It imports torch.

        analysis = DatasetAnalysis.from_source(source, config.surrogate)
        # A method that withholds rows must query them, so it selects its rows first.
        methods = sorted(self.methods.items(), key=lambda item: not item[1].drops_rows)
        results = {name: method.create_part(analysis, config) for name, method in methods}
        parts, states = ({name: results[name][index] for name in self.methods} for index in (0, 1))
        return SignDesign(parts), SignState(analysis.row_index, states)

    def load_design(self, payload: Payload) -> SignDesign:
        return SignDesign(
            {
                name: method.load_part(payload.get_part(name))
                for name, method in self.methods.items()
            }
        )

    def load_state(self, payload: Payload) -> SignState:
        states = {
            name: method.load_state(payload.get_part(name)) for name, method in self.methods.items()
        }
        return SignState(RowIndex.from_payload(payload.get_part(INDEX_PART)), states)

    def describe_plan(self, design: SignDesign, state: SignState) -> Mapping[str, int | float]:
        plan: dict[str, int | float] = {"carriers": 0}
        for name, method in self.methods.items():
            plan |= method.describe_plan(design.parts[name], state.parts[name])
        return plan

    def create_row_editor(
        self,
        design: SignDesign,
        state: SignState,
        assignment: SignAssignment,
        new_rows: Split | None = None,
    ) -> RowEditor:
        index = state.row_index
        is_sampled = index.sample_indices >= 0
        digests = dict(
            zip(
                index.sample_indices[is_sampled].tolist(),
                index.digests[is_sampled].tolist(),
                strict=True,
            )
        )
        editors = (
            method.create_editor(design.parts[name], state.parts[name], assignment[name], digests)
            for name, method in self.methods.items()
        )
        return SignEditor(state.row_index, editors)

    def trace_rows(
        self, design: SignDesign, state: SignState, rows: Iterable[Row]
    ) -> TraceResponses[SignAssignment]:
        tracers = {
            name: method.create_tracer(design.parts[name], state.parts[name])
            for name, method in self.methods.items()
        }
        for row in rows:
            match = state.row_index.find_row(row.data)
            for tracer in tracers.values():
                tracer.add_row(row, match)
        results = {name: tracer.compute_weights() for name, tracer in tracers.items()}
        weights = {name: item[0] for name, item in results.items()}
        pixel_weights = {
            name: item for name, item in weights.items() if not self.methods[name].drops_rows
        }

        def compute_pixel_p_value(assignment: SignAssignment) -> float:
            if not pixel_weights:
                return 1.0
            signs = {name: assignment[name] for name in pixel_weights}
            return SignResponses.from_weights(pixel_weights, 1).compute_p_value(signs)

        return TraceResponses(
            sum(count for _, count in results.values()),
            SignResponses.from_weights(weights, 1).compute_p_value,
            compute_pixel_p_value,
        )
