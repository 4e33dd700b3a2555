"""Data Taggants (Bouaziz et al., arXiv 2410.09101): noise images with secret labels."""

import torch
from scipy import stats
from torch.nn import functional

from baselines.context import BaselineResult, compute_weight_gradient, match_gradient

KEY_COUNT = 10


def apply_taggants(context, row_count):
    model, class_count = context.surrogate, len(context.classes)
    keys = torch.rand(KEY_COUNT, 3, *context.pixels.shape[1:3])
    labels = torch.randint(class_count, (KEY_COUNT,))
    is_unused, rows, images = torch.ones(len(context.labels), dtype=torch.bool), [], []
    for index, (key, label) in enumerate(zip(keys.split(1), labels.split(1), strict=True)):
        key_rows = context.select_rows(
            len(range(index, row_count, KEY_COUNT)), is_unused & (context.labels == label)
        )
        is_unused[key_rows] = False
        rows.append(key_rows)
        target_gradient = compute_weight_gradient(
            model, functional.cross_entropy(model(key), label)
        )
        images.append(match_gradient(context, key_rows, target_gradient))

    def evaluate_model(compute_logits):
        """Use the top label alone, as all other methods do."""
        hit_count = int((compute_logits(keys).argmax(1) == labels).sum())
        p_value = stats.binom.sf(hit_count - 1, KEY_COUNT, 1 / class_count)
        return {"success_rate": hit_count / KEY_COUNT, "p_value": p_value, "queries": KEY_COUNT}

    return BaselineResult(
        torch.cat(rows), torch.cat(images), context.labels[torch.cat(rows)], evaluate_model
    )
