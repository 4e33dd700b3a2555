"""Watermark removal attacks. To add one, write a function and enter it in a table."""

from functools import partial

from hf_dwm.evaluation.attacks import data, inference, model
from hf_dwm.evaluation.context import Attack

DATA_ATTACKS: dict[str, Attack] = {
    "jpeg": partial(data.train_on_filtered_images, image_filter=data.compress_image),
    "resizing": partial(data.train_on_filtered_images, image_filter=data.resample_image),
    "blur": partial(data.train_on_filtered_images, image_filter=data.apply_gaussian_blur),
    "median": partial(data.train_on_filtered_images, image_filter=data.apply_median_filter),
    "augmentation": data.train_with_strong_augmentation,
    "subset": data.train_on_subset,
    "dilution": data.train_on_diluted_data,
    "cleaning": data.train_without_high_loss_rows,
}
MODEL_ATTACKS: dict[str, Attack] = {
    "fine-tuning": model.fine_tune_model,
    "pruning": model.prune_weights,
    "channel-pruning": model.prune_channels,
    "int8": model.quantize_model,
    "distillation": model.distill_model,
    "input-jpeg": partial(inference.filter_inputs, image_filter=data.compress_image),
    "input-resizing": partial(inference.filter_inputs, image_filter=data.resample_image),
    "input-flip": inference.flip_inputs,
    "input-median": partial(inference.filter_inputs, image_filter=data.apply_median_filter),
    "output-noise": inference.add_output_noise,
}
# By the kind of key. An attacker who copied a model has no watermarked training data.
ATTACKS = {"dataset": DATA_ATTACKS | MODEL_ATTACKS, "model": MODEL_ATTACKS}
DEFAULT_ATTACKS = {
    "dataset": ("fine-tuning", "pruning", "jpeg"),
    "model": ("fine-tuning", "pruning", "input-jpeg"),
}
