"""Augmentation of whole batches. Tensors are (batch, channel, height, width)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_dwm.data.images import Pixels
from hf_dwm.utils.device import move_to_device

MIN_CROP_AREA_FRACTION = 0.08


def to_tensor(
    images: Sequence[Pixels | Tensor] | Pixels | Tensor, device: torch.device | None = None
) -> Tensor:
    """Stack equally sized uint8 images, copy them to `device`, and scale them to [0, 1]."""
    if not isinstance(images, Tensor):
        are_tensors = isinstance(images[0], Tensor)
        images = torch.stack(images) if are_tensors else torch.from_numpy(np.stack(images))  # type: ignore[arg-type]
    return move_to_device(images, device).permute(0, 3, 1, 2).float().div_(255)


def apply_shift_and_flip(
    batch: Tensor,
    flips: bool = True,
    generator: torch.Generator | None = None,
    shift_divisor: int = 8,
) -> Tensor:
    """Crop randomly after reflection padding by side // `shift_divisor`. Differentiable."""
    count, channels, height, width = batch.shape
    rows = _sample_shifted_indices(count, height, height // shift_divisor, generator)
    columns = _sample_shifted_indices(count, width, width // shift_divisor, generator)
    if flips:
        is_flipped = torch.rand(count, 1, generator=generator) < 0.5
        columns = torch.where(is_flipped, columns.flip(1), columns)
    row_offsets = torch.arange(count)[:, None, None] * height
    indices = (row_offsets + rows[:, :, None]) * width + columns[:, None, :]
    pixels = batch.permute(0, 2, 3, 1).reshape(-1, channels)
    shifted = pixels.index_select(0, move_to_device(indices.flatten(), batch.device))
    return shifted.view(count, height, width, channels).permute(0, 3, 1, 2)


def _sample_shifted_indices(
    count: int, side: int, max_shift: int, generator: torch.Generator | None
) -> Tensor:
    shifts = torch.randint(-max_shift, max_shift + 1, (count, 1), generator=generator)
    indices = (torch.arange(side) + shifts).abs()
    return side - 1 - (side - 1 - indices).abs()


def apply_random_resized_crop(
    images: Sequence[Pixels], size: int, flips: bool = True, device: torch.device | None = None
) -> Tensor:
    """Apply Inception-style random crops to images of mixed sizes, in one resampling call."""
    shapes = torch.tensor([image.shape[1::-1] for image in images])  # Width, height.
    canvas_width, canvas_height = shapes.amax(0).tolist()
    canvas = np.zeros((len(images), canvas_height, canvas_width, 3), np.uint8)
    for target, image in zip(canvas, images, strict=True):
        target[: image.shape[0], : image.shape[1]] = image

    area = shapes.prod(1) * torch.empty(len(images)).uniform_(MIN_CROP_AREA_FRACTION, 1)
    aspect = torch.empty(len(images)).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt().minimum(shapes)
    centers = sides / 2 + torch.rand_like(sides) * (shapes - sides)
    extent = torch.tensor([canvas_width, canvas_height])
    scales = (sides - 1) / extent
    if flips:
        scales[:, 0] *= torch.randint(2, (len(images),)) * 2 - 1
    theta = torch.cat([torch.diag_embed(scales), (2 * centers / extent - 1)[:, :, None]], 2)
    theta = move_to_device(theta, device)
    grid = functional.affine_grid(theta, [len(images), 3, size, size], align_corners=False)
    return functional.grid_sample(to_tensor(canvas, device), grid, "bilinear", "border", False)
