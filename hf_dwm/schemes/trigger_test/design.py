"""The decoy test behind the `Design` interface."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from hf_dwm.schemes.base import ArtifactKind, Design, ResultDetails, TestDescription
from hf_dwm.schemes.trigger_test.pool import Mark, QueryPlan, Statistic, TriggerPool
from hf_dwm.schemes.trigger_test.scoring import TriggerResponses, measure_trigger_responses
from hf_dwm.scoring.transcript import QueryTable, Transcript
from hf_dwm.serialization import v1
from hf_dwm.serialization.container import Payload
from hf_dwm.statistics.keyed_stream import KeyedStream
from hf_dwm.statistics.rank_product import (
    MarkIndices,
    ResponseMatrix,
    compute_rank_product_p_value,
    compute_ranks,
)
from hf_dwm.statistics.score_sum import compute_score_sum_p_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Marks = tuple[Mark, ...]

# From a tensor's stored name to the attribute of `TriggerPool`.
TENSOR_ATTRIBUTES = {
    "triggers": "triggers",
    "probes": "probes",
    "probe_labels": "probe_labels",
    "baseline": "baseline",
    "originals": "carrier_images",
    "original_labels": "carrier_labels",
}


@dataclass(frozen=True, eq=False, repr=False)
class TriggerDesign(Design[Marks, TriggerResponses]):
    """Its payload has the same fields in format versions 1 and 2."""

    pool: TriggerPool
    artifact: ArtifactKind
    method: str

    @classmethod
    def from_payload(cls, payload: Payload) -> TriggerDesign:
        header = v1.PoolHeader.model_validate(payload.header)
        plan = QueryPlan(
            mark_count=header.plan.marks,
            amplitudes=header.plan.amplitudes,
            contrast=header.plan.contrast,
            zoom=header.plan.zoom,
            statistic=header.plan.statistic,
            interim_image_count=header.plan.early,
        )
        tensors = {TENSOR_ATTRIBUTES[name]: tensor for name, tensor in payload.tensors.items()}
        pool = TriggerPool(header.classes, header.targets, header.repeats, plan, **tensors)
        return cls(pool, header.kind, header.method)

    def to_payload(self) -> Payload:
        pool, plan = self.pool, self.pool.plan
        header = v1.PoolHeader(
            kind=self.artifact,
            method=self.method,
            classes=pool.classes,
            targets=pool.targets,
            repeats=pool.repeat_count,
            plan=v1.Plan(
                marks=plan.mark_count,
                amplitudes=plan.amplitudes,
                contrast=plan.contrast,
                zoom=plan.zoom,
                statistic=plan.statistic,
                early=plan.interim_image_count,
            ),
        )
        tensors = {
            name: tensor
            for name, attribute in TENSOR_ATTRIBUTES.items()
            if (tensor := getattr(pool, attribute)) is not None
        }
        return Payload(header.model_dump(mode="json"), tensors)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.pool.classes

    @property
    def queries(self) -> QueryTable:
        return self.pool.queries

    @property
    def min_p_value(self) -> float:
        return self.pool.plan.compute_min_p_value(len(self.pool.triggers), len(self.pool.targets))

    def describe_test(self) -> TestDescription:
        return TestDescription("decoy", self.pool.plan.mark_count, len(self.pool.triggers))

    def render_queries(self, indices: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
        return self.pool.render_queries(indices)

    def measure_responses(self, transcript: Transcript) -> TriggerResponses:
        return measure_trigger_responses(self.pool, transcript)

    def draw_assignment(self, stream: KeyedStream) -> Marks:
        pool = self.pool
        return draw_marks(stream, len(pool.triggers), pool.plan.mark_count, pool.targets)

    def compute_p_value(self, responses: TriggerResponses, assignment: Marks) -> float:
        indices = self._get_mark_indices(assignment)
        return compute_decoy_p_value(responses.matrix, indices, self.pool.plan.statistic)

    def describe_result(
        self, responses: TriggerResponses, assignment: Marks, transcript: Transcript
    ) -> ResultDetails:
        indices = self._get_mark_indices(assignment)
        triggers, columns = np.array(indices).T
        hit_rates = responses.hit_rates[triggers, columns]
        examples = self.render_queries(map(self._find_example_query, assignment))
        rows = [
            (
                self.pool.get_class_name(mark.label),
                f"{hit_rate:.0%}",
                str(rank),
                image,
                reply.labels[0] if (reply := transcript.replies[index]) else "no answer",
            )
            for mark, hit_rate, rank, (index, image) in zip(
                assignment,
                hit_rates,
                compute_ranks(responses.matrix, indices),
                examples,
                strict=True,
            )
        ]
        return ResultDetails(
            success_rate=float(hit_rates.mean()),
            decoy_rate=float(np.delete(responses.hit_rates, triggers, 0)[:, columns].mean()),
            description="Queries answered with a mark's class, under its trigger and under decoys",
            columns=("Mark's class", "Success rate", "Rank", "Example query", "Answer"),
            rows=rows,
            draw_plot=partial(_plot_marks_and_decoys, responses.matrix, indices),
        )

    def _get_mark_indices(self, marks: Marks) -> MarkIndices:
        return [(mark.trigger, self.pool.targets.index(mark.label)) for mark in marks]

    def _find_example_query(self, mark: Mark) -> int:
        """Return the first query with the mark on one of its carriers, or else on another class."""
        candidates = np.flatnonzero(self.queries.perturbation_indices == mark.trigger)
        is_own_class = self.queries.labels[candidates] == mark.label
        return int(candidates[np.argmax(is_own_class == self.pool.queries_carriers)])


def draw_marks(
    stream: KeyedStream, candidate_count: int, mark_count: int, targets: tuple[int, ...]
) -> Marks:
    """Draw distinct triggers uniformly, and spread them evenly over independently drawn classes."""
    triggers = stream.sample_items("triggers", range(candidate_count), mark_count)
    classes = stream.sample_items("classes", targets, len(targets))
    return tuple(
        Mark(trigger, classes[index % len(classes)], index // len(classes))
        for index, trigger in enumerate(triggers)
    )


def compute_decoy_p_value(
    matrix: ResponseMatrix, marks: MarkIndices, statistic: Statistic
) -> float:
    if statistic == "rank-product-1":
        return compute_rank_product_p_value(compute_ranks(matrix, marks), len(matrix))
    return compute_score_sum_p_value(matrix, marks)


def _plot_marks_and_decoys(matrix: ResponseMatrix, marks: MarkIndices, axes: Axes) -> None:
    triggers, columns = np.array(marks).T
    decoys = np.delete(matrix, triggers, 0)[:, columns]
    positions = np.arange(1, len(marks) + 1)
    jittered = positions + np.linspace(-0.25, 0.25, len(decoys))[:, None]
    axes.scatter(jittered, decoys, 9, "#8a94a0", alpha=0.6, linewidths=0, label="decoys")
    axes.scatter(positions, matrix[triggers, columns], 55, "#c2410c", marker="D", label="mark")
    axes.set(xlabel="Mark", ylabel="Response for the mark's class", xticks=positions)
