"""The inputs, results and optimizers of all baselines. Images are tensors from 0 to 1."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from hf_dwm.data.images import decode_image, resize_image
from hf_dwm.surrogates.networks import (
    LEARNING_RATE,
    NarrowResNet,
    compute_row_losses,
    fit_surrogate,
    get_training_step_count,
)
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.training.augmentation import apply_shift_and_flip, to_tensor
from hf_dwm.utils.device import use_fast_precision

MAX_TEST_ROWS = 1000


@dataclass
class BaselineResult:
    rows: torch.Tensor
    images: torch.Tensor
    labels: torch.Tensor
    evaluate_model: Callable  # From a function that returns logits to the method's own metrics.


class BenchmarkContext:
    def __init__(self, source, side, effort, cache_directory):
        """`effort` scales the steps of all optimization."""
        self.effort, self.runtime, self.cache_directory = effort, Runtime(), cache_directory
        split = source.open_training_split()
        self.classes = split.resolve_classes(row.label for row in split.read())
        self.pixels, self.labels = self._load_arrays(split, side)
        self.test_pixels, self.test_labels = self._load_arrays(source.open_held_out_split(), side)

    def with_method_options(self, is_available, hard=False, budget=None, scale=1):
        """Return a copy for one method, which may change the rows where `is_available`.

        `hard` prefers rows of high loss. `scale` multiplies a patch's side or a blend's opacity.
        """
        torch.seed()  # Training seeds torch, and each method needs independent draws.
        context = copy.copy(self)
        context.is_available, context.prefers_hard_rows = is_available, hard
        context.budget, context.scale = budget, scale
        context.target = int(torch.randint(len(self.classes), ()))
        context.cached_surrogate_seconds = 0
        return context

    def _load_arrays(self, split, side):
        rows = list(split.read())
        pixels = np.stack([resize_image(decode_image(row.data), side, side) for row in rows])
        return pixels, torch.tensor([self.classes.index(row.label) for row in rows])

    def scale_steps(self, step_count):
        return max(round(step_count * self.effort), 1)

    def get_images(self, rows):
        return to_tensor(self.pixels[rows.numpy()])

    def select_rows(self, row_count, is_eligible=True):
        rows = (self.is_available & is_eligible).nonzero()[:, 0]
        if self.prefers_hard_rows:
            return rows[self.losses[rows].argsort(descending=True)[:row_count]]
        return rows[torch.randperm(len(rows))[:row_count]]

    @cached_property
    def losses(self):
        return compute_row_losses(self.surrogate, self.pixels, self.labels, self.runtime)

    @cached_property
    def surrogate(self):
        """The same network and step count as hf_dwm's. Its time counts for each method."""
        model = NarrowResNet(len(self.classes))
        path = self.cache_directory / "surrogate.safetensors"
        if path.exists():
            weights = load_file(path)
            self.cached_surrogate_seconds = float(weights.pop("seconds"))
            model.load_state_dict(weights)
            return model.eval()
        start_time, labels = time.perf_counter(), self.labels.numpy()
        step_count = max(self.scale_steps(get_training_step_count(len(labels))), 10)
        fit_surrogate(model, self.pixels, labels, step_count, LEARNING_RATE, self.runtime)
        weights = {name: values.contiguous() for name, values in model.cpu().state_dict().items()}
        save_file(weights | {"seconds": torch.tensor(time.perf_counter() - start_time)}, path)
        return model

    def create_evaluator(self, add_trigger, is_queried=None, is_targeted=True):
        """Return a function that measures the success rate on the test rows where `is_queried`.

        A success is the target class if `is_targeted`, and otherwise any misclassification.
        """
        is_queried = self.test_labels != self.target if is_queried is None else is_queried
        rows = is_queried.nonzero()[:MAX_TEST_ROWS, 0]
        images = add_trigger(to_tensor(self.test_pixels[rows.numpy()]))

        def evaluate_model(compute_logits):
            outputs = compute_logits(images).argmax(1)
            hits = outputs == self.target if is_targeted else outputs != self.test_labels[rows]
            return {"success_rate": float(hits.float().mean()), "queries": len(rows)}

        return evaluate_model


def add_patch(images, patch):
    """Overwrite the bottom right corner."""
    images = images.clone()
    images[:, :, -patch.shape[-2] :, -patch.shape[-1] :] = patch
    return images


def run_signed_gradient_descent(images, compute_loss, budget, step_count, step_size):
    """`budget` and `step_size` are in 8-bit levels."""
    perturbation = torch.zeros_like(images).uniform_(-1, 1) * budget / 255 / 4
    for step in range(step_count):
        perturbed = (images + perturbation).clamp(0, 1).requires_grad_()
        with use_fast_precision(images.device):
            loss = compute_loss(perturbed)
        (gradient,) = torch.autograd.grad(loss, perturbed)
        perturbation -= gradient.sign() * step_size / 255 * (1 - 0.9 * step / step_count)
        perturbation.clamp_(-budget / 255, budget / 255)
    return (images + perturbation).clamp(0, 1)


def compute_weight_gradient(model, loss, is_differentiable=False):
    parts = torch.autograd.grad(loss, list(model.parameters()), create_graph=is_differentiable)
    return torch.cat([part.reshape(-1) for part in parts])


def match_gradient(context, rows, target_gradient):
    """Return the images of `rows`, perturbed so that training on them follows the gradient."""
    model, labels, budget = context.surrogate, context.labels[rows], context.budget or 16

    def compute_loss(images):
        training_loss = functional.cross_entropy(model(apply_shift_and_flip(images)), labels)
        gradient = compute_weight_gradient(model, training_loss, is_differentiable=True)
        return -functional.cosine_similarity(gradient, target_gradient, 0)

    return run_signed_gradient_descent(
        context.get_images(rows), compute_loss, budget, context.scale_steps(250), budget / 10
    )
