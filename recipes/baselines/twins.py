"""Twins (Huang, Gong and Reiter, arXiv 2407.15100): one of two versions is published."""

import torch
from scipy import stats

from baselines.context import BaselineResult, run_signed_gradient_descent
from hf_dwm.surrogates.networks import DEFAULT_CHECKPOINT, TimmSurrogate
from hf_dwm.training.augmentation import apply_shift_and_flip

VIEW_COUNT = 16


def apply_twins(context, row_count):
    rows = context.select_rows(row_count)
    originals, labels = context.get_images(rows), context.labels[rows]
    extractor = TimmSurrogate(DEFAULT_CHECKPOINT, 64).eval().requires_grad_(False)

    def create_pair(first):
        return torch.stack([first, (2 * originals - first).clamp(0, 1)])

    def compute_loss(first):
        features, twin_features = extractor.extract_features(
            create_pair(first).flatten(0, 1), (-1,)
        )[0].chunk(2)
        return -(features - twin_features).norm(dim=1).sum()

    twins = create_pair(
        run_signed_gradient_descent(
            originals, compute_loss, context.budget or 10, context.scale_steps(90), 1
        )
    )
    bits, indices = torch.randint(2, (row_count,)), torch.arange(row_count)
    published, withheld = twins[bits, indices], twins[1 - bits, indices]

    def evaluate_model(compute_logits):
        """A sign test on all pairs, which has more power than its paper's sequential one."""
        vote_margins = torch.zeros(row_count)
        for view in range(VIEW_COUNT):
            for images, sign in ((published, 1), (withheld, -1)):
                views = apply_shift_and_flip(images, generator=torch.Generator().manual_seed(view))
                vote_margins += sign * (compute_logits(views).argmax(1) == labels)
        win_count, untied_count = int((vote_margins > 0).sum()), int((vote_margins != 0).sum())
        return {
            "success_rate": (win_count + (row_count - untied_count) / 2) / row_count,
            "p_value": stats.binom.sf(win_count - 1, untied_count, 0.5),
            "queries": 2 * VIEW_COUNT * row_count,
        }

    return BaselineResult(rows, published, labels, evaluate_model)
