"""Finding a classifier's head, and adding a class to it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hf_dwm.errors import InputError

HEAD_ATTRIBUTES = (
    "classifier",
    "cls_classifier",
    "distillation_classifier",
    "classifier_distill",
    "fc",
    "head",
    "heads",
    "dist_head",
)


def is_headless_architecture(class_name: object) -> bool:
    """Return whether `class_name` names a transformers class that is not a classifier."""
    if "Classification" in str(class_name):
        return False
    import transformers

    return class_name in dir(transformers)


def is_headless_config(config: Mapping[str, Any]) -> bool:
    """Return whether a `config.json` of transformers or timm defines no classification head."""
    architectures = config.get("architectures") or ()
    return config.get("num_classes") == 0 or any(map(is_headless_architecture, architectures))


def is_headless_model(model: Any) -> bool:
    """Return whether a transformers, timm or PEFT model has no classification head."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if hasattr(model, "get_classifier"):
        return getattr(model, "num_classes", None) == 0
    model_class = type(model)
    is_transformers_class = model_class.__module__.startswith("transformers.")
    return is_transformers_class and is_headless_architecture(model_class.__name__)


def find_heads(model: Any) -> list[nn.Module]:
    """Return the modules that map a classifier's features to logits. Distilled models have two."""
    # timm's own `head` can include the pooling.
    names = () if hasattr(model, "get_classifier") else HEAD_ATTRIBUTES
    candidates = (getattr(model, name, None) for name in names)
    return [head for head in candidates if isinstance(head, nn.Module)] or _find_timm_heads(model)


def get_output_count(model: Any) -> int | None:
    """Return the number of classes, or None if the output layer is not found."""
    layers = _find_output_layers(model)
    return len(layers[0].weight) if layers else None


def add_output_class(model: Any) -> int:
    """Add one output to every output layer, in place.

    Returns:
        The index of the new class.

    Raises:
        InputError: The output layer is not found.
    """
    layers = _find_output_layers(model)
    if not layers:
        raise InputError(
            f"Can't find the output layer of {type(model).__name__} to add a class to. Add one "
            "output to the model yourself, or use a key without the extra class."
        )
    index = len(layers[0].weight)
    for layer in layers:
        for parameter in layer.parameters():  # The same objects, which an optimizer may hold.
            parameter.grad = None
            parameter.data = torch.cat([parameter.data, parameter.data.mean(0, keepdim=True)])
        setattr(
            layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", index + 1
        )
    for module in model.modules():
        for name in ("num_classes", "num_labels"):
            if vars(module).get(name) == index:
                setattr(module, name, index + 1)
    return index


def _find_timm_heads(model: Any) -> list[nn.Module]:
    for module in model.modules():
        if hasattr(type(module), "get_classifier"):
            heads = module.get_classifier()
            return list(heads) if isinstance(heads, tuple) else [heads]
    return []


def _find_output_layers(model: Any) -> list[nn.Linear | nn.Conv2d]:
    """Include the trainable copy that a PEFT model keeps beside each output layer."""
    heads = _find_timm_heads(model) or [
        module for name, module in model.named_modules() if name.endswith("classifier")
    ]
    layers = [
        layer
        for head in heads
        for layer in head.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    return [layer for layer in dict.fromkeys(layers) if len(layer.weight) == len(layers[-1].weight)]
