"""Loading a saved model without remote code, unrestricted pickles or untrained weights."""

import pickle
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from hf_dwm.errors import InputError, require_extra, reraise_as_input_error
from hf_dwm.models.checkpoints import Checkpoint
from hf_dwm.models.heads import (
    find_heads,
    is_headless_architecture,
    is_headless_config,
    is_headless_model,
)
from hf_dwm.utils.device import get_device

HEAD_WEIGHT_NAMES = tuple(
    f"{head}.weight" for head in ("classifier", "classifier.1", "head", "head.fc", "timm_model.fc")
)


def load_module(checkpoint: Checkpoint, needs_head: bool | None = True) -> nn.Module:
    """Load a checkpoint in float32 onto the selected device.

    Args:
        checkpoint: A transformers or timm model, or a PEFT adapter.
        needs_head: True for logits, False for embeddings, and None for whichever the config
            defines.

    Raises:
        InputError: The model needs its own code, or lacks weights that its outputs depend on.
    """
    load = _load_peft_model if checkpoint.is_adapter else _load_full_model
    with reraise_as_input_error(
        f"Can't load {checkpoint.name} as an image model",
        "If it needs its own code, serve it as an endpoint or wrap it in a function.",
    ):
        try:
            module = load(checkpoint, needs_head)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"The pickled weights of {checkpoint.name} are corrupt or hold objects other than "
                "tensors, which can run code. Query the model as an endpoint instead."
            ) from error
    return module.to(get_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]


def _load_full_model(checkpoint: Checkpoint, needs_head: bool | None) -> nn.Module:
    is_headless = is_headless_config(checkpoint.config)
    is_timm_model = {"architecture", "pretrained_cfg", "num_classes"} <= checkpoint.config.keys()
    if is_timm_model and not checkpoint.is_sharded:
        return _load_timm_model(checkpoint, needs_head, is_headless)
    return _load_pretrained(checkpoint, needs_head, is_headless)


def _load_timm_model(
    checkpoint: Checkpoint, needs_head: bool | None, is_headless: bool
) -> nn.Module:
    """Load with timm alone, because importing the models of transformers takes seconds."""
    import timm
    import timm.data

    config = checkpoint.config
    if is_headless and needs_head:
        raise _create_missing_head_error(checkpoint, "its head")
    class_count = 0 if is_headless else config["num_classes"]
    model = timm.create_model(
        config["architecture"], **{**(config.get("model_args") or {}), "num_classes": class_count}
    )
    expected = model.state_dict()
    weights = {
        name: tensor
        for name, tensor in checkpoint.build_timm_config()["state_dict"].items()
        if name in expected and tensor.shape == expected[name].shape
    }
    _check_missing_weights(checkpoint, model, expected.keys() - weights.keys(), needs_head)
    model.load_state_dict(weights, strict=False)
    class_names = config.get("label_names")
    if class_names is None and (subset := timm.data.infer_imagenet_subset(config)):
        class_names = timm.data.ImageNetInfo(subset).label_descriptions()
    # The fields that hf_dwm reads from the config of a transformers model.
    model.config = SimpleNamespace(
        name_or_path=str(checkpoint.directory),
        pretrained_cfg=config["pretrained_cfg"],
        id2label=dict(enumerate(class_names or (f"LABEL_{index}" for index in range(class_count)))),
    )
    return model.eval()


def _load_peft_model(adapter: Checkpoint, needs_head: bool | None) -> nn.Module:
    with require_extra("peft"):
        from peft import PeftModel
    weights = {
        name.removeprefix("base_model.model."): tensor
        for name, tensor in adapter.load_weights().items()
    }
    head_sizes = [len(weights[name]) for name in weights if name.endswith(HEAD_WEIGHT_NAMES)]
    overrides: dict[str, Any] = {}
    if head_sizes:  # The base's class names belong to the head that the adapter replaces.
        id2label = {index: str(index) for index in range(head_sizes[-1])}
        overrides = {"num_labels": len(id2label), "id2label": id2label}
    if base_class := (adapter.config.get("auto_mapping") or {}).get("base_model_class"):
        is_headless = is_headless_architecture(base_class)
    else:
        is_headless = adapter.config.get("task_type") == "FEATURE_EXTRACTION" or (
            not head_sizes and is_headless_config(adapter.base.config)
        )
    model = _load_pretrained(adapter.base, needs_head, is_headless, frozenset(weights), **overrides)
    return PeftModel.from_pretrained(model, adapter.directory).merge_and_unload()


def _load_pretrained(
    checkpoint: Checkpoint,
    needs_head: bool | None,
    is_headless: bool,
    adapter_weight_names: frozenset[str] = frozenset(),
    **config_overrides: Any,
) -> nn.Module:
    import transformers

    is_classifier = needs_head or not is_headless
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.directory, trust_remote_code=False, **config_overrides
    )
    auto_class = (
        transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    )
    model, loading_info = auto_class.from_pretrained(
        checkpoint.directory,
        config=config,
        trust_remote_code=False,
        use_safetensors=checkpoint.has_safetensors,
        weights_only=True,
        use_kernels=False,  # On a GPU, the layers that a suspect names would download native code.
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    missing = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
    _check_missing_weights(checkpoint, model, missing - adapter_weight_names, needs_head)
    return model


def _check_missing_weights(
    checkpoint: Checkpoint, model: nn.Module, names: set[str], needs_head: bool | None
) -> None:
    # `compute_embeddings` skips a dense pooler, which a fine-tuned ViT does not have.
    names = {
        name
        for name in names
        if "num_batches_tracked" not in name and not name.startswith("pooler.dense.")
    }
    heads = [] if is_headless_model(model) else find_heads(model)
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in heads)
    if body_names := {name for name in names if not name.startswith(prefixes)}:
        raise InputError(
            f"{checkpoint.name} lacks trained weights for {min(body_names)}, so its outputs would "
            "be random. Pass a complete checkpoint."
        )
    if names and needs_head is not False:
        raise _create_missing_head_error(checkpoint, min(names))


def _create_missing_head_error(checkpoint: Checkpoint, weight_name: str) -> InputError:
    return InputError(
        f"{checkpoint.name} lacks trained weights for {weight_name}, so it has no logits. Pass a "
        'checkpoint with its classification head, or verify it with `output_type="embedding"`.'
    )
