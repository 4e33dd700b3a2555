"""Backdoors that keep labels: LCBA, HTBA and UBW-C.

The first two run on the Adversarial Robustness Toolbox, which is the `baselines` extra.
"""

import sys
from contextlib import redirect_stdout
from functools import partial

import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.attacks.poisoning import HiddenTriggerBackdoor, PoisoningAttackBackdoor
from art.estimators.classification import PyTorchClassifier
from torch import nn
from torch.nn import functional

from baselines.context import BaselineResult, add_patch, compute_weight_gradient, match_gradient

CHECKERBOARD = torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
CANDIDATE_ROW_COUNT = 5000


def _add_corner_patches(images):
    for axis in (2, 3, 2, 3):
        images = add_patch(images, CHECKERBOARD).flip(axis)
    return images


def _create_random_trigger(context):
    side = context.pixels.shape[1] // 4
    return partial(add_patch, patch=torch.rand(3, side, side).round())


class FeatureExtractor(nn.Module):
    def __init__(self, surrogate):
        super().__init__()
        self.surrogate = surrogate

    def forward(self, images):
        return self.surrogate.extract_features(images)[-1]


def _create_classifier(context):
    model = nn.Sequential(FeatureExtractor(context.surrogate), context.surrogate.head)
    shape, class_count = (3, *context.pixels.shape[1:3]), len(context.classes)
    return PyTorchClassifier(
        model, nn.CrossEntropyLoss(), shape, class_count, clip_values=(0, 1), device_type="cpu"
    )


def apply_lcba(context, row_count):
    rows = context.select_rows(row_count, context.labels == context.target)
    labels, budget = context.labels[rows], (context.budget or 8) / 255
    attack = ProjectedGradientDescent(
        _create_classifier(context),
        eps=budget,
        eps_step=1.5 / 255,
        max_iter=context.scale_steps(100),
        verbose=False,
    )
    adversarial_images = torch.from_numpy(
        attack.generate(context.get_images(rows).numpy(), labels.numpy())
    )
    return BaselineResult(
        rows,
        _add_corner_patches(adversarial_images),
        labels,
        context.create_evaluator(_add_corner_patches),
    )


def apply_htba(context, row_count):
    """Success is measured on the one source class, as in its paper."""
    source, add_trigger = (
        (context.target + 1) % len(context.classes),
        _create_random_trigger(context),
    )
    rows = torch.cat(
        [
            context.select_rows(row_count, context.labels == label)
            for label in (context.target, source)
        ]
    )
    one_hot = torch.eye(len(context.classes)).numpy()
    attack = HiddenTriggerBackdoor(
        _create_classifier(context),
        target=one_hot[context.target],
        source=one_hot[source],
        feature_layer=0,
        backdoor=PoisoningAttackBackdoor(
            lambda images: add_trigger(torch.from_numpy(images)).numpy()
        ),
        eps=16 / 255,
        learning_rate=0.003,
        decay_iter=20,
        stopping_threshold=1e-3,
        max_iter=context.scale_steps(1000),
        poison_percent=1,
        verbose=False,
    )
    with redirect_stdout(sys.stderr):
        images, indices = attack.poison(
            context.get_images(rows).numpy(), one_hot[context.labels[rows]]
        )
    evaluate_model = context.create_evaluator(add_trigger, context.test_labels == source)
    return BaselineResult(
        rows[indices], torch.from_numpy(images), context.labels[rows[indices]], evaluate_model
    )


def apply_ubw_c(context, row_count):
    """One round, without the retraining of the surrogate that its paper alternates with."""
    model, source, add_trigger = context.surrogate, context.target, _create_random_trigger(context)
    source_rows = context.select_rows(500, context.labels == source)
    logits = model(add_trigger(context.get_images(source_rows)))
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    target_gradient = compute_weight_gradient(
        model, -functional.cross_entropy(logits, context.labels[source_rows]) - 2 * entropy
    )

    candidate_rows = context.select_rows(max(context.scale_steps(CANDIDATE_ROW_COUNT), row_count))
    norms = [
        compute_weight_gradient(
            model, functional.cross_entropy(model(context.get_images(row)), context.labels[row])
        ).norm()
        for row in candidate_rows.split(1)
    ]
    rows = candidate_rows[torch.stack(norms).topk(row_count).indices]
    evaluate_model = context.create_evaluator(
        add_trigger, context.test_labels == source, is_targeted=False
    )
    return BaselineResult(
        rows, match_gradient(context, rows, target_gradient), context.labels[rows], evaluate_model
    )
