"""Which filters leaked files have, from patches of the unmarked rows. It never sees the signs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import Pixels, UnusableImageError, decode_image, resize_image
from hf_dwm.data.rows import Row
from hf_dwm.schemes.filter.perturbation import CANONICAL_SIDE, FilterBank, apply_kernel
from hf_dwm.schemes.sign_test.row_index import RowMatch
from hf_dwm.schemes.sign_test.scheme import PartTracer
from hf_dwm.serialization.container import Payload
from hf_dwm.statistics.sign_flip import Weights

MAX_PATCH_SIDE = 48


@dataclass(frozen=True, eq=False, repr=False)
class Patches:
    """The centers of some marked rows before marking, at the canonical resolution."""

    rows: NDArray[np.int32]  # Indices into the sampled rows.
    sizes: NDArray[np.int32]  # The height and width of each whole image at that resolution.
    pixels: Pixels

    @classmethod
    def from_files(cls, files: dict[int, bytes], side: int) -> Patches:
        side = min(side, MAX_PATCH_SIDE)
        images = [decode_image(data, CANONICAL_SIDE) for data in files.values()]
        sizes = np.array([image.shape[:2] for image in images], np.int32).clip(side)
        pixels = [_crop_patch(image, size, side) for image, size in zip(images, sizes, strict=True)]
        return cls(np.array(list(files), np.int32), sizes, np.stack(pixels))

    @classmethod
    def from_payload(cls, payload: Payload) -> Patches:
        return cls(payload.tensors["rows"], payload.tensors["sizes"], payload.tensors["pixels"])

    def to_payload(self) -> Payload:
        return Payload({}, {"rows": self.rows, "sizes": self.sizes, "pixels": self.pixels})


class FilterTracer(PartTracer):
    def __init__(
        self, bank: FilterBank, patches: Patches, columns: NDArray[np.integer], class_count: int
    ) -> None:
        """`columns` has each sampled row's position among the marked classes."""
        self.patches, self.columns = patches, columns
        self._kernels = bank.transpose(1, 2, 3, 0, 4).reshape(*bank.shape[1:4], -1)
        self._positions = {row: index for index, row in enumerate(patches.rows.tolist())}
        self._correlations = np.zeros((class_count, len(bank)))
        self._changed_counts = np.zeros(class_count)
        self._match_count = 0

    def add_row(self, row: Row, match: RowMatch) -> None:
        if match.index not in self._positions:
            return
        self._match_count += 1
        if match.is_identical:
            return
        position = self._positions[match.index]
        original = self.patches.pixels[position]
        try:
            pixels = decode_image(row.data, CANONICAL_SIDE)
        except UnusableImageError:
            return
        patch = _crop_patch(pixels, self.patches.sizes[position], len(original))
        change = (patch - original.astype(np.float64)).reshape(-1, 3)
        outputs = apply_kernel(original, self._kernels).reshape(len(change), -1, 3)
        norms = np.sqrt(np.square(outputs).sum((0, 2)) * np.square(change).sum()).clip(1e-9)
        column = self.columns[match.index]
        self._correlations[column] += np.einsum("pkc,pc->k", outputs, change) / norms
        self._changed_counts[column] += 1

    def compute_weights(self) -> tuple[Weights, int]:
        means = self._correlations / self._changed_counts.clip(1)[:, None]
        if (is_seen := self._changed_counts > 0).sum() > 1:
            # Resizing and recompression act like one more filter, the same for all classes.
            means[is_seen] -= means[is_seen].mean(0)
        return means.round(4).ravel(), self._match_count


def _crop_patch(pixels: Pixels, size: NDArray[np.int32], side: int) -> Pixels:
    height, width = size.tolist()
    top, left = (height - side) // 2, (width - side) // 2
    return resize_image(pixels, height, width)[top : top + side, left : left + side]
