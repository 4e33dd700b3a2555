"""The collator that marks batches. Loader workers import it, so it does not import transformers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hf_dwm.schemes.base import BatchEditor


class WatermarkCollator:
    """Wraps a collator. It runs in loader workers, with the seeds that Trainer sets there."""

    def __init__(self, collate: Callable[[Any], Any], editor: BatchEditor) -> None:
        self.collate, self._editor = collate, editor
        self.batch_count = torch.zeros((), dtype=torch.int64).share_memory_()

    def __call__(self, rows: Any) -> Any:
        self.batch_count += 1
        batch = self.collate(rows)
        field = get_label_field(batch)
        batch["pixel_values"], batch[field] = self._editor.edit_batch(
            batch["pixel_values"], batch[field]
        )
        return batch


def get_label_field(batch: Mapping[str, Any]) -> str:
    return "labels" if "labels" in batch else "label"
