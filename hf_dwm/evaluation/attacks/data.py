"""Attacks that change the training data, and train a new model on it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from hf_dwm.data.images import UnusableImageError, decode_image, encode_image, open_image
from hf_dwm.data.rows import Row, Split, compute_digest
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.evaluation.scoring import score_rows
from hf_dwm.suspects.local import LocalModel
from hf_dwm.training.collator import ImageCollator
from hf_dwm.training.trainer import LABEL_SMOOTHING
from hf_dwm.utils.device import to_channel_tensor

JPEG_QUALITY = 75
MIXUP_ALPHA = 0.2
ERASING_PROBABILITY = 0.25
CLEANING_DROP_FRACTION = 0.01
CLEANING_EPOCH_FRACTION = 0.2

ImageTransform = Callable[[Image.Image], Image.Image]


def compress_image(image: Image.Image) -> Image.Image:
    """Encode and decode as JPEG at quality 75."""
    return open_image(encode_image(image, "JPEG", quality=JPEG_QUALITY))


def resample_image(image: Image.Image) -> Image.Image:
    """Resize to three quarters of each side, and back."""
    downscaled = image.resize(
        (image.width * 3 // 4, image.height * 3 // 4), Image.Resampling.BILINEAR
    )
    return downscaled.resize(image.size, Image.Resampling.BILINEAR)


def apply_gaussian_blur(image: Image.Image) -> Image.Image:
    """Blur with a standard deviation of 1 pixel."""
    return image.filter(ImageFilter.GaussianBlur(1))


def apply_median_filter(image: Image.Image) -> Image.Image:
    """Replace each pixel by the median of its 3x3 neighborhood."""
    return image.filter(ImageFilter.MedianFilter(3))


def train_on_filtered_images(context: AttackContext, image_filter: ImageTransform) -> LocalModel:
    """Apply `image_filter` to every training image."""

    def read_filtered_rows() -> Iterator[Row]:
        for row in context.training_split.read():
            with suppress(UnusableImageError):
                image = image_filter(Image.fromarray(decode_image(row.data)))
                yield Row(encode_image(image, "PNG", compress_level=1), row.label)

    return context.train_model(replace(context.training_split, read=read_filtered_rows))


def train_with_strong_augmentation(context: AttackContext) -> LocalModel:
    """Add TrivialAugment, random erasing and mixup to the default crops."""
    return context.train_model(context.training_split, _augment_batch)


def train_on_subset(context: AttackContext) -> LocalModel:
    """Train on half of the rows, for as many steps as on all."""
    subset = context.training_split.filter_rows(lambda row: compute_digest(row.data)[-1] % 2)
    return context.train_model(subset, epochs=2 * context.epochs)


def train_on_diluted_data(context: AttackContext) -> LocalModel:
    """Add the rows of `dilution_split`. Classes that only it has become further outputs."""
    training_split, dilution_split = context.training_split, context.dilution_split
    assert dilution_split
    return context.train_model(Split(lambda: chain(training_split.read(), dilution_split.read())))


def train_without_high_loss_rows(context: AttackContext) -> LocalModel:
    """Drop the 1% of rows with the highest loss, as label cleaning does.

    The losses come from a short run, because a converged model has memorized its hard rows.
    """
    split = context.training_split
    scoring_model = context.train_model(split, epochs=CLEANING_EPOCH_FRACTION * context.epochs)
    digests, logits, labels = score_rows(scoring_model, split)
    losses = functional.cross_entropy(logits, labels, reduction="none")
    indices = losses.topk(round(CLEANING_DROP_FRACTION * len(losses))).indices
    dropped_digests = {digests[index] for index in indices}
    return context.train_model(
        split.filter_rows(lambda row: compute_digest(row.data) not in dropped_digests)
    )


def _augment_batch(
    collator: ImageCollator, pixels: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    class_count = len(collator.class_ids)
    mean, std = to_channel_tensor(collator.mean, pixels), to_channel_tensor(collator.std, pixels)
    transform = v2.Compose([v2.TrivialAugmentWide(), v2.RandomErasing(ERASING_PROBABILITY)])
    images = torch.stack([transform(image) for image in (pixels * std + mean).clamp(0, 1)])
    images, targets = v2.MixUp(alpha=MIXUP_ALPHA, num_classes=class_count)(images, labels)
    return (images - mean) / std, targets * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / class_count
