"""Running a model over a split's rows."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import batched, islice

import torch
from PIL import Image
from torch import Tensor

from hf_dwm.data.images import UnusableImageError, decode_image
from hf_dwm.data.rows import Row, Split, compute_digest
from hf_dwm.errors import InputError
from hf_dwm.suspects.local import LocalModel
from hf_dwm.utils.progress import show_progress

MAX_IMAGE_SIDE = 512
BATCH_SIZE = 128


def score_rows(model: LocalModel, split: Split) -> tuple[list[bytes], Tensor, Tensor]:
    """Return the digests, logits and class indices of the decodable rows of the model's classes.

    Raises:
        InputError: There is no such row.
    """
    class_ids = {name: index for index, name in enumerate(model.class_names or ())}
    rows = show_progress(_decode_rows(split.read(), class_ids), "Scoring", split.size, "row")
    digests, logits, labels = [], [], []
    for batch in batched(rows, BATCH_SIZE, strict=False):
        digests += [compute_digest(row.data) for row, _ in batch]
        labels += [class_ids[str(row.label)] for row, _ in batch]
        logits.append(model.compute_logits(model.preprocess([image for _, image in batch])))
    if not digests:
        raise InputError(
            "The evaluation split has no decodable image of the model's classes. Use a split with "
            "the same labels as the training split."
        )
    return digests, torch.cat(logits), torch.tensor(labels)


def sample_images(split: Split, count: int) -> list[Image.Image]:
    """Return about `count` images at a constant stride, since the split may be sorted by class."""
    labels = [row.label for row in split.read()]
    rows = islice(split.read(), 0, None, max(len(labels) // count, 1))
    return [image for _, image in _decode_rows(rows, set(filter(None, labels)))]


def _decode_rows(
    rows: Iterator[Row], classes: Collection[str]
) -> Iterator[tuple[Row, Image.Image]]:
    for row in rows:
        if row.label in classes:
            with suppress(UnusableImageError):
                yield row, Image.fromarray(decode_image(row.data, MAX_IMAGE_SIDE))
