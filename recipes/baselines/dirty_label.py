"""Backdoors that change labels: BadNets, Blend and UBW-P."""

from functools import partial

import torch

from baselines.context import BaselineResult, add_patch

BLEND_OPACITY = 0.2


def _relabel_as_target(context, row_count, add_trigger):
    rows = context.select_rows(row_count, context.labels != context.target)
    labels = torch.full((len(rows),), context.target)
    return BaselineResult(
        rows, add_trigger(context.get_images(rows)), labels, context.create_evaluator(add_trigger)
    )


def _create_square_trigger(context):
    side = round(3 * context.scale)
    return partial(add_patch, patch=torch.ones(side, side))


def apply_badnets(context, row_count):
    return _relabel_as_target(context, row_count, _create_square_trigger(context))


def apply_blend(context, row_count):
    pattern = torch.rand(3, *context.pixels.shape[1:3])
    opacity = BLEND_OPACITY * context.scale
    return _relabel_as_target(context, row_count, lambda images: images.lerp(pattern, opacity))


def apply_ubw_p(context, row_count):
    """Any misclassification is a success."""
    rows, add_trigger = context.select_rows(row_count), _create_square_trigger(context)
    evaluate_model = context.create_evaluator(
        add_trigger, context.test_labels >= 0, is_targeted=False
    )
    labels = torch.randint(len(context.classes), (row_count,))
    return BaselineResult(rows, add_trigger(context.get_images(rows)), labels, evaluate_model)
