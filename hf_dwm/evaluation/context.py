"""The data and the model that a removal attack starts from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hf_dwm.data.rows import Split
from hf_dwm.suspects.local import LocalModel, load_model
from hf_dwm.training.trainer import SoftLabels, TrainingConfig, train_classifier


@dataclass(frozen=True)
class AttackContext:
    """The inputs of an attack.

    Attributes:
        training_split: The rows that the attacker's model was trained on.
        unmarked_split: The same rows without the watermark.
        dilution_split: Further rows from another source.
        model_directory: The attacker's model before the attack. Attacks never change it.
        config: How that model was trained, with defaults resolved.
    """

    training_split: Split
    unmarked_split: Split
    dilution_split: Split | None
    model_directory: Path
    config: TrainingConfig

    @property
    def epochs(self) -> float:
        """The number of epochs that the attacker's model was trained for."""
        assert self.config.epochs
        return self.config.epochs

    def load_model(self) -> LocalModel:
        """Return a new copy of the attacker's model."""
        return load_model(str(self.model_directory))

    def train_model(
        self, split: Split, soft_labels: SoftLabels | None = None, **overrides: Any
    ) -> LocalModel:
        """Train on `split` with `config`, whose fields `overrides` replaces."""
        config = self.config.model_copy(update=overrides)
        with TemporaryDirectory(dir=self.model_directory.parent) as directory:
            train_classifier(split, None, Path(directory), config, soft_labels=soft_labels)
            return load_model(directory)


Attack = Callable[[AttackContext], LocalModel]
