"""A torch model in this process, with its preprocessing."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from hf_dwm.models.checkpoints import Checkpoint
from hf_dwm.models.heads import is_headless_model
from hf_dwm.models.inference import compute_embeddings, compute_logits
from hf_dwm.models.loading import load_module
from hf_dwm.models.preprocessing import (
    Preprocess,
    create_missing_processor_error,
    find_preprocessing,
    select_fallback_preprocessing,
)
from hf_dwm.suspects.base import FunctionSuspect, SuspectIdentity
from hf_dwm.suspects.outputs import OutputType, get_class_names

BATCH_SIZE = 128


@dataclass(frozen=True)
class LocalModel:
    """A module, and the function that turns PIL images into its input."""

    module: nn.Module
    preprocess: Preprocess
    identity: SuspectIdentity
    class_names: Sequence[str] | None
    output_type: OutputType = "classes"

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        processor: Any = None,
        default: Preprocess | None = None,
        output_type: OutputType | None = "classes",
    ) -> LocalModel:
        """Wrap a module that is already in memory.

        Args:
            module: A transformers, timm or plain torch module.
            processor: Overrides the module's preprocessing.
            default: Used without `processor`. It precedes the module's own preprocessing, which
                may date from before the module was fine-tuned.
            output_type: None to derive it from the module's class.
        """
        source = getattr(getattr(module, "config", None), "name_or_path", None)
        preprocess = None
        if processor is not None or default is None:
            preprocess = find_preprocessing(module, processor, [source] if source else [])
        name = Path(source).resolve().name if source and os.path.isdir(source) else source
        identity = SuspectIdentity(kind="torch module", name=name or type(module).__name__)
        return _create_local_model(module, preprocess, default, identity, output_type)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return float32 logits on the CPU for a preprocessed batch."""
        return compute_logits(self.module, inputs)

    def as_suspect(self) -> FunctionSuspect:
        """Return the adapter that `verify` queries."""
        return FunctionSuspect(
            self._compute_outputs,
            self.identity,
            self.class_names,
            batch_size=BATCH_SIZE,
            output_type=self.output_type,
        )

    def _compute_outputs(self, images: list[Image.Image]) -> Tensor:
        inputs = self.preprocess(images)
        if self.output_type == "embedding":
            return compute_embeddings(self.module, inputs)
        logits = self.compute_logits(inputs)
        # A squeezed single logit that happens to be whole would be parsed as a class index.
        is_squeezed = logits.ndim == 1 and bool(logits.frac().any())
        return logits[:, None] if is_squeezed else logits


def load_model(
    name: str,
    processor: Any = None,
    default: Preprocess | None = None,
    output_type: OutputType | None = "classes",
    require_preprocessing: bool = False,
) -> LocalModel:
    """Load a saved model without running its code.

    Args:
        name: A directory, a Hub id, or `id@revision`.
        processor: Overrides the saved preprocessing.
        default: Used if no preprocessing is saved.
        output_type: None to read it from the model's config.
        require_preprocessing: Whether to raise if none of those three gives a preprocessing.

    Raises:
        InputError: The model can't be downloaded or loaded safely, or lacks weights.
    """
    checkpoint = Checkpoint.fetch(name)
    sources = [checkpoint, checkpoint.base] if checkpoint.is_adapter else [checkpoint]
    module = load_module(checkpoint, None if output_type is None else output_type == "classes")
    preprocess = find_preprocessing(module, processor, [str(item.directory) for item in sources])
    if require_preprocessing and preprocess is None and default is None:
        raise create_missing_processor_error(checkpoint.name)
    kind = "Hub model" if checkpoint.revision else "model directory"
    identity = SuspectIdentity(
        kind="PEFT adapter" if checkpoint.is_adapter else kind,
        name=checkpoint.name if checkpoint.revision else checkpoint.directory.resolve().name,
        revision=checkpoint.revision,
        weights_sha256=checkpoint.compute_weights_digest(),
    )
    return _create_local_model(module, preprocess, default, identity, output_type)


def _create_local_model(
    module: nn.Module,
    preprocess: Preprocess | None,
    default: Preprocess | None,
    identity: SuspectIdentity,
    output_type: OutputType | None,
) -> LocalModel:
    if preprocess is None:
        preprocess, description = select_fallback_preprocessing(module, default)
        identity = identity.model_copy(update={"preprocessing": description})
    class_names = get_class_names(getattr(getattr(module, "config", None), "id2label", None))
    output_type = output_type or ("embedding" if is_headless_model(module) else "classes")
    return LocalModel(module, preprocess, identity, class_names, output_type)
