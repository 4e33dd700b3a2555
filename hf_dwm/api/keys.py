"""Creating keys."""

import logging
from itertools import islice
from typing import TYPE_CHECKING, Unpack

from hf_dwm.api.options import (
    DatasetInput,
    DatasetKeyOptions,
    ModelInput,
    ModelKeyOptions,
    Processor,
)
from hf_dwm.api.selection import split_options
from hf_dwm.data.rows import compute_digest
from hf_dwm.embedding.exclusion import MAX_STREAM_ROWS
from hf_dwm.keys.creation import create_key
from hf_dwm.keys.key import Key
from hf_dwm.schemes.base import KeySource
from hf_dwm.schemes.registry import DEFAULT_MODEL_SCHEME, get_scheme, select_dataset_scheme
from hf_dwm.utils.validation import create_config, validate_arguments

if TYPE_CHECKING:
    from hf_dwm.data.sources import DatasetSource

logger = logging.getLogger(__name__)


@validate_arguments
def create_dataset_key(
    dataset: DatasetInput,
    *,
    method: str | None = None,
    probes: DatasetInput | None = None,
    seed: int | None = None,
    **options: Unpack[DatasetKeyOptions],
) -> Key:
    """Design a watermark for a dataset, and draw a secret.

    Args:
        dataset: A Dataset, DatasetDict, stream, path or Hub id, with a class for each image.
        method: "filter" (the default), "holdout", or the visible triggers "neutral" and
            "class-aligned". An option that only "neutral" has selects it.
        probes: Other images to query suspects with, so that none of the dataset's is sent.
        seed: The seed of the design. The secret always comes from the operating system.
        **options: See `DatasetKeyOptions`.

    Returns:
        An unsaved key.

    Raises:
        InputError: If the dataset or an option is unusable, or no detection could follow.

    Example:
        >>> key = hf_dwm.create_dataset_key(datasets.load_dataset("me/photos"))
        >>> key.save("photos.key")
    """
    from hf_dwm.data.sources import DatasetSelection, open_source

    selection, scheme_options = split_options(options)
    name = select_dataset_scheme(method, scheme_options)
    config = create_config(get_scheme(name).config_class, scheme_options, f"method={name!r}")
    source = open_source(dataset, selection)
    for line in source.describe_dataset().format_lines():
        logger.info("%s", line)
    probe_split = None
    if probes is not None:
        probe_split = open_source(probes, DatasetSelection()).open_single_or_training_split()
    split, held_out_digests = source.open_training_split(), _compute_held_out_digests(source)
    from hf_dwm.surrogates.runtime import Runtime  # After the checks, since it imports torch.

    with Runtime(seed) as runtime:
        key_source = KeySource(split, runtime, held_out_digests, probe_split)
        return create_key(name, key_source, config, source.resolve_options())


@validate_arguments
def create_model_key(
    model: ModelInput,
    dataset: DatasetInput,
    *,
    processor: Processor | None = None,
    seed: int | None = None,
    **options: Unpack[ModelKeyOptions],
) -> Key:
    """Design triggers that suit a trained model, and draw a secret.

    Args:
        model: A Hub id, a directory, a pipeline or a torch module, trained without a watermark.
        dataset: Labeled images. The validation or test split is used if there is one.
        processor: An image processor, or a transform from a PIL image to the model's input.
        seed: The seed of the design. The secret always comes from the operating system.
        **options: See `ModelKeyOptions`.

    Returns:
        An unsaved key, for `WatermarkCallback` or `train`.

    Raises:
        InputError: If the model can't classify the dataset, or an option is unusable.

    Example:
        >>> key = hf_dwm.create_model_key(trained_model, dataset["validation"])
    """
    from hf_dwm.data.sources import open_source
    from hf_dwm.surrogates.runtime import Runtime
    from hf_dwm.suspects.registry import PreprocessingOptions, is_name, resolve_local_model

    selection, scheme_options = split_options(options)
    config_class = get_scheme(DEFAULT_MODEL_SCHEME).config_class
    config = create_config(config_class, scheme_options, "a model key")
    source = open_source(dataset, selection)
    split = source.open_evaluation_split()
    local_model = resolve_local_model(model, PreprocessingOptions(processor))
    is_known = (
        processor is not None
        or hasattr(model, "image_processor")
        or (is_name(model) and local_model.identity.preprocessing is None)
    )
    with Runtime(seed) as runtime:
        key_source = KeySource(split, runtime, model=local_model, has_known_preprocessing=is_known)
        return create_key(DEFAULT_MODEL_SCHEME, key_source, config, source.resolve_options())


def _compute_held_out_digests(source: DatasetSource) -> set[bytes]:
    """`DatasetDict.map` visits every split, so no edited row may have a held-out duplicate."""
    from hf_dwm.data.splits import get_training_split_name, list_held_out_split_names

    training_name = get_training_split_name(source.splits, source.named)
    names = list_held_out_split_names(source.splits, training_name)
    return {
        compute_digest(row.data)
        for split in map(source.open_split, names)
        for row in islice(split.read(), MAX_STREAM_ROWS if split.is_stream else None)
    }
