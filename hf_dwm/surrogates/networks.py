"""Surrogates for a suspect's model, and their training. All take pixels from 0 to 1."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn
from torch.nn import functional

from hf_dwm.data.images import Pixels
from hf_dwm.models.backbones import create_backbone
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample
from hf_dwm.training.augmentation import apply_shift_and_flip
from hf_dwm.utils.device import use_fast_precision
from hf_dwm.utils.progress import show_progress

DEFAULT_CHECKPOINT = "timm/resnet18.a1_in1k"
BATCH_SIZE = 128
LEARNING_RATE = 0.25
# Progressive resizing: early steps learn coarse features, for which small inputs suffice.
PROGRESSIVE_SIDES = (16, 24, 32)


class NarrowResNet(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
            *(nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        )
        self.middle = BasicBlock(32, 64, 2, downsample_conv(32, 64, 1, 2))
        self.last = BasicBlock(64, 128, 2, downsample_conv(64, 128, 1, 2))
        self.head = nn.Linear(128, class_count)

    def extract_features(self, pixels: Tensor) -> list[Tensor]:
        first = self.stem(pixels * 4 - 2)
        middle = self.middle(first)
        return [maps.mean((2, 3)) for maps in (first, middle, self.last(middle))]

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.extract_features(pixels)[-1])
        return logits


class TimmSurrogate(nn.Module):
    """A timm checkpoint, with its input resized to `size` and normalized."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.size = size
        self.backbone = create_backbone(name, size)
        for field in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[field])
            self.register_buffer(field, values.view(-1, 1, 1))

    def extract_features(self, pixels: Tensor, stages: tuple[int, ...] = (-3, -2)) -> list[Tensor]:
        """Return pooled features. Those of the middle stages transfer to other architectures."""
        maps = self.backbone.forward_intermediates(
            self._preprocess_pixels(pixels),
            indices=stages,
            intermediates_only=True,
            stop_early=True,
        )
        return [feature_map.mean((2, 3)) for feature_map in maps]

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.backbone(self._preprocess_pixels(pixels))
        return logits

    def _preprocess_pixels(self, pixels: Tensor) -> Tensor:
        if pixels.shape[-1] != self.size:
            pixels = functional.interpolate(pixels, self.size, mode="bilinear")
        return ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


Surrogate = NarrowResNet | TimmSurrogate


def get_training_step_count(row_count: int) -> int:
    """Return the steps of 6 epochs of a full sample, or of up to 20 of a smaller one."""
    return max(min(300_000, 20 * row_count) // BATCH_SIZE, 10)


def fit_surrogate(
    model: Surrogate,
    pixels: Pixels,
    labels: NDArray[np.int64],
    step_count: int,
    learning_rate: float,
    runtime: Runtime,
    batch_size: int = BATCH_SIZE,
    sides: Sequence[float] = (math.inf,),
) -> None:
    """Train `model` in place, and leave it in evaluation mode.

    Each of `sides` limits the images' size for an equal part of the steps.
    """
    model.to(runtime.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(
        model.parameters(), learning_rate, 0.9, weight_decay=5e-4, nesterov=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        learning_rate,
        step_count,
        pct_start=0.25,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    prepared_model = runtime.accelerator.prepare_model(model)
    device_pixels, targets = runtime.to_device(pixels), runtime.to_device(labels)
    for step in show_progress(range(step_count), "Training the surrogate", unit="step"):
        images, rows = runtime.sample_batch(device_pixels, batch_size)
        images = apply_shift_and_flip(images, generator=runtime.process_generator)
        if (side := sides[step * len(sides) // step_count]) < images.shape[-1]:
            images = functional.interpolate(images, int(side), mode="bilinear")
        with use_fast_precision(runtime.device):
            logits = prepared_model(images)
        runtime.accelerator.backward(functional.cross_entropy(logits.float(), targets[rows]))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()


def train_surrogate(
    sample: DatasetSample, runtime: Runtime
) -> tuple[NarrowResNet, NDArray[np.float32]]:
    """Return a network trained on `sample`, and its loss on each row."""
    labels = np.unique(sample.labels, return_inverse=True)[1]
    model = NarrowResNet(int(labels.max()) + 1)
    step_count = get_training_step_count(len(labels))
    fit_surrogate(
        model, sample.pixels, labels, step_count, LEARNING_RATE, runtime, sides=PROGRESSIVE_SIDES
    )
    return model, compute_row_losses(
        model, sample.pixels, torch.from_numpy(labels), runtime
    ).numpy()


def compute_row_losses(
    model: Surrogate, pixels: Pixels, labels: Tensor, runtime: Runtime
) -> Tensor:
    logits = runtime.map_batches(pixels, model, "Measuring row hardness").cpu()
    return functional.cross_entropy(logits, labels, reduction="none")


def compute_linear_probe_hardness(
    name: str, sample: DatasetSample, runtime: Runtime
) -> NDArray[np.float32]:
    """Return each row's negated leave-one-out margin in a linear probe on checkpoint `name`."""
    from sklearn.linear_model import RidgeCV

    model = TimmSurrogate(name, max(sample.side, 64)).to(runtime.device).eval()
    pooled = runtime.map_batches(
        sample.pixels,
        lambda batch: model.extract_features(batch, (-1,))[0],
        "Measuring row hardness",
    )
    features = functional.normalize(pooled).cpu()
    is_true_class = sample.labels[:, None] == np.unique(sample.labels)
    # With a scorer, RidgeCV keeps leave-one-out predictions instead of their errors.
    probe = RidgeCV([0.5], scoring="neg_mean_squared_error", store_cv_results=True)
    scores = probe.fit(features.numpy(), is_true_class.astype(np.float32)).cv_results_[:, :, 0]
    margins: NDArray[np.float32] = (
        np.where(is_true_class, -np.inf, scores).max(1) - scores[is_true_class]
    )
    return margins
