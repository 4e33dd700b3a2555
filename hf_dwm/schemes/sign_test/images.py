"""The stack of labeled images that a part's queries are made from."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import Pixels
from hf_dwm.schemes.sign_test.design import INTERIM_QUERY_COUNT
from hf_dwm.scoring.transcript import QueryTable
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import require_condition

MAX_QUERY_COUNT = 65_536
MAX_VOTING_QUERY_COUNT = 16  # Of each class's perturbed queries. Together they make one vote.


@dataclass(frozen=True, eq=False, repr=False)
class QueryImages:
    """First the reference images, which are sent as they are, and then the probes."""

    pixels: Pixels
    labels: NDArray[np.int32]  # -1 where the class is unknown.
    reference_count: int

    @classmethod
    def from_payload(cls, payload: Payload, class_count: int) -> QueryImages:
        pixels, labels = payload.tensors["pixels"], payload.tensors["labels"]
        reference_count = int(payload.header["reference_count"])
        require_condition(pixels.dtype == np.uint8 and pixels.shape[3:] == (3,), "RGB images")
        require_condition(labels.dtype == np.int32 and labels.shape == pixels.shape[:1], "labels")
        require_condition(-1 <= labels.min() <= labels.max() < class_count, "known labels")
        require_condition(0 < reference_count < len(labels), "reference images and probes")
        return cls(pixels, labels, reference_count)

    def to_payload(self) -> Payload:
        header = {"reference_count": self.reference_count}
        return Payload(header, {"pixels": self.pixels, "labels": self.labels})

    @property
    def probe_count(self) -> int:
        return len(self.labels) - self.reference_count

    @cached_property
    def is_gray(self) -> bool:
        return all((image == image[..., :1]).all() for image in self.pixels)

    def build_query_table(
        self,
        probe_indices: NDArray[np.integer],
        perturbation_indices: NDArray[np.integer],
        amplitudes: NDArray[np.floating],
        group_size: int,
    ) -> QueryTable:
        """Return the reference queries, and then one for each entry of the arguments.

        If the table is long enough, its first groups of `group_size` form an interim analysis.
        """
        count = self.reference_count
        image_indices = np.r_[np.arange(count), count + probe_indices]
        require_condition(len(image_indices) <= MAX_QUERY_COUNT, "at most 65,536 queries")
        group_count = (INTERIM_QUERY_COUNT - count) // group_size
        has_interim = 0 < 2 * group_count * group_size <= len(probe_indices)
        interim_count = count + group_count * group_size if has_interim else 0
        return QueryTable(
            image_indices=image_indices,
            perturbation_indices=np.r_[np.full(count, -1), perturbation_indices],
            amplitudes=np.r_[np.zeros(count), amplitudes],
            labels=self.labels[image_indices],
            is_reference=np.arange(len(image_indices)) < count,
            is_interim=np.arange(len(image_indices)) < interim_count,
        )


def limit_label_votes(queries: QueryTable) -> QueryTable:
    """Unlabel most perturbed queries, so that errors on hard probes can't outvote references."""
    ranks = rank_within_class(np.where(queries.is_reference, -1, queries.labels))
    is_voting = queries.is_reference | (ranks < MAX_VOTING_QUERY_COUNT)
    return replace(queries, labels=np.where(is_voting, queries.labels, -1))


def rank_within_class(labels: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return, for each entry, the number of earlier entries with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks
