"""The holdout's queries and weights. Stored keys and reports depend on this arithmetic."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import Field

from hf_dwm.data.images import Pixels
from hf_dwm.schemes.sign_test.design import SignPart
from hf_dwm.schemes.sign_test.images import QueryImages, limit_label_votes
from hf_dwm.scoring.class_scores import ClassScores
from hf_dwm.scoring.transcript import QueryTable, Transcript
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record, require_condition
from hf_dwm.statistics.sign_flip import Weights

# Each view's vertical and horizontal shift, in sixteenths of the side. Each is also mirrored.
VIEW_SHIFTS = ((0, 0), (1, 1), (-1, -1), (1, -1), (-1, 1), (0, 2), (0, -2), (2, 0), (-2, 0))
MAX_VIEW_COUNT = 2 * len(VIEW_SHIFTS)


class HoldoutPlan(Record):
    """Its fields are the stored format."""

    classes: tuple[str, ...]
    view_count: int = Field(ge=1, le=MAX_VIEW_COUNT)


@dataclass(frozen=True, eq=False, repr=False)
class HoldoutPart(SignPart):
    """Probes 2i and 2i + 1 are pair i. The sign 1 releases the first, and withholds the second."""

    plan: HoldoutPlan
    images: QueryImages

    @classmethod
    def from_payload(cls, payload: Payload) -> HoldoutPart:
        plan = HoldoutPlan.model_validate(payload.header["plan"])
        images = QueryImages.from_payload(payload.get_part("images"), len(plan.classes))
        require_condition(images.probe_count % 2 == 0, "whole pairs")
        require_condition(images.labels.min() >= 0, "labeled images")
        return cls(plan, images)

    def to_payload(self) -> Payload:
        plan = Payload(self.plan.model_dump(mode="json"), {})
        return Payload.from_parts({"plan": plan, "images": self.images.to_payload()})

    @property
    def classes(self) -> tuple[str, ...]:
        return self.plan.classes

    @property
    def sign_count(self) -> int:
        return self.images.probe_count // 2

    @cached_property
    def queries(self) -> QueryTable:
        views, probes = np.indices((self.plan.view_count, self.images.probe_count)).reshape(2, -1)
        return self.images.build_query_table(probes, views, np.ones(len(views)), group_size=2)

    def render_query(self, index: int) -> Pixels:
        pixels: Pixels = self.images.pixels[self.queries.image_indices[index]]
        shift_index, is_mirrored = divmod(max(self.queries.perturbation_indices[index], 0), 2)
        for axis, shift in enumerate(VIEW_SHIFTS[shift_index]):
            last = pixels.shape[axis] - 1
            positions = np.abs(np.arange(last + 1) + shift * max((last + 1) // 16, 1))
            pixels = pixels.take(last - np.abs(last - positions), axis)
        return pixels[:, ::-1] if is_mirrored else pixels

    def measure_weights(self, transcript: Transcript) -> tuple[Weights, float]:
        """Return the first row's score minus the second's, summed over the views."""
        queries, start = self.queries, self.images.reference_count
        class_indices, columns = np.unique(queries.labels, return_inverse=True)
        scores = ClassScores.from_replies(
            transcript.replies, limit_label_votes(queries), self.classes, class_indices.tolist()
        )
        is_own = columns[:, None] == np.arange(len(class_indices))
        values = scores.values[is_own]
        if scores.has_logits and len(class_indices) > 1 and scores.is_answered[start:].any():
            max_other_score = np.where(is_own, -np.inf, scores.values).max(1)
            margins = np.where(values < 0, values, -max_other_score)
            scale = np.median(np.abs(margins[start:][scores.is_answered[start:]]))
            # Limits the influence of outliers.
            values = margins / np.hypot(margins, max(scale, 1e-9))
        shape = (self.plan.view_count, self.sign_count, 2)
        differences = -np.diff(values[start:].reshape(shape))[..., 0]
        is_complete = scores.is_answered[start:].reshape(shape).all(2)
        return (differences * is_complete).sum(0), scores.coverage
