"""Computing a torch model's logits or embeddings."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_dwm.models.heads import find_heads, is_headless_model
from hf_dwm.utils.device import get_inference_batch_size, use_fast_precision

# The outputs of transformers models that hold features, in order of preference.
EMBEDDING_OUTPUTS = ("image_embeds", "pooler_output", "last_hidden_state")


def compute_logits(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return float32 logits on the CPU. The module's training mode is preserved."""

    def compute_batch(batch: Tensor) -> Tensor:
        output = _call_module(module, batch)
        if isinstance(output, Tensor):
            return output
        return output[0] if isinstance(output, tuple | list) else output["logits"]

    return _map_batches(module, inputs, compute_batch)


def compute_embeddings(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return a float32 feature vector on the CPU for each input.

    That is the input of a classifier's head, or the pooled output of any other module.
    """
    heads = [] if is_headless_model(module) else find_heads(module)
    head_inputs: list[Tensor] = []

    def compute_batch(batch: Tensor) -> Tensor:
        head_inputs.clear()
        if hasattr(module, "get_image_features"):  # An image-text model's `forward` needs text.
            output = module.get_image_features(pixel_values=batch)  # type: ignore[operator]
        else:
            output = _call_module(module, batch)
        return pool_features(head_inputs[0] if head_inputs else _select_features(module, output))

    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(
                head.register_forward_pre_hook(lambda _, args: head_inputs.extend(args[:1]))
            )
        return _map_batches(module, inputs, compute_batch)


def pool_features(features: Tensor) -> Tensor:
    """Average (batch, token, feature) or (batch, feature, height, width) to (batch, feature)."""
    if features.ndim == 4:
        return features.float().mean((2, 3))
    return features.float().mean(1) if features.ndim == 3 else features


def _select_features(module: nn.Module, output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if not isinstance(output, Mapping):
        return output[0]
    # ViT's dense pooler is randomly initialized whenever a classifier's checkpoint is loaded.
    if hasattr(getattr(module, "pooler", None), "dense"):
        return output["last_hidden_state"][:, 0]
    name = next((name for name in EMBEDDING_OUTPUTS if name in output), next(iter(output)))
    has_class_token = hasattr(getattr(module, "embeddings", None), "cls_token")
    return output[name][:, 0] if has_class_token and output[name].ndim == 3 else output[name]


def _call_module(module: nn.Module, batch: Tensor) -> Any:
    is_transformers_model = hasattr(module, "config") and hasattr(module, "main_input_name")
    return module(pixel_values=batch) if is_transformers_model else module(batch)


def _map_batches(module: nn.Module, inputs: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    weight = next(module.parameters(), inputs)
    batch_size = len(inputs) if weight.is_cuda else get_inference_batch_size(inputs[0, 0].numel())
    # Custom modules often call `view`, which channels-last tensors don't support.
    is_library_model = hasattr(module, "pretrained_cfg") or hasattr(module, "main_input_name")
    memory_format = torch.channels_last if is_library_model else torch.contiguous_format
    results = []
    with _use_eval_mode(module), torch.no_grad(), use_fast_precision(weight.device):
        for batch in inputs.split(batch_size):
            batch = batch.to(weight.device, weight.dtype, memory_format=memory_format)
            results.append(function(batch).float().cpu())
    return torch.cat(results)


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    training_modules = [submodule for submodule in module.modules() if submodule.training]
    for submodule in training_modules:
        submodule.training = False
    try:
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True
