"""Building a timm classifier for Trainer, and saving it so that both libraries open it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from transformers import TimmWrapperConfig, TimmWrapperForImageClassification

from hf_dwm.errors import reraise_as_input_error
from hf_dwm.models.checkpoints import Checkpoint


def is_architecture(name: str) -> bool:
    """Return whether `name` is a timm architecture, without weights, instead of a checkpoint."""
    return (
        "/" not in name
        and "." not in name
        and timm.is_model(name)
        and not Path(name, "config.json").exists()
    )


def create_backbone(name: str, size: int, classes: Sequence[str] | None = None) -> Any:
    """Build a timm model for square inputs.

    Args:
        name: A timm architecture, or the Hub id or directory of a timm checkpoint.
        size: The side of the input in pixels.
        classes: The class names. A checkpoint's head is replaced if its names differ.

    Raises:
        InputError: The model can't be downloaded or built.
    """
    with reraise_as_input_error(
        f"Can't build a timm model from {name!r}",
        "Pass a timm architecture, or the Hub id or directory of a timm checkpoint.",
    ):
        saved_config: dict[str, Any] = {"architecture": name}
        options: dict[str, Any] = {}
        if is_architecture(name):
            timm_config = timm.models.get_pretrained_cfg(name).to_dict()
        else:
            checkpoint = Checkpoint.fetch(
                name if "/" in name or Path(name).is_dir() else f"timm/{name}"
            )
            saved_config, timm_config = checkpoint.config, checkpoint.build_timm_config()
            options = {"pretrained": True, "pretrained_cfg": timm_config}
        arguments = dict(saved_config.get("model_args") or {})
        if timm_config.get("fixed_input_size"):
            arguments["img_size"] = size
        backbone = timm.create_model(saved_config["architecture"], **options, **arguments)
    if classes is not None and saved_config.get("label_names") != list(classes):
        backbone.reset_classifier(len(classes))
    backbone.model_args = arguments
    backbone.pretrained_cfg = {
        "architecture": saved_config["architecture"],
        "input_size": [3, size, size],
        "fixed_input_size": bool(timm_config.get("fixed_input_size")),
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "crop_mode": "center",
        **{field: timm_config.get(field) for field in ("mean", "std", "first_conv", "classifier")},
    }
    return backbone.to(memory_format=torch.channels_last)


def create_classifier(
    name: str, size: int, classes: Sequence[str]
) -> TimmWrapperForImageClassification:
    """Return `create_backbone(name, size, classes)`, wrapped for `transformers.Trainer`."""
    backbone = create_backbone(name, size, classes)
    config = TimmWrapperConfig(
        architecture=backbone.pretrained_cfg["architecture"],
        model_args=backbone.model_args,
    )
    config.id2label = dict(enumerate(classes))
    config.pretrained_cfg = backbone.pretrained_cfg
    model = TimmWrapperForImageClassification(config)
    model.timm_model = backbone  # The wrapper overwrites timm's initialization in its own copy.
    return model


def save_classifier(model: TimmWrapperForImageClassification, directory: Path) -> None:
    """Save the config, and the weights without the wrapper's prefix, which timm can't load."""
    weights = model.timm_model.state_dict()
    save_file(
        {name: tensor.cpu().contiguous() for name, tensor in weights.items()},
        directory / "model.safetensors",
        metadata={"format": "pt"},
    )
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(directory / "config.json", use_diff=False)
