"""Training a timm classifier under `transformers.Trainer`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Subset
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from hf_dwm.data.images import LOW_RESOLUTION_SIDE
from hf_dwm.data.rows import Split
from hf_dwm.data.store import ImageStore, compute_median_size
from hf_dwm.models.backbones import create_classifier, is_architecture, save_classifier
from hf_dwm.training.collator import ImageCollator, load_onto_device
from hf_dwm.training.config import TrainingConfig, TrainingResult
from hf_dwm.utils.device import get_device, has_bf16, supports_non_blocking

LABEL_SMOOTHING = 0.1

# Maps a batch's pixels and labels to pixels and a probability for each class.
SoftLabels = Callable[[ImageCollator, Tensor, Tensor], tuple[Tensor, Tensor]]


def train_classifier(
    training_split: Split,
    held_out_split: Split | None,
    output_directory: Path,
    config: TrainingConfig,
    create_callback: Callable[..., TrainerCallback] | None = None,
    soft_labels: SoftLabels | None = None,
) -> TrainingResult:
    """Train a timm classifier, and save it for both transformers and timm.

    Args:
        training_split: The labeled training rows.
        held_out_split: The rows to measure accuracy on, or None.
        output_directory: Where the model is saved.
        config: The model and the hyperparameters.
        create_callback: Called with the `mean` and `std` that batches are normalized by.
        soft_labels: Replaces each batch's pixels and targets.

    Raises:
        InputError: The model can't be built.
    """
    short_side = min(compute_median_size(training_split.read()))
    is_low_resolution = short_side <= LOW_RESOLUTION_SIDE
    config = config.resolve_defaults(short_side)
    assert config.model and config.image_size
    stored_side = short_side if is_low_resolution else config.image_size * 5 // 4
    store = ImageStore(training_split, stored_side)
    classes = training_split.resolve_classes(store.labels)
    set_seed(config.seed)
    model = create_classifier(config.model, config.image_size, classes)
    arguments = _build_training_arguments(output_directory, config, model, is_low_resolution)
    collator = ImageCollator(
        {label: index for index, label in enumerate(classes)},
        config.image_size,
        model.config.pretrained_cfg["mean"],
        model.config.pretrained_cfg["std"],
        short_side if is_low_resolution else None,
        config.flips,
        device=None if config.workers else arguments.device,  # Worker processes use the CPU.
    )
    callbacks = [create_callback(mean=collator.mean, std=collator.std)] if create_callback else []
    fits_on_device = is_low_resolution and store.is_cached and not config.workers
    rows: Any = load_onto_device(store, arguments.device) if fits_on_device else store
    trainer = Trainer(model, arguments, collator, rows, callbacks=callbacks)
    # A blocking copy of the labels would synchronize with the GPU at every step.
    trainer.accelerator.dataloader_config.non_blocking = supports_non_blocking(arguments.device)
    if soft_labels:
        trainer.data_collator = partial(_collate_with_soft_labels, collator, soft_labels)
        trainer.compute_loss_func = _compute_soft_label_loss
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_ProgressBarCallback())
    throughput = trainer.train().metrics["train_samples_per_second"]
    if trainer.is_world_process_zero():
        output_directory.mkdir(parents=True, exist_ok=True)
        save_classifier(model, output_directory)
    trainer.accelerator.wait_for_everyone()
    if held_out_split is None:
        return TrainingResult(output_directory, None, {}, throughput)
    trainer.data_collator = replace(collator, augment=False)
    accuracies = _compute_accuracies(trainer, ImageStore(held_out_split, stored_side), classes)
    return TrainingResult(output_directory, *accuracies, throughput)


def _collate_with_soft_labels(
    collator: ImageCollator, soft_labels: SoftLabels, rows: Any
) -> dict[str, Tensor]:
    batch = collator(rows)
    return dict(zip(batch, soft_labels(collator, *batch.values()), strict=True))


def _compute_soft_label_loss(outputs: Any, labels: Tensor, **_: Any) -> Tensor:
    return functional.cross_entropy(outputs.logits.float(), labels)


def _build_training_arguments(
    output_directory: Path, config: TrainingConfig, model: Any, is_low_resolution: bool
) -> TrainingArguments:
    device = get_device()
    is_from_scratch = is_architecture(str(config.model))
    # SGD suits BatchNorm networks from scratch; all others train better with AdamW.
    has_batch_norm = any("running_mean" in name for name, _ in model.named_buffers())
    optimizer_options: dict[str, Any]
    if is_from_scratch and has_batch_norm:
        learning_rate = 0.2
        optimizer_options = {
            "optim": "sgd",
            "optim_args": "momentum=0.9,nesterov=True",
            "weight_decay": 5e-4,
            "max_grad_norm": 0,
        }
    else:
        learning_rate = 1e-3 if is_from_scratch or has_batch_norm else 2e-4
        optimizer_options = {"weight_decay": 0.05}
    batch_size = 128 if is_low_resolution else 32
    # Other start methods run the caller's script again, and copy the decoded images per worker.
    uses_fork = config.workers > 0 and sys.platform == "linux"
    return TrainingArguments(
        str(output_directory),
        num_train_epochs=config.epochs,
        per_device_train_batch_size=config.batch_size or batch_size,
        per_device_eval_batch_size=batch_size,
        learning_rate=config.learning_rate or learning_rate,
        warmup_steps=0.15,
        label_smoothing_factor=LABEL_SMOOTHING,
        bf16=has_bf16(device),
        use_cpu=device.type == "cpu",
        seed=config.seed,
        dataloader_num_workers=config.workers,
        dataloader_persistent_workers=config.workers > 0,
        dataloader_multiprocessing_context="fork" if uses_fork else None,
        dataloader_pin_memory=device.type == "cuda" and config.workers > 0,
        remove_unused_columns=False,
        logging_nan_inf_filter=False,  # It would synchronize with the device at every step.
        ddp_find_unused_parameters=False,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        **optimizer_options,
    )


def _compute_accuracies(
    trainer: Trainer, store: ImageStore, classes: Sequence[str]
) -> tuple[float | None, dict[str, float]]:
    known_classes = set(classes)
    indices = [index for index, label in enumerate(store.labels) if label in known_classes]
    if not indices:
        return None, {}
    result = trainer.predict(Subset(store, indices))  # type: ignore[arg-type]
    labels = np.asarray(result.label_ids)
    is_correct = np.asarray(result.predictions).argmax(1) == labels
    class_accuracy = {
        classes[label]: float(is_correct[labels == label].mean()) for label in np.unique(labels)
    }
    return float(is_correct.mean()), class_accuracy


class _ProgressBarCallback(ProgressCallback):
    """Trainer's progress bar without its logs, which it would print on standard output."""

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        pass
