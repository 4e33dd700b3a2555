"""Training a classifier, marked or not."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from hf_dwm.api.options import DatasetInput, TrainingOptions
from hf_dwm.api.selection import split_options
from hf_dwm.errors import InputError
from hf_dwm.keys.key import Key
from hf_dwm.training.config import TrainingConfig, TrainingResult
from hf_dwm.utils.distributed import is_main_process
from hf_dwm.utils.filesystem import (
    check_directories_empty,
    check_directories_writable,
    get_private_directory,
    lock_output_directory,
)
from hf_dwm.utils.validation import create_config, validate_arguments


@validate_arguments
def train(
    dataset: DatasetInput,
    out: str | os.PathLike[str],
    *,
    key: Key | None = None,
    recipient: str | None = None,
    nonce: str | None = None,
    **options: Unpack[TrainingOptions],
) -> TrainingResult:
    """Train a timm classifier, and save it for both `transformers.pipeline` and timm.

    Args:
        dataset: A Dataset, DatasetDict, path or Hub id, with a class for each image.
        out: A new or empty directory for the model.
        key: A model key, to mark the model with.
        recipient: Who gets this copy of the model.
        nonce: The randomness that `Key.commit` named.
        **options: See `TrainingOptions`.

    Returns:
        The model's directory, and its accuracy on the validation or test split.

    Raises:
        InputError: If the dataset, the model or `out` is unusable.
        MarkError: If the model did not learn its watermark.

    Example:
        >>> hf_dwm.train("photos", "model", model="timm/resnet18.a1_in1k", epochs=5).accuracy
    """
    from hf_dwm.data.sources import open_source

    selection, training_options = split_options(options, key)
    config, output_directory = create_training_config(training_options, key), Path(out)
    check_directories_empty(output_directory)
    check_directories_writable(output_directory)
    if key is None and (recipient or nonce):
        raise InputError("`recipient` and `nonce` need a model key. Give `key` too.")
    if key and key.kind != "model":
        raise InputError("This is a dataset key. Create a model key to mark a model.")
    source = open_source(dataset, selection, streaming=False)
    split, held_out_split = source.open_training_split(), source.open_held_out_split()
    from hf_dwm.embedding.callback import WatermarkCallback
    from hf_dwm.hub.manifest import OutputManifest
    from hf_dwm.training.trainer import train_classifier

    if key is None:
        return train_classifier(split, held_out_split, output_directory, config)
    # The key's order of classes, which is its parent model's, decides each mark's output.
    split = replace(split, declared_classes=key.classes)
    commitment = key.compute_commitment(key.resolve_copy(recipient, nonce))
    create_callback = partial(WatermarkCallback, key, recipient=recipient, nonce=nonce)
    private_directory = get_private_directory(output_directory)
    check_directories_writable(private_directory.parent, private_directory)
    with lock_output_directory(output_directory) if is_main_process() else nullcontext():
        if is_main_process():  # Another run may have finished while the dataset was loading.
            check_directories_empty(output_directory)
        result = train_classifier(split, held_out_split, output_directory, config, create_callback)
        if is_main_process():
            OutputManifest.write("model", commitment, output_directory, output_directory)
    return result


def create_training_config(options: dict[str, Any], key: Key | None) -> TrainingConfig:
    """A model key supplies the default `image_size`."""
    if key and (input_spec := key.stored_design.input_spec):
        options = {"image_size": input_spec.size[0], **options}
    return create_config(TrainingConfig, options, "training")
