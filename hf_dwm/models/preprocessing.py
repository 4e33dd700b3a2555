"""Converting PIL images to a model's input, as the model's own files define."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from huggingface_hub import errors
from PIL import Image
from torch import Tensor, nn

from hf_dwm.errors import InputError, reraise_as_input_error

COMMON_NORMALIZATIONS = (
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)

Preprocess = Callable[[list[Image.Image]], Tensor]
Size = tuple[int, int]  # Height, width.


@dataclass(frozen=True)
class ResizeNormalizeTransform:
    """Resizes to `size`, or to the first image's size, scales to [0, 1], and normalizes."""

    size: Size | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    def __call__(self, images: list[Image.Image]) -> Tensor:
        size = self.size[::-1] if self.size else images[0].size
        resized = [image.resize(size, Image.Resampling.BILINEAR) for image in images]
        return _normalize_images(resized, self.mean, self.std)

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.3g}" for value in each) for each in (self.mean, self.std))
        size = f"resized to {self.size[1]}x{self.size[0]}" if self.size else "not resized"
        return f"{size}, scaled to [0, 1], mean {mean}, std {std}"


def find_preprocessing(
    module: nn.Module, processor: Any, sources: Sequence[str]
) -> Preprocess | None:
    """Return the preprocessing that the caller or the model defines, or None.

    Args:
        module: The model.
        processor: The caller's processor, or None.
        sources: Directories or Hub ids that may hold the model's processor, in order of priority.
    """
    channel_count = get_input_channel_count(module)
    preprocess: Preprocess | None
    if processor is not None:
        preprocess = from_processor(processor)
    else:
        timm_config = getattr(getattr(module, "config", None), "pretrained_cfg", None)
        size = get_input_size(module)
        preprocess = load_saved_preprocessing(sources, timm_config, size, channel_count)
    return None if preprocess is None else with_color_mode(preprocess, channel_count)


def load_saved_preprocessing(
    sources: Sequence[str],
    timm_config: Mapping[str, Any] | None,
    size: Size | None,
    channel_count: int,
) -> Preprocess | None:
    """Return the first processor saved in `sources`, or else that of `timm_config`, or None."""
    for source in sources:
        if (processor := load_processor(source)) is not None:
            return from_processor(processor)
    return from_timm_config(timm_config, size, channel_count) if timm_config else None


def select_fallback_preprocessing(
    module: nn.Module, default: Preprocess | None
) -> tuple[Preprocess, str]:
    """Return a preprocessing for a model that defines none, and its description for the report.

    That is `default`, or the `pretrained_cfg` of a timm module, or pixels in [0, 1]. The choice
    does not depend on any output of the model.
    """
    size, channel_count = get_input_size(module), get_input_channel_count(module)
    timm_configs = (getattr(submodule, "pretrained_cfg", None) for submodule in module.modules())
    if default is not None:
        preprocess, description = default, describe_default_preprocessing(default)
    elif timm_config := next(filter(None, timm_configs), None):
        preprocess = from_timm_config(timm_config, size, channel_count)
        description = "no processor was given; assumed the timm module's pretrained_cfg"
    else:
        preprocess = ResizeNormalizeTransform(size)
        description = f"no processor was given; assumed images {preprocess}"
    return with_color_mode(preprocess, channel_count), description


def describe_default_preprocessing(default: Preprocess) -> str:
    """Return the report's description of the preprocessing that a key supplies."""
    details = f": {default}" if isinstance(default, ResizeNormalizeTransform) else ""
    return f"no processor was given; used the preprocessing in the key{details}"


def create_missing_processor_error(name: str) -> InputError:
    """Return the error for a saved model whose preprocessing is unknown."""
    return InputError(
        f"{name} is saved without its preprocessing (preprocessor_config.json, "
        "processor_config.json or a timm pretrained_cfg), and wrong inputs can hide a watermark. "
        "Pass `processor=` (--processor), such as the Hub id of its base model."
    )


def load_processor(source: str) -> Any:
    """Return the image processor saved in a directory or a Hub repository, or None.

    Raises:
        InputError: A processor is saved but can't be loaded.
    """
    with reraise_as_input_error(
        f"Can't load the image processor of {source}", "Pass one as `processor=`."
    ):
        if _read_config(source, "preprocessor_config.json") is None and (
            "image_processor" not in (_read_config(source, "processor_config.json") or ())
        ):
            return None
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)


def from_processor(processor: Any) -> Preprocess:
    """Adapt a transformers processor, its Hub id or directory, or a transform of one PIL image.

    Raises:
        InputError: `processor` is none of those.
    """
    if isinstance(processor, str | os.PathLike):
        source = os.fspath(processor)
        if (processor := load_processor(source)) is not None:
            return from_processor(processor)
        if timm_config := (_read_config(source, "config.json") or {}).get("pretrained_cfg"):
            return from_timm_config(timm_config, None, 3)
        raise InputError(
            f"Found no image processor in processor={source!r}. Check the directory or Hub id, "
            "and the network."
        )
    processor = getattr(processor, "image_processor", processor)
    if not callable(processor):
        raise InputError(
            f"`processor` must be a processor or a transform, got {type(processor).__name__}."
        )
    if type(processor).__name__ == "TimmWrapperImageProcessor":  # It only wraps a transform.
        return _from_transform(processor.val_transforms)
    if hasattr(processor, "model_input_names") or hasattr(processor, "main_input_name"):
        return lambda images: processor(images, return_tensors="pt")["pixel_values"]
    return _from_transform(processor)


def from_timm_config(
    timm_config: Mapping[str, Any], size: Size | None, channel_count: int
) -> Preprocess:
    """Return timm's evaluation transform for a `pretrained_cfg`, at `size` if it is given."""
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config(pretrained_cfg=timm_config)
    config["input_size"] = (channel_count, *(size or config["input_size"][1:]))
    for name in ("mean", "std"):
        if len(config[name]) != channel_count:
            config[name] = (float(np.mean(config[name])),) * channel_count
    return _from_transform(create_transform(**config))


def with_color_mode(preprocess: Preprocess, channel_count: int) -> Preprocess:
    """Return `preprocess` preceded by conversion to grayscale or RGB."""
    mode = "L" if channel_count == 1 else "RGB"
    return lambda images: preprocess([image.convert(mode) for image in images])


def get_input_size(module: nn.Module) -> Size | None:
    """Return the input size that a transformers or timm model declares, if any."""
    sizes = (getattr(submodule, "img_size", None) for submodule in module.modules())
    size = getattr(getattr(module, "config", None), "image_size", None) or next(
        filter(None, sizes), None
    )
    return (size, size) if isinstance(size, int) else size and (size[0], size[1])


def get_input_channel_count(module: nn.Module) -> int:
    """Return 1 if the first convolution takes one channel, and 3 otherwise."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return 1 if first is not None and first.in_channels == 1 else 3


def _read_config(source: str, file_name: str) -> dict[str, Any] | None:
    path = Path(source, file_name)
    if not os.path.isdir(source):
        try:
            path = Path(huggingface_hub.hf_hub_download(source, file_name))
        except errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError:
            return None
    return dict(json.loads(path.read_bytes())) if path.exists() else None


def _from_transform(transform: Callable[[Image.Image], Tensor]) -> Preprocess:
    """Run a final `ToTensor` and `Normalize` on the whole batch, with identical results."""
    from torchvision.transforms import CenterCrop, Compose, Normalize, Resize, ToTensor

    match transform:
        case Compose(transforms=[*steps, ToTensor(), Normalize(mean=mean, std=std)]):
            if all(type(step) in (Resize, CenterCrop) for step in steps):
                return lambda images: _normalize_images([*map(Compose(steps), images)], mean, std)
    return lambda images: torch.stack([transform(image) for image in images])


def _normalize_images(
    images: list[Image.Image], mean: Sequence[float], std: Sequence[float]
) -> Tensor:
    arrays = [np.atleast_3d(np.asarray(image)) for image in images]
    pixels = torch.from_numpy(np.stack(arrays)).float().div_(255)
    # Broadcast to a full row, because an innermost loop over three channels is slow.
    means, stds = (
        torch.as_tensor(values, dtype=pixels.dtype).expand(pixels.shape[2:]).clone()
        for values in (mean, std)
    )
    return pixels.sub_(means).div_(stds).permute(0, 3, 1, 2)
