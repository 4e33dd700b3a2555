"""The filter scheme's queries and weights. Stored keys and reports depend on this arithmetic."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hf_dwm.data.images import Pixels, add_perturbation
from hf_dwm.schemes.filter.perturbation import FilterBank, combine_filters, compute_direction
from hf_dwm.schemes.sign_test.design import SignPart
from hf_dwm.schemes.sign_test.images import QueryImages, limit_label_votes
from hf_dwm.scoring.class_scores import ClassScores
from hf_dwm.scoring.transcript import QueryTable, Transcript
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record, require_condition
from hf_dwm.statistics.sign_flip import Weights

MAX_KERNEL_SIZE = 7


class FilterPlan(Record):
    """Its fields are the stored format."""

    classes: tuple[str, ...]
    marked_classes: tuple[int, ...] = Field(min_length=2)
    amplitude: float = Field(gt=0, le=128)  # The root mean square of a query's change, in levels.


@dataclass(frozen=True, eq=False, repr=False)
class FilterPart(SignPart):
    """Each row of `query_signs` gives two queries: a probe plus and minus that sum of filters."""

    plan: FilterPlan
    bank: FilterBank
    images: QueryImages
    query_signs: NDArray[np.int8]

    @classmethod
    def from_payload(cls, payload: Payload) -> FilterPart:
        plan = FilterPlan.model_validate(payload.header["plan"])
        bank, signs = (payload.get_part("plan").tensors[name] for name in ("bank", "query_signs"))
        size, marked = bank.shape[1], set(plan.marked_classes)
        for condition, expected in (
            (bank.dtype == np.float32 and np.isfinite(bank).all(), "finite filters"),
            (bank.shape[1:] == (size, size, 3, 3), "square RGB kernels"),
            (size % 2 and size <= MAX_KERNEL_SIZE, "kernels of an odd size up to 7"),
            (
                signs.dtype == np.int8 and signs.shape[1:] == bank.shape[:1],
                "a sign for each filter",
            ),
            (signs.size and (np.abs(signs) == 1).all(), "signs of -1 or 1"),
            (len(marked) == len(plan.marked_classes), "distinct marked classes"),
            (marked <= set(range(len(plan.classes))), "known marked classes"),
        ):
            require_condition(condition, expected)
        images = QueryImages.from_payload(payload.get_part("images"), len(plan.classes))
        return cls(plan, bank, images, signs)

    def to_payload(self) -> Payload:
        header = self.plan.model_dump(mode="json")
        plan = Payload(header, {"bank": self.bank, "query_signs": self.query_signs})
        return Payload.from_parts({"plan": plan, "images": self.images.to_payload()})

    @property
    def classes(self) -> tuple[str, ...]:
        return self.plan.classes

    @property
    def sign_count(self) -> int:
        return len(self.plan.marked_classes) * len(self.bank)

    @cached_property
    def queries(self) -> QueryTable:
        rows = np.arange(len(self.query_signs))
        amplitudes = np.tile([self.plan.amplitude, -self.plan.amplitude], len(rows))
        probes = rows % self.images.probe_count
        return self.images.build_query_table(
            probes.repeat(2), rows.repeat(2), amplitudes, group_size=2
        )

    def render_query(self, index: int) -> Pixels:
        queries = self.queries
        pixels: Pixels = self.images.pixels[queries.image_indices[index]]
        if queries.is_reference[index]:
            return pixels
        kernel = combine_filters(self.bank, self.query_signs[queries.perturbation_indices[index]])
        perturbation = float(queries.amplitudes[index]) * compute_direction(pixels, kernel)
        return add_perturbation(pixels, perturbation)

    def measure_weights(self, transcript: Transcript) -> tuple[Weights, float]:
        """Return each marked class's response to each filter, relative to the other classes'."""
        start, class_indices = self.images.reference_count, self.plan.marked_classes
        scores = ClassScores.from_replies(
            transcript.replies, limit_label_votes(self.queries), self.classes, class_indices
        )
        values = scores.values[start:].reshape(len(self.query_signs), 2, -1)
        is_complete = scores.is_answered[start:].reshape(-1, 2).all(1)
        differences = (values[:, 0] - values[:, 1]) * is_complete[:, None]
        differences -= differences.mean(1, keepdims=True)
        if scores.has_logits:  # Each pair of queries counts alike, however sensitive its probe is.
            differences /= np.sqrt(np.square(differences).sum(1, keepdims=True)).clip(1e-9)
        # The columns of `query_signs` are orthogonal, so this is least squares, up to a factor.
        responses = differences.T @ self.query_signs
        return _compress_spectrum(responses).round(6).ravel(), scores.coverage


def _compress_spectrum(responses: NDArray[np.float64]) -> NDArray[np.float64]:
    """Take the root of the singular values: the largest belong to a model's natural response."""
    left, values, right = np.linalg.svd(responses, full_matrices=False)
    compressed: NDArray[np.float64] = (left * np.sqrt(values * (values > 1e-6))) @ right
    return compressed
