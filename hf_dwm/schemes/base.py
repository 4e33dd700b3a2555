"""The interfaces of a watermarking scheme.

A scheme has three kinds of value. Its *design* is everything that a verdict depends on, fixed
before the draw. Its *state* is what only marking and tracing need. An *assignment* is one copy's
secret draw. The methods that render queries and measure responses never receive an assignment.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from PIL import Image

from hf_dwm.data.rows import Drop, Keep, Replace, Row, RowEdit, Split, shorten_digest
from hf_dwm.errors import InputError
from hf_dwm.scoring.transcript import QueryTable, Transcript
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record
from hf_dwm.statistics.keyed_stream import KeyedStream

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset
    from matplotlib.axes import Axes
    from torch import Tensor

    from hf_dwm.data.codecs import PerturbedFile
    from hf_dwm.data.columns import Columns
    from hf_dwm.data.images import Pixels
    from hf_dwm.surrogates.runtime import Runtime
    from hf_dwm.suspects.local import LocalModel

ArtifactKind = Literal["dataset", "model"]
TestKind = Literal["decoy", "sign"]


class Responses(Protocol):
    """What a design measures in a transcript. Each design adds its own finite statistics."""

    @property
    def coverage(self) -> float:
        """The fraction of the design's classes that were matched to the suspect's labels."""


@dataclass(frozen=True)
class TestDescription:
    """The public facts of a design, which a report states and an audit checks."""

    __test__ = False  # Not a test case, for pytest.

    test: TestKind
    marks: int  # The number of triggers or signs that one copy draws.
    candidates: int | None = None  # The size of the pool of triggers, if there is one.


@dataclass(frozen=True)
class ResultDetails:
    """The private details of one copy's result."""

    success_rate: float  # How often the suspect answered as the assignment predicts.
    decoy_rate: float  # The same for what was not drawn.
    description: str  # One sentence that says what those two rates count.
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Image.Image]]
    draw_plot: Callable[[Axes], None]


class Design[Assignment, ResponsesT: Responses](ABC):
    """Everything that is fixed before the draw. Its payload is hashed into the commitment."""

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def queries(self) -> QueryTable: ...

    @property
    @abstractmethod
    def min_p_value(self) -> float:
        """The smallest result of `compute_p_value`."""

    @abstractmethod
    def to_payload(self) -> Payload: ...

    @abstractmethod
    def describe_test(self) -> TestDescription: ...

    @abstractmethod
    def render_queries(self, indices: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
        """Yield each index with its image, consuming `indices` lazily."""

    @abstractmethod
    def measure_responses(self, transcript: Transcript) -> ResponsesT:
        """Accept any transcript, even one without a reply."""

    @abstractmethod
    def draw_assignment(self, stream: KeyedStream) -> Assignment: ...

    @abstractmethod
    def compute_p_value(self, responses: ResponsesT, assignment: Assignment) -> float:
        """Return an uncorrected p-value above 0 that is exact over the draw."""

    @abstractmethod
    def describe_result(
        self, responses: ResponsesT, assignment: Assignment, transcript: Transcript
    ) -> ResultDetails: ...


class State(Protocol):
    """What marking and tracing need besides the design. Auditors never see it."""

    def to_payload(self) -> Payload: ...


class InputSpec(Record):
    """The preprocessing of a marked model, for copies of it that state none."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class KeySource:
    """The inputs of key creation."""

    split: Split
    runtime: Runtime
    held_out_digests: Collection[bytes] = ()  # Of the rows of other splits, which never change.
    probes: Split | None = None  # If given, no image of `split` may be sent to a suspect.
    model: LocalModel | None = None
    has_known_preprocessing: bool = False


class AlreadyMarkedError(InputError):
    """A row of the input has a watermark of this key."""


@dataclass(frozen=True)
class Perturb(Replace):
    """A replacement, with what it takes to measure its distortion."""

    file: PerturbedFile


@dataclass(frozen=True)
class Skip(Keep):
    """The row was selected but can't be marked."""

    reason: str


@dataclass
class EditCounts:
    """What one editor did to a whole split."""

    row_count: int = 0
    replaced_count: int = 0
    dropped_count: int = 0
    skipped_counts: Counter[str] = field(default_factory=Counter)  # By `Skip.reason`.
    # Subsets of `RowEditor.listed_digests`: the files that are in the input, those of them that
    # were replaced or dropped, and those that `RowEditor.check_row` recognized in altered form.
    found_digests: set[int] = field(default_factory=set)
    edited_digests: set[int] = field(default_factory=set)
    altered_digests: set[int] = field(default_factory=set)

    def add_edit(self, edit: RowEdit, listed_digest: int | None = None) -> None:
        """Count one row. `listed_digest` is the result of `RowEditor.find_listed_digest`."""
        self.row_count += 1
        self.replaced_count += isinstance(edit, Replace)
        self.dropped_count += isinstance(edit, Drop)
        if isinstance(edit, Skip):
            self.skipped_counts[edit.reason] += 1
        if listed_digest is not None:
            self.found_digests.add(listed_digest)
            if not isinstance(edit, Keep):
                self.edited_digests.add(listed_digest)

    def add_counts(self, other: EditCounts) -> None:
        self.row_count += other.row_count
        self.replaced_count += other.replaced_count
        self.dropped_count += other.dropped_count
        self.skipped_counts += other.skipped_counts
        self.found_digests |= other.found_digests
        self.edited_digests |= other.edited_digests


class RowEditor(ABC):
    """One copy's edits. It is pickled, so it holds neither the secret nor other copies' draws."""

    can_replace: bool = True
    can_drop: bool = False
    uses_labels: bool = True
    # The shortened digests of the unmarked files that `EditCounts` tracks: a few thousand at most.
    listed_digests: frozenset[int] = frozenset()
    # Input that has neither an edit nor a listed file in this many rows is unrelated to the key.
    max_unmarked_row_count: int = 10_000

    @abstractmethod
    def edit_row(self, row: Row) -> RowEdit:
        """Return a `Keep`, `Perturb` or `Drop` that depends on `row` alone.

        Raises:
            AlreadyMarkedError: If `row` has a watermark of this key.
            UnusableImageError: If `row` is selected but can't be marked. It is then skipped.
        """

    @abstractmethod
    def check_complete(self, counts: EditCounts) -> float:
        """Return the fraction of the planned evidence that the output has.

        It is also called with the counts of the first rows of a split, so it must not log.

        Raises:
            InputError: If too little remains for a detection.
        """

    def find_listed_digest(self, digest: bytes) -> int | None:
        return short if (short := shorten_digest(digest)) in self.listed_digests else None

    def is_dropped(self, row: Row) -> bool:
        return isinstance(self.edit_row(row), Drop)

    def needs_row_check(self, counts: EditCounts) -> bool:
        """Return whether the input may have altered forms of listed files, given those found."""
        return False

    def check_row(self, row: Row, counts: EditCounts) -> None:  # noqa: B027
        """Update `counts.altered_digests`, and raise `InputError` if the input was altered."""

    def needs_trace(self, counts: EditCounts) -> bool:
        """Return whether the input lacks so many listed files that it may be an earlier copy."""
        return False

    def check_unrecorded(self, rows: Iterable[Row]) -> None:  # noqa: B027
        """Raise `AlreadyMarkedError` if `rows` are a copy, even one that the record lacks."""

    def is_altered(self, row: Row) -> bool:
        """Return whether `row` shows one of the key's images in other bytes, yet can be marked."""
        return False

    def describe_missing_rows(self, counts: EditCounts) -> list[str]:
        """Return a private description of each planned row that the input lacks."""
        return []


class TriggerSet(Protocol):
    """One copy's triggers of a model key, as labeled rows. It is pickled like a `RowEditor`."""

    def convert_table(self, table: pa.Table, columns: Columns) -> pa.Table:
        """Give each readable row a trigger and that trigger's label."""

    def extend_labels(self, dataset: Dataset, columns: Columns) -> Dataset:
        """Return `dataset` with a label feature that can hold the label of each trigger."""


@dataclass(frozen=True)
class TrainingSchedule:
    step_count: int
    rows_per_step: int  # Over all processes and accumulated batches.
    is_resumed: bool
    rate: float | None  # The fraction of each batch to mark; None lets the editor choose.


@dataclass(frozen=True)
class EvaluationBatch:
    """Unmarked, normalized training rows with class indices, and the model that is trained."""

    inputs: Tensor
    labels: Tensor
    compute_logits: Callable[[Tensor], Tensor]


class BatchEditor(ABC):
    """One copy's edits to training batches. Loader workers receive it, so it holds no secret."""

    input_spec: InputSpec
    output_count: int
    extra_class_name: str | None = None  # The name of the last output, if the key adds one.

    @abstractmethod
    def compute_digest(self) -> bytes:
        """Return a value that is equal in all processes exactly if their assignments are."""

    @abstractmethod
    def start_training(self, schedule: TrainingSchedule, batch: EvaluationBatch) -> None:
        """This is called before `edit_batch`, and before loader workers start."""

    @abstractmethod
    def edit_batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return marked copies. `labels` are indices or probabilities. It may run in a worker."""

    @abstractmethod
    def finish_step(self, step: int, batch: EvaluationBatch) -> None: ...

    @abstractmethod
    def measure_trigger_accuracy(self, batch: EvaluationBatch) -> float: ...

    @abstractmethod
    def find_embedding_failure(self, batch: EvaluationBatch) -> str | None:
        """Return the cause and the remedy if the final model has not learned the watermark."""


@dataclass(frozen=True)
class TraceResponses[Assignment]:
    """What was measured in leaked files, without an assignment."""

    match_count: int  # The rows of the key that were recognized.
    compute_p_value: Callable[[Assignment], float]
    # The same test without the evidence of dropped rows, if the scheme drops any.
    compute_pixel_p_value: Callable[[Assignment], float] | None = None


class Scheme[DesignT: Design[Any, Any], StateT: State, Assignment](ABC):
    """Creates, loads and applies designs. Importing it must not import torch."""

    artifact: ClassVar[ArtifactKind] = "dataset"
    config_class: type[Record]  # Its fields are the scheme's keyword options.

    @abstractmethod
    def create_design(self, source: KeySource, config: Any) -> tuple[DesignT, StateT]: ...

    @abstractmethod
    def load_design(self, payload: Payload) -> DesignT:
        """Validate fully: an auditor loads designs from an owner who may be dishonest."""

    @abstractmethod
    def load_state(self, payload: Payload) -> StateT: ...

    @abstractmethod
    def describe_plan(self, design: DesignT, state: StateT) -> Mapping[str, int | float]:
        """Return the figures that `keygen` and `info` print, such as `carriers`."""

    def get_input_spec(self, design: DesignT, state: StateT) -> InputSpec | None:
        return None

    def render_picture(self, design: DesignT, state: StateT) -> Image.Image | None:
        """Return a private picture of the key, which `keygen` saves beside it."""
        return None

    def render_examples(
        self, design: DesignT, assignment: Assignment
    ) -> list[tuple[Pixels, Pixels]]:
        """For a model scheme, return images without and with one copy's triggers."""
        return []

    def create_row_editor(
        self, design: DesignT, state: StateT, assignment: Assignment, new_rows: Split | None = None
    ) -> RowEditor:
        """`new_rows` is the input, if the owner declares that it has rows newer than the key."""
        raise InputError("This is a model key. Create a dataset key to mark a dataset.")

    def create_trigger_set(self, design: DesignT, assignment: Assignment) -> TriggerSet:
        raise InputError("`trigger_rows` needs a model key. Leave it out with a dataset key.")

    def create_batch_editor(
        self, design: DesignT, state: StateT, assignment: Assignment, input_spec: InputSpec
    ) -> BatchEditor:
        """A model scheme implements this. `input_spec` describes the training batches."""
        raise NotImplementedError

    def trace_rows(
        self, design: DesignT, state: StateT, rows: Iterable[Row]
    ) -> TraceResponses[Assignment]:
        raise InputError("This is a model key. Only a dataset key can trace files.")
