"""Collating stored images into augmented, normalized batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_dwm.data.images import Pixels, crop_center
from hf_dwm.data.store import ImageStore
from hf_dwm.training.augmentation import apply_random_resized_crop, apply_shift_and_flip, to_tensor
from hf_dwm.utils.device import to_channel_tensor

MAX_ASPECT_RATIO = 3  # Limits the padding that one wide image adds to its batch.


@dataclass(frozen=True)
class ImageCollator:
    """Collates (pixels, class name) rows into `pixel_values` and `labels`.

    Attributes:
        class_ids: The index of each class name.
        size: The side of the model's input.
        mean: The normalization mean of each channel.
        std: The normalization standard deviation of each channel.
        low_resolution_side: The side of low-resolution images, which are shifted. If None, images
            get random resized crops.
        flips: Whether augmentation includes horizontal flips.
        augment: Whether to augment, or else take center crops.
        device: Where images are augmented. Labels stay on the CPU.
    """

    class_ids: Mapping[str, int]
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    low_resolution_side: int | None
    flips: bool = True
    augment: bool = True
    device: torch.device | None = None

    def __call__(self, rows: Sequence[tuple[Pixels, str]]) -> dict[str, Tensor]:
        pixels = self._collate_images([image for image, _ in rows])
        mean, std = to_channel_tensor(self.mean, pixels), to_channel_tensor(self.std, pixels)
        return {
            "pixel_values": ((pixels - mean) / std).contiguous(memory_format=torch.channels_last),
            "labels": torch.tensor([self.class_ids[label] for _, label in rows]),
        }

    def _collate_images(self, images: list[Pixels]) -> Tensor:
        if self.augment and not self.low_resolution_side:
            return apply_random_resized_crop(
                [*map(_limit_aspect_ratio, images)], self.size, self.flips, self.device
            )
        side = self.low_resolution_side or self.size
        batch = to_tensor([_crop_to_square(image, side) for image in images], self.device)
        if self.augment:
            batch = apply_shift_and_flip(batch, self.flips)
        if side != self.size:
            batch = functional.interpolate(batch, self.size, mode="bilinear", antialias=True)
        return batch


def load_onto_device(store: ImageStore, device: torch.device) -> list[tuple[Tensor, str]]:
    """Return low-resolution rows as views of one tensor on `device`, to avoid per-step copies."""
    side = store.short_side
    squares = [_crop_to_square(store[index][0], side) for index in range(len(store))]
    return list(zip(torch.from_numpy(np.stack(squares)).to(device), store.labels, strict=True))


def _crop_to_square(image: Pixels, side: int) -> Pixels:
    return image if image.shape[:2] == (side, side) else crop_center(image, side, side)


def _limit_aspect_ratio(image: Pixels) -> Pixels:
    max_side = MAX_ASPECT_RATIO * min(image.shape[:2])
    top, left = (max(side - max_side, 0) // 2 for side in image.shape[:2])
    return image[top : top + max_side, left : left + max_side]
