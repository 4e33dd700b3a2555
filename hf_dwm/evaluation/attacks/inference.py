"""Attacks that change a deployed model's inputs or outputs."""

from dataclasses import replace
from typing import Any

import torch
from PIL import ImageOps

from hf_dwm.evaluation.attacks.data import ImageTransform
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.suspects.local import LocalModel

LOGIT_NOISE_STD = 0.5


def filter_inputs(context: AttackContext, image_filter: ImageTransform) -> LocalModel:
    """Apply `image_filter` to each query before the model's preprocessing."""
    model = context.load_model()
    return replace(model, preprocess=lambda images: model.preprocess([*map(image_filter, images)]))


def flip_inputs(context: AttackContext) -> LocalModel:
    """Flip each query horizontally."""
    return filter_inputs(context, ImageOps.mirror)


def add_output_noise(context: AttackContext) -> LocalModel:
    """Add Gaussian noise with a standard deviation of 0.5 to the logits."""

    def add_noise(_module: Any, _inputs: Any, output: Any) -> None:
        logits = getattr(output, "logits", output)
        logits += LOGIT_NOISE_STD * torch.randn_like(logits)

    model = context.load_model()
    model.module.register_forward_hook(add_noise)
    return model
