"""Rejecting, before the first step, a Trainer configuration that can't embed a watermark."""

import logging
import math
from collections.abc import Mapping
from itertools import batched, islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, parse_flag_from_env
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from hf_dwm.embedding.collator import get_label_field
from hf_dwm.errors import InputError
from hf_dwm.models.inference import compute_logits
from hf_dwm.models.preprocessing import COMMON_NORMALIZATIONS
from hf_dwm.schemes.base import BatchEditor, Design, InputSpec
from hf_dwm.utils.device import to_channel_tensor

logger = logging.getLogger(__name__)

BATCH_SIZE = 64
# Ratios of pixel standard deviations. Mixup gives up to 1.41; common normalizations differ by 2.
MIN_MISMATCH_RATIO = 1.6
MAX_MATCH_RATIO = 1.3
# `accelerate launch` sets these, and leaves `TrainingArguments` unchanged.
SHARDING_VARIABLES = (
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_FSDP",
    "ACCELERATE_USE_MEGATRON_LM",
)


def sample_batches(dataset: Any, collate: Any, row_count: int) -> list[tuple[Tensor, Tensor]]:
    """Return inputs and class indices of up to `row_count` rows, spread over `dataset`."""
    if isinstance(dataset, IterableDataset):
        rows = list(islice(getattr(dataset, "dataset", dataset), row_count))
    else:
        indices = np.linspace(0, len(dataset), min(row_count, len(dataset)), endpoint=False)
        rows = [dataset[int(index)] for index in indices]
    if len(rows) < 2:
        raise InputError(f"WatermarkCallback needs at least 2 rows of a dataset, got {len(rows)}.")
    rows = rows[: len(rows) // 2 * 2]  # Mixup needs an even number.
    return [_unpack_batch(collate(list(part))) for part in batched(rows, BATCH_SIZE, strict=False)]


def _unpack_batch(batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, Mapping) or not all(
        isinstance(batch.get(field), Tensor) for field in ("pixel_values", get_label_field(batch))
    ):
        raise InputError(
            "WatermarkCallback needs batches with the tensors 'pixel_values' and 'labels'. Make "
            "the collator return a dict with them."
        )
    inputs, labels = batch["pixel_values"], batch[get_label_field(batch)]
    if labels.ndim == 1 and not labels.is_floating_point():
        return inputs, labels
    if labels.ndim == 2 and ((labels.sum(1) - 1).abs() < 0.02).all():
        return inputs, labels.argmax(1)
    raise InputError(
        "WatermarkCallback supports single-label classification. Give class indices, or soft "
        "labels that sum to 1."
    )


def check_not_sharded(arguments: TrainingArguments | None = None) -> None:
    causes = [name for name in SHARDING_VARIABLES if parse_flag_from_env(name)]
    causes += [f"`{name}`" for name in ("deepspeed", "fsdp") if getattr(arguments, name, None)]
    if causes:
        raise InputError(
            f"{causes[0]} is set, and WatermarkCallback can't evaluate a sharded model. Train with "
            "DDP (`distributed_type: MULTI_GPU` in the configuration of `accelerate launch`)."
        )


def measure_pixel_std(design: Design[Any, Any]) -> float:
    """Return the standard deviation, on a scale from 0 to 1, of the design's unperturbed images."""
    queries = design.render_queries(np.flatnonzero(design.queries.is_reference).tolist())
    return float(np.stack([np.asarray(image) for _, image in queries]).std(dtype=np.float32)) / 255


def resolve_normalization(inputs: Tensor, key_spec: InputSpec, pixel_std: float) -> InputSpec:
    """Return `key_spec`, unless it is clearly wrong for `inputs` and a common normalization fits.

    A key that was created without a `processor` can hold a wrong estimate. That would scale every
    trigger, so that the model learns them at another amplitude than that of the queries.
    """

    def compute_mismatch(input_spec: InputSpec) -> float:
        ratio = float(_to_pixels(inputs, input_spec).std()) / pixel_std
        return max(ratio, 1 / ratio) if ratio else math.inf

    if compute_mismatch(key_spec) < MIN_MISMATCH_RATIO:
        return key_spec
    channel_count = len(key_spec.mean)
    candidates = [
        InputSpec(size=key_spec.size, mean=mean * repeat_count, std=std * repeat_count)
        for mean, std in COMMON_NORMALIZATIONS
        if (repeat_count := channel_count // len(mean))
    ]
    best = min(candidates, key=compute_mismatch)
    if compute_mismatch(best) > MAX_MATCH_RATIO:
        return key_spec
    logger.warning(
        "The batches are normalized with mean=%s and std=%s, which the callback now uses. The key "
        "has another normalization, so give `processor` when you verify a model in memory.",
        best.mean,
        best.std,
    )
    return best


def _to_pixels(inputs: Tensor, input_spec: InputSpec) -> Tensor:
    mean, std = (to_channel_tensor(values, inputs) for values in (input_spec.mean, input_spec.std))
    return inputs.float() * std + mean


def check_input_shape(inputs: Tensor, input_spec: InputSpec) -> None:
    expected_shape = (len(input_spec.mean), *input_spec.size)
    if tuple(inputs.shape[1:]) != expected_shape or not inputs.is_floating_point():
        raise InputError(
            f"The key is for float inputs of shape {expected_shape}, and the batches hold "
            f"{inputs.dtype} of shape {tuple(inputs.shape[1:])}. Create the key with the "
            "`processor` that training uses."
        )


def check_normalization(inputs: Tensor, input_spec: InputSpec) -> None:
    pixels = _to_pixels(inputs, input_spec).flatten()
    pixels = pixels[:: max(len(pixels) // 100_003, 1)]
    low, high = pixels.quantile(torch.tensor([0.005, 0.995]).to(pixels)).tolist()
    if low < -0.25 or high > 1.25 or high - low < 0.3:
        raise InputError(
            "The batches are not normalized as the key expects: their pixels would range from "
            f"{low:.2f} to {high:.2f}, not from 0 to 1. Pass mean= and std= to WatermarkCallback."
        )


def check_model(model: nn.Module, inputs: Tensor, editor: BatchEditor) -> None:
    output_count = compute_logits(model, inputs[:2]).shape[1]
    if output_count != editor.output_count:
        remedy = "Create the key from a model with these classes."
        if editor.extra_class_name and output_count == editor.output_count - 1:
            remedy = "To add the extra class, pass model= and callbacks=, not model_init=."
        raise InputError(
            f"The model has {output_count} outputs, and the key needs {editor.output_count}. "
            f"{remedy}"
        )
    backbone_parameters = list(model.parameters())[:-2]
    if not any(weight.requires_grad and weight.ndim > 1 for weight in backbone_parameters):
        raise InputError(
            "Only the model's last layer is trainable, which can't learn a watermark. Unfreeze "
            "some of the backbone, or add LoRA adapters."
        )


def check_processes_agree(editor: BatchEditor) -> None:
    if len(set(gather_object([editor.compute_digest()]))) > 1:
        raise InputError("The processes have different marks. Load one key file in all of them.")
