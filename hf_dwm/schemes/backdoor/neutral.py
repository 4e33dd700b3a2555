"""Triggers that favor no class, on the rows that are hardest to learn.

A model can't fit a hard row by its content, so it learns the trigger instead. A model that was not
trained on the marked data has no reason to prefer any class for that trigger.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_dwm.data.distortion import psnr_to_rms
from hf_dwm.schemes.backdoor.allocation import Allocation
from hf_dwm.schemes.backdoor.calibration import PsnrTarget
from hf_dwm.schemes.backdoor.config import NeutralConfig
from hf_dwm.schemes.backdoor.optimization import (
    TILE_SIDE,
    TriggerGenerationResult,
    TriggerRenderer,
    run_projected_gradient_descent,
    to_levels,
)
from hf_dwm.schemes.trigger_test.patterns import Pattern
from hf_dwm.surrogates.networks import (
    DEFAULT_CHECKPOINT,
    NarrowResNet,
    Surrogate,
    TimmSurrogate,
    compute_linear_probe_hardness,
    train_surrogate,
)
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample

WHITENING_RIDGE = 0.05  # Of the mean eigenvalue, so that whitening does not amplify dead features.
WHITENING_ROW_COUNT = 1536
SHIFT_MOMENTUM = 0.7  # Without it, the sampling noise of a batch would count as volume.
CLASS_BIAS_WEIGHT = 0.3
OUTLIER_FRACTION = 0.005
IMAGES_PER_TRIGGER = 12


def generate_triggers(
    sample: DatasetSample,
    renderer: TriggerRenderer,
    allocation: Allocation,
    config: NeutralConfig,
    runtime: Runtime,
) -> TriggerGenerationResult:
    surrogate, priority = compute_row_priorities(sample, renderer, config.surrogate, runtime)
    return TriggerGenerationResult(
        optimize_triggers(surrogate, sample, renderer, config, runtime),
        priority,
        PsnrTarget(config.get_psnr(not renderer.is_tiled), is_explicit=config.psnr is not None),
        classify=surrogate if isinstance(surrogate, NarrowResNet) else None,
    )


def compute_row_priorities(
    sample: DatasetSample, renderer: TriggerRenderer, checkpoint: str | None, runtime: Runtime
) -> tuple[Surrogate, np.ndarray]:
    """Return a surrogate, and each row's priority as a carrier.

    Low-resolution images need a network trained on them. For others a pretrained one suffices.
    """
    if checkpoint is None and not renderer.is_tiled:
        network, losses = train_surrogate(sample, runtime)
        return network, _demote_outliers(losses)
    checkpoint = checkpoint or DEFAULT_CHECKPOINT
    surrogate = TimmSurrogate(checkpoint, max(renderer.view_side, 64)).to(runtime.device).eval()
    return surrogate, compute_linear_probe_hardness(checkpoint, sample, runtime)


def optimize_triggers(
    surrogate: Surrogate,
    sample: DatasetSample,
    renderer: TriggerRenderer,
    config: NeutralConfig,
    runtime: Runtime,
) -> Pattern:
    """Return the triggers whose shifts of the whitened features span the largest volume.

    A model learns a trigger in proportion to that shift, and confuses triggers with similar shifts.
    The volume rewards both length and orthogonality.
    """
    surrogate.requires_grad_(False)
    whitening = _compute_whitening_matrix(surrogate, sample, renderer, runtime)
    trigger_count, budget = config.candidate_count, config.budget
    rms = psnr_to_rms(config.get_psnr(not renderer.is_tiled)) / 255
    pixels = runtime.to_device(sample.pixels)
    mean_shifts = torch.zeros(trigger_count, len(whitening), device=runtime.device)

    def compute_loss(tiles: Tensor) -> Tensor:
        nonlocal mean_shifts
        images, _ = runtime.sample_batch(pixels, IMAGES_PER_TRIGGER)
        triggers = _normalize_and_tile_triggers(tiles, renderer, rms)
        triggers = functional.pad(triggers, (0, 0, 0, 0, 0, 0, 1, 0))  # Index 0 is no trigger.
        views = renderer.render_views(
            images.repeat(trigger_count + 1, 1, 1, 1),
            triggers.repeat_interleave(len(images), 0),
            runtime.process_generator,
        )
        layers = [
            layer.float().unflatten(0, (trigger_count + 1, -1)).mean(1)
            for layer in surrogate.extract_features(views)
        ]
        with torch.autocast(runtime.device.type, enabled=False):
            features = torch.cat(layers, 1)
            batch_shifts = (features[1:] - features[0]) @ whitening
            shifts = torch.lerp(batch_shifts, mean_shifts, SHIFT_MOMENTUM)
            mean_shifts = shifts.detach()
            gram = shifts @ shifts.T + torch.eye(trigger_count, device=runtime.device)
            log_volume = _compute_log_determinant(gram) / (1 - SHIFT_MOMENTUM)
            class_bias = _compute_class_bias_loss(surrogate, layers[-1][1:])
            return CLASS_BIAS_WEIGHT * class_bias - log_volume

    shape = (trigger_count, renderer.channel_count, TILE_SIDE, TILE_SIDE)
    initial_tiles = torch.from_numpy(runtime.rng.uniform(-0.5, 0.5, shape)).float()
    tiles = run_projected_gradient_descent(
        initial_tiles, compute_loss, budget, config.steps, runtime
    )
    triggers = _normalize_and_tile_triggers(tiles * budget / 255, renderer, rms)
    return to_levels(triggers, 255).clip(-budget, budget)


def _compute_log_determinant(gram: Tensor) -> Tensor:
    """`cholesky_ex` is the only routine for this that does not synchronize with the device."""
    logarithm: Tensor = 2 * torch.linalg.cholesky_ex(gram).L.diagonal().log().sum()
    return logarithm


def _compute_class_bias_loss(surrogate: Surrogate, features: Tensor) -> Tensor:
    """Return how much the triggers differ in their logits, or 0 for a pretrained surrogate."""
    if not isinstance(surrogate, NarrowResNet):
        return features.new_zeros(())
    logits: Tensor = surrogate.head(features)
    return (logits - logits.mean(0)).var(1).sum()


def _demote_outliers(hardness: np.ndarray) -> np.ndarray:
    """Give the hardest rows the 90th percentile's priority: label cleaning drops most of them."""
    outlier, replacement = np.quantile(hardness, [1 - OUTLIER_FRACTION, 0.9], method="higher")
    return np.where(hardness > outlier, replacement, hardness)


def _normalize_and_tile_triggers(tiles: Tensor, renderer: TriggerRenderer, rms: float) -> Tensor:
    """Return triggers of the renderer's shape, scaled down where they exceed `rms` on an image."""
    rendered = tiles = tiles - tiles.mean((2, 3), keepdim=True)  # An offset is not learned.
    if renderer.is_tiled:  # Interpolation attenuates high frequencies.
        rendered = functional.interpolate(tiles.repeat(1, 1, 3, 3), scale_factor=2, mode="bilinear")
    tiles = tiles * (rms / rendered.square().mean((1, 2, 3), keepdim=True).sqrt()).clamp(max=1)
    side = renderer.trigger_shape[1]
    return tiles.repeat(1, 1, side // TILE_SIDE + 1, side // TILE_SIDE + 1)[..., :side, :side]


def _compute_whitening_matrix(
    surrogate: Surrogate, sample: DatasetSample, renderer: TriggerRenderer, runtime: Runtime
) -> Tensor:
    """Whiten the concatenated features of all layers, so that correlated ones count once."""

    def extract_features(images: Tensor) -> Tensor:
        no_trigger = torch.zeros(1, *renderer.trigger_shape, device=images.device)
        views = renderer.render_views(images, no_trigger, runtime.process_generator)
        return torch.cat(surrogate.extract_features(views), 1)

    rows = runtime.rng.integers(len(sample.pixels), size=WHITENING_ROW_COUNT)
    features = runtime.map_batches(sample.pixels[rows], extract_features, "Whitening features")
    variances, axes = torch.linalg.eigh(features.cpu().T.cov())
    whitening: Tensor = axes * (variances + WHITENING_RIDGE * variances.mean() + 1e-12).rsqrt()
    return whitening.to(runtime.device)
