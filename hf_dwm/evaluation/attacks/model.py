"""Attacks that change a trained model's weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from hf_dwm.evaluation.context import AttackContext
from hf_dwm.evaluation.scoring import sample_images
from hf_dwm.suspects.local import LocalModel
from hf_dwm.training.collator import ImageCollator
from hf_dwm.utils.device import get_device

CALIBRATION_IMAGE_COUNT = 512
CALIBRATION_BATCH_SIZE = 64


def fine_tune_model(context: AttackContext, fraction: float = 0.2) -> LocalModel:
    """Fine-tune all weights for `fraction` of the epochs, on the unmarked originals of all rows."""
    return context.train_model(
        context.unmarked_split,
        model=str(context.model_directory),
        epochs=fraction * context.epochs,
        learning_rate=None,
    )


def prune_weights(context: AttackContext, fraction: float = 0.5) -> LocalModel:
    """Zero the smallest `fraction` of weights in each layer, since layers differ in scale."""
    return _prune_model(context, partial(prune.l1_unstructured, amount=fraction))


def prune_channels(context: AttackContext, fraction: float = 0.2) -> LocalModel:
    """Zero the `fraction` of output channels with the smallest L2 norm in each layer."""
    return _prune_model(context, partial(prune.ln_structured, amount=fraction, n=2, dim=0))


def quantize_model(context: AttackContext) -> LocalModel:
    """Round weights and activations to 8 bits, as an int8 runtime does."""
    model = context.load_model()
    for layer in _list_weight_layers(model):
        layer.weight.data = _quantize_tensor(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: _quantize_tensor(inputs[0]))
    return model


def distill_model(context: AttackContext) -> LocalModel:
    """Train a new model on the original model's probabilities for the unmarked rows."""
    teacher = context.load_model()

    def label_batch(collator: ImageCollator, pixels: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        # The student has no output for a watermark's extra class.
        logits = teacher.compute_logits(pixels)[:, : len(collator.class_ids)]
        return pixels, logits.softmax(1)

    return context.train_model(context.unmarked_split, label_batch, workers=0)


def _list_weight_layers(model: LocalModel) -> list[nn.Conv2d | nn.Linear]:
    return [layer for layer in model.module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def _prune_model(
    context: AttackContext, prune_layer: Callable[[nn.Module, str], object]
) -> LocalModel:
    """Prune all layers but the first and last, and recompute the BatchNorm statistics."""
    model = context.load_model()
    model.module.to(memory_format=torch.contiguous_format)
    for layer in _list_weight_layers(model)[1:-1]:
        prune_layer(layer, "weight")
    inputs = model.preprocess(sample_images(context.training_split, CALIBRATION_IMAGE_COUNT))
    batches = inputs[torch.randperm(len(inputs))].split(CALIBRATION_BATCH_SIZE)
    torch.optim.swa_utils.update_bn(batches, model.module, get_device())
    return model


def _quantize_tensor(values: Tensor) -> Tensor:
    """Quantize symmetrically, with one scale for each output channel or each image."""
    scale = values.abs().amax(tuple(range(1, values.ndim)), keepdim=True).float() / 127 + 1e-20
    return ((values / scale).round() * scale).to(values.dtype)
