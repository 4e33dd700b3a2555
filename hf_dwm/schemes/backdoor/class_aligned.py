"""The method of Chen et al. (2024): triggers optimized toward one class, on random carriers."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hf_dwm.data.images import Pixels, crop_center
from hf_dwm.data.sources import DatasetSelection, open_source
from hf_dwm.models.heads import add_output_class
from hf_dwm.schemes.backdoor.allocation import Allocation
from hf_dwm.schemes.backdoor.config import ClassAlignedConfig
from hf_dwm.schemes.backdoor.optimization import (
    TriggerGenerationResult,
    TriggerRenderer,
    run_projected_gradient_descent,
    to_levels,
)
from hf_dwm.schemes.trigger_test.patterns import Pattern
from hf_dwm.surrogates.networks import (
    DEFAULT_CHECKPOINT,
    LEARNING_RATE,
    NarrowResNet,
    Surrogate,
    TimmSurrogate,
    fit_surrogate,
    get_training_step_count,
)
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample, DatasetStatistics
from hf_dwm.training.augmentation import to_tensor

FINE_TUNING_EPOCHS = 5
FINE_TUNING_BATCH_SIZE = 32
FINE_TUNING_LEARNING_RATE = 0.002
MIN_FINE_TUNING_STEPS = 10
MAX_FINE_TUNING_STEPS = 200
IMAGES_PER_TRIGGER = 4
REFINEMENT_BATCH_SIZE = 512
REFINEMENT_LEARNING_RATE = 0.1
MAX_REFINEMENT_STEPS = 20


def generate_triggers(
    sample: DatasetSample,
    renderer: TriggerRenderer,
    allocation: Allocation,
    config: ClassAlignedConfig,
    runtime: Runtime,
) -> TriggerGenerationResult:
    target_pixels = sample.pixels[sample.labels == allocation.targets[0]]
    surrogate = _create_surrogate(target_pixels, renderer, config, runtime)
    trigger_count, budget = config.candidate_count, config.budget
    device_pixels = runtime.to_device(target_pixels)

    def compute_target_loss(images: Tensor, triggers: Tensor) -> Tensor:
        """Return the log-odds against the target, whose gradient does not underflow."""
        views = renderer.render_views(images, triggers, runtime.process_generator)
        logits = surrogate(views).float()
        return (logits[:, :-1].logsumexp(1) - logits[:, -1]).sum()

    def compute_batch_loss(triggers: Tensor) -> Tensor:
        images, _ = runtime.sample_batch(device_pixels, IMAGES_PER_TRIGGER)
        return compute_target_loss(
            images.repeat(trigger_count, 1, 1, 1), triggers.repeat_interleave(len(images), 0)
        )

    def refine_triggers(triggers: Pattern, rows: list[int]) -> Pattern:
        carriers = to_tensor(sample.pixels[rows]).to(runtime.device)
        values = torch.from_numpy(triggers).movedim(-1, -3) / budget
        batches = [
            run_projected_gradient_descent(
                values[pairs // len(rows)],
                partial(compute_target_loss, carriers[pairs % len(rows)]),
                budget,
                min(config.steps, MAX_REFINEMENT_STEPS),
                runtime,
                REFINEMENT_LEARNING_RATE,
            )
            for pairs in torch.arange(trigger_count * len(rows)).split(REFINEMENT_BATCH_SIZE)
        ]
        return to_levels(torch.cat(batches).unflatten(0, (trigger_count, len(rows))), budget)

    # The test needs many triggers for the one class, so each is initialized independently.
    initial_values = runtime.rng.uniform(-1, 1, (trigger_count, *renderer.trigger_shape))
    values = run_projected_gradient_descent(
        torch.from_numpy(initial_values).float(), compute_batch_loss, budget, config.steps, runtime
    )
    return TriggerGenerationResult(
        to_levels(values, budget),
        priority=runtime.rng.random(len(sample.pixels)),
        refine_triggers=refine_triggers if config.per_carrier else None,
    )


def _create_surrogate(
    target_pixels: Pixels, renderer: TriggerRenderer, config: ClassAlignedConfig, runtime: Runtime
) -> Surrogate:
    """Train out of distribution, then fine-tune on the target, which is the last class."""
    model: Surrogate
    side = renderer.view_side
    if config.ood is None:
        model = TimmSurrogate(config.surrogate or DEFAULT_CHECKPOINT, max(side, 64))
        target = add_output_class(model.backbone)
    else:
        split = open_source(config.ood, DatasetSelection()).open_single_or_training_split()
        statistics = DatasetStatistics.from_split(split)
        sample = DatasetSample(statistics, tuple(statistics.class_counts), runtime.rng)
        pixels = np.stack([crop_center(image, side, side) for image in sample.pixels])
        target = len(statistics.classes)
        model = NarrowResNet(target + 1)
        step_count = get_training_step_count(len(pixels))
        fit_surrogate(model, pixels, sample.labels, step_count, LEARNING_RATE, runtime)
    step_count = FINE_TUNING_EPOCHS * len(target_pixels) // FINE_TUNING_BATCH_SIZE
    fit_surrogate(
        model,
        target_pixels,
        np.full(len(target_pixels), target),
        min(max(step_count, MIN_FINE_TUNING_STEPS), MAX_FINE_TUNING_STEPS),
        FINE_TUNING_LEARNING_RATE,
        runtime,
        FINE_TUNING_BATCH_SIZE,
    )
    return model.requires_grad_(False)
