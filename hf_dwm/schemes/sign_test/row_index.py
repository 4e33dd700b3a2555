"""Recognizing a key's rows in other files, also after resizing and recompression."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hf_dwm.data.images import Pixels, UnusableImageError, decode_image
from hf_dwm.data.rows import compute_digest, shorten_digest
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import require_condition

OUTLINE_SIDE = 6
OUTLINE_LENGTH = 3 * OUTLINE_SIDE**2
DECODED_SIDE = 128
NOT_SAMPLED = -1
HELD_OUT = -2
MAX_MATCH_DISTANCE = 3.0  # The root mean square between two outlines of one image, in levels.


@dataclass(frozen=True)
class RowMatch:
    index: int | None  # Among the sampled rows; None for any other row.
    is_identical: bool  # The file has the bytes that the key was created from.
    is_held_out: bool = False  # It was in a split that must not change.


@dataclass(frozen=True, eq=False, repr=False)
class RowIndex:
    """The digests of a dataset's files, and low-resolution outlines of its sampled rows."""

    digests: NDArray[np.uint64]  # Sorted.
    sample_indices: NDArray[np.int32]  # For each digest; or NOT_SAMPLED, or HELD_OUT.
    outlines: NDArray[np.uint8]

    def __post_init__(self) -> None:
        require_condition(
            self.digests.shape == self.sample_indices.shape, "an index for each digest"
        )
        require_condition(self.outlines.shape[1:] == (OUTLINE_LENGTH,), "outlines")

    @classmethod
    def from_payload(cls, payload: Payload) -> RowIndex:
        tensors = payload.tensors
        return cls(tensors["digests"], tensors["sample_indices"], tensors["outlines"])

    def to_payload(self) -> Payload:
        return Payload(
            {},
            {
                "digests": self.digests,
                "sample_indices": self.sample_indices,
                "outlines": self.outlines,
            },
        )

    def find_row(self, data: bytes) -> RowMatch:
        """Look a file up by its digest, and decode it only if that fails."""
        digest = np.uint64(compute_short_digest(data))
        position = self.digests.searchsorted(digest)
        if position < len(self.digests) and self.digests[position] == digest:
            index = int(self.sample_indices[position])
            return RowMatch(None if index < 0 else index, True, index == HELD_OUT)
        try:
            outline = compute_outline(decode_image(data, DECODED_SIDE))
        except UnusableImageError:
            return RowMatch(None, False)
        candidates, distances = self.find_neighbors(outline, MAX_MATCH_DISTANCE)
        return RowMatch(int(candidates[distances.argmin()]) if len(candidates) else None, False)

    def find_neighbors(
        self, outline: NDArray[np.uint8], max_distance: float
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the sampled rows within `max_distance` of `outline`, and their distances."""
        order, means = self._brightness_order
        # Two outlines are at least as far apart as their means.
        start, end = means.searchsorted(outline.mean() + np.array([-1, 1]) * max_distance)
        differences = self.outlines[order[start:end]].astype(np.float32) - outline
        distances = np.sqrt(np.vecdot(differences, differences) / OUTLINE_LENGTH, dtype=np.float64)
        return order[start:end][distances < max_distance], distances[distances < max_distance]

    @cached_property
    def _brightness_order(self) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        means = self.outlines.mean(1)
        return (order := means.argsort(kind="stable")), means[order]


def compute_short_digest(data: bytes) -> int:
    return shorten_digest(compute_digest(data))


def compute_outline(pixels: Pixels) -> NDArray[np.uint8]:
    size = (OUTLINE_SIDE, OUTLINE_SIDE)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)).ravel()
