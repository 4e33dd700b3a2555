"""The options and the result of `train`. The CLI imports them, so they need no torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from hf_dwm.data.images import LOW_RESOLUTION_SIDE

LOW_RESOLUTION_MODEL = "resnet10t"
HIGH_RESOLUTION_MODEL = "timm/resnet18.a1_in1k"


class TrainingConfig(BaseModel):
    """The model and hyperparameters. Fields that are None are derived from the data and model."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(
        default=None,
        description="A timm architecture to train from scratch, or the Hub id or directory of a "
        f"timm checkpoint. Default: {LOW_RESOLUTION_MODEL} for images up to "
        f"{LOW_RESOLUTION_SIDE} px, else {HIGH_RESOLUTION_MODEL}.",
    )
    epochs: float | None = Field(
        default=None,
        gt=0,
        description="Passes over the training split. Default: 30 from scratch, else 5.",
    )
    image_size: int | None = Field(
        default=None,
        gt=0,
        description="The side of the model's input in pixels. Default: the images' short side, "
        f"rounded down to a multiple of 32, from {LOW_RESOLUTION_SIDE} to 224.",
    )
    batch_size: int | None = Field(
        default=None,
        gt=0,
        description="Images per step and process. Default: 128 for images up to "
        f"{LOW_RESOLUTION_SIDE} px, else 32.",
    )
    learning_rate: float | None = Field(
        default=None,
        gt=0,
        description="The peak learning rate. Default: 0.2 (SGD) for a BatchNorm network from "
        "scratch, 2e-4 (AdamW) for a pretrained network without BatchNorm, else 1e-3 (AdamW).",
    )
    flips: bool = Field(default=True, description="Augment with random horizontal flips.")
    workers: int = Field(default=0, ge=0, description="The number of data loading processes.")
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="The seed of initialization and augmentation."
    )

    @field_validator("model", mode="before")
    @classmethod
    def _convert_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def resolve_defaults(self, short_side: int) -> Self:
        """Return a copy with `model`, `image_size` and `epochs` set for images of `short_side`."""
        from hf_dwm.models.backbones import is_architecture

        is_low_resolution = short_side <= LOW_RESOLUTION_SIDE
        model = self.model or (LOW_RESOLUTION_MODEL if is_low_resolution else HIGH_RESOLUTION_MODEL)
        # Standard backbones downsample by 4 in their stem, so smaller images are upsampled.
        image_size = min(max(short_side // 32 * 32, LOW_RESOLUTION_SIDE), 224)
        return self.model_copy(
            update={
                "model": model,
                "image_size": self.image_size or image_size,
                "epochs": self.epochs or (30.0 if is_architecture(model) else 5.0),
            }
        )


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`.

    Attributes:
        folder: The directory of the saved model.
        accuracy: The accuracy on the held-out split, or None without one.
        class_accuracy: That accuracy for each class.
        images_per_second: The training throughput.
    """

    folder: Path
    accuracy: float | None
    class_accuracy: dict[str, float]
    images_per_second: float
