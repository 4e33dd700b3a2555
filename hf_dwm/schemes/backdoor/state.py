"""The rows that a dataset key reserves for its triggers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import Pixels
from hf_dwm.schemes.trigger_test.patterns import Pattern
from hf_dwm.schemes.trigger_test.pool import Mark
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import require_condition


@dataclass(frozen=True, eq=False, repr=False)
class Carriers:
    """The rows for each possible mark, whichever trigger is drawn for it."""

    digests: NDArray[np.uint8]
    mark_assignments: NDArray[np.int32]  # Each row's class and `Mark.index_in_class`.
    previews: Pixels  # Of the unmarked rows, to recognize them after resizing.
    dataset_row_count: int
    refined_triggers: Pattern | None = None  # Each trigger, optimized again for each row.

    def __post_init__(self) -> None:
        row_count = len(self.digests)
        require_condition(self.digests.shape == (row_count, 16), "128-bit digests")
        require_condition(self.mark_assignments.shape == (row_count, 2), "a mark for each carrier")
        require_condition(self.previews.ndim == 4 and len(self.previews) == row_count, "previews")

    @classmethod
    def from_payload(cls, payload: Payload) -> Carriers:
        tensors = payload.tensors
        return cls(
            tensors["digests"],
            tensors["slots"],
            tensors["thumbnails"],
            int(tensors["dataset_rows"][0]),
            tensors.get("refined"),
        )

    def to_payload(self) -> Payload:
        tensors: dict[str, np.ndarray | None] = {
            "digests": self.digests,
            "slots": self.mark_assignments,
            "thumbnails": self.previews,
            "dataset_rows": np.array([self.dataset_row_count], np.int64),
            "refined": self.refined_triggers,
        }
        return Payload({}, {name: item for name, item in tensors.items() if item is not None})

    def find_rows(self, mark: Mark) -> NDArray[np.intp]:
        return np.flatnonzero((self.mark_assignments == (mark.label, mark.index_in_class)).all(1))

    @property
    def rows_per_mark(self) -> int:
        return len(self.mark_assignments) // len(np.unique(self.mark_assignments, axis=0))
