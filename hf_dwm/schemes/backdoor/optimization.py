"""Joint projected gradient descent on all triggers, under compression, cropping and flipping."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from hf_dwm.data.images import LUMA, decode_image, encode_image, open_image
from hf_dwm.schemes.backdoor.calibration import PsnrTarget
from hf_dwm.schemes.trigger_test.patterns import Pattern
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample
from hf_dwm.training.augmentation import apply_shift_and_flip, to_tensor
from hf_dwm.utils.device import to_channel_tensor, use_fast_precision
from hf_dwm.utils.progress import show_progress

TILE_SIDE = 8
TILE_REPEAT_COUNT = 10  # Along the short side of a high-resolution image.
RECOMPRESSION_PROBABILITY = 0.25  # Any dataset may be saved as JPEG before training.
CROP_SIDE = 64  # Tiles repeat, so a quarter of the image is as informative as all of it.
IMAGES_PER_JPEG = 512  # Keeps a stack of images within JPEG's size limit.


@dataclass(frozen=True)
class TriggerGenerationResult:
    triggers: Pattern
    priority: NDArray[np.floating]  # For each row of the sample; the highest become carriers.
    psnr: PsnrTarget | None = None
    # Optimizes the given triggers again for each of the given rows.
    refine_triggers: Callable[[Pattern, list[int]], Pattern] | None = None
    classify: Callable[[Tensor], Tensor] | None = None  # Logits for the classes in the sample.


@dataclass(frozen=True)
class TriggerRenderer:
    """Adds triggers to images, and simulates the codec and a suspect's augmentation."""

    side: int
    channel_count: int
    is_tiled: bool
    is_lossy: bool

    @classmethod
    def from_sample(cls, sample: DatasetSample) -> TriggerRenderer:
        rows = range(0, len(sample.store), max(len(sample.store) // 16, 1))
        formats = [open_image(sample.store.read_bytes(row), 8).format for row in rows]
        is_lossy = sum(name in ("JPEG", "MPO", "WEBP") for name in formats) > len(formats) / 2
        is_tiled = not sample.statistics.is_low_resolution
        return cls(sample.side, sample.channel_count, is_tiled, is_lossy)

    @property
    def repeat_count(self) -> int:
        return TILE_REPEAT_COUNT if self.is_tiled else 0

    @property
    def trigger_shape(self) -> tuple[int, int, int]:
        side = TILE_SIDE if self.is_tiled else self.side
        return self.channel_count, side, side

    @property
    def view_side(self) -> int:
        return CROP_SIDE if self.is_tiled else self.side

    def render_views(self, images: Tensor, triggers: Tensor, generator: torch.Generator) -> Tensor:
        """Return each image with its trigger, after the codec, a crop, a zoom and a random flip."""
        if self.is_tiled:
            side = int(torch.randint(CROP_SIDE * 5 // 8, CROP_SIDE + 1, (), generator=generator))
            top, left = torch.randint(self.side - side + 1, (2,), generator=generator).tolist()
            window = (..., slice(top, top + side), slice(left, left + side))
            tiled = triggers.repeat(1, 1, TILE_REPEAT_COUNT, TILE_REPEAT_COUNT)
            tiled = functional.interpolate(tiled, self.side, mode="bilinear")
            images, triggers = images[window], tiled[window]
        is_compressed = (
            self.is_lossy or torch.rand((), generator=generator) < RECOMPRESSION_PROBABILITY
        )
        if is_compressed and self.channel_count == 3:
            triggers = _subsample_chroma(triggers)
        marked = (images + triggers).clamp(0, 1)
        if self.is_lossy and marked.device.type == "cpu":  # It would synchronize other devices.
            marked = marked + (_apply_jpeg(marked.detach()) - marked).detach()
        if self.is_tiled:
            marked = functional.interpolate(marked, CROP_SIDE, mode="bilinear")
        return apply_shift_and_flip(marked, generator=generator)


def _subsample_chroma(triggers: Tensor) -> Tensor:
    weights = to_channel_tensor(LUMA.tolist(), triggers)
    luma = (triggers * weights).sum(1, keepdim=True)
    chroma = functional.avg_pool2d(triggers - luma, 2, ceil_mode=True)
    return luma + functional.interpolate(chroma, triggers.shape[-2:], mode="bilinear")


def _apply_jpeg(batch: Tensor) -> Tensor:
    """Encode and decode the batch, stacked vertically into few files."""
    levels = batch.mul(255).round().byte().permute(0, 2, 3, 1)
    stacks = (Image.fromarray(part.flatten(0, 1).numpy()) for part in levels.split(IMAGES_PER_JPEG))
    files = (encode_image(stack, "JPEG", quality=85, subsampling=0) for stack in stacks)
    return to_tensor(np.concatenate([decode_image(data) for data in files]).reshape(levels.shape))


def run_projected_gradient_descent(
    initial_values: Tensor,
    compute_loss: Callable[[Tensor], Tensor],
    budget: int,
    step_count: int,
    runtime: Runtime,
    learning_rate: float = 0.2,
) -> Tensor:
    """Minimize the loss over triggers within `budget` levels. Values are fractions of `budget`."""
    values = initial_values.to(runtime.device).clone().requires_grad_()
    optimizer = torch.optim.Adam([values], lr=learning_rate, eps=1e-20)
    for step in show_progress(range(step_count), "Optimizing triggers", unit="step"):
        optimizer.param_groups[0]["lr"] = learning_rate * min(2 * (1 - step / step_count), 1)
        with use_fast_precision(runtime.device):
            loss = compute_loss(values * (budget / 255))
        runtime.accelerator.backward(loss)
        values.grad = runtime.accelerator.reduce(values.grad, "mean")
        optimizer.step()
        optimizer.zero_grad()
        values.data.clamp_(-1, 1)
    return values.detach()


def to_levels(values: Tensor, budget: int) -> Pattern:
    return (values * budget).round().to(torch.int8).movedim(-3, -1).contiguous().cpu().numpy()
