"""Inferring a trained model's preprocessing, so that waves can be added in pixel levels."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from hf_dwm.models.preprocessing import (
    COMMON_NORMALIZATIONS,
    Preprocess,
    ResizeNormalizeTransform,
    get_input_channel_count,
    get_input_size,
    with_color_mode,
)
from hf_dwm.suspects.local import LocalModel


def select_preprocessing(
    model: LocalModel, images: list[Image.Image], labels: Tensor
) -> Preprocess:
    """Return the candidate with the lowest loss, for a model that declares no preprocessing."""
    channel_count = get_input_channel_count(model.module)
    size = get_input_size(model.module) or images[0].size[::-1]
    candidates = [model.preprocess] + [
        with_color_mode(ResizeNormalizeTransform(size, mean, std), channel_count)
        for mean, std in COMMON_NORMALIZATIONS
        if len(mean) <= channel_count
    ]
    losses = {}
    for preprocess in candidates:
        with suppress(RuntimeError, ValueError, AssertionError):  # A size that the model rejects.
            logits = model.compute_logits(preprocess(images))
            losses[preprocess] = float(functional.cross_entropy(logits, labels))
    return min(losses, key=losses.__getitem__, default=model.preprocess)


def infer_normalization(preprocess: Preprocess, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and std, from the outputs for a black and a white image."""
    inputs = preprocess(
        [Image.new("RGB", (size[0], size[1]), color) for color in ("black", "white")]
    )
    black, white = inputs[:, :, inputs.shape[2] // 2, inputs.shape[3] // 2].float()
    std = torch.reciprocal(white - black)
    return -black * std, std
