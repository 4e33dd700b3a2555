"""Querying suspect adapters without a key."""

import json
import warnings

import numpy as np
import torch
from transformers import ViTImageProcessor

from hf_dwm.suspects.registry import PreprocessingOptions, resolve_suspect

VIT_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 8,
    "initializer_range": 0.3,
}


def create_vit_processor():
    return ViTImageProcessor(size={"height": 24, "width": 24}, image_mean=[0.3] * 3)


def preprocess_for_vit(images):
    return create_vit_processor()(images, return_tensors="pt")["pixel_values"]


def create_adapter(suspect, **options):
    return resolve_suspect(suspect, PreprocessingOptions(**options))


def query_outputs(suspect, images, **options):
    outputs = dict(create_adapter(suspect, **options).answer_queries(enumerate(images)))
    return [outputs[index] for index in sorted(outputs)]


def query_scores(suspect, images, **options):
    """Return each image's scores, sorted by label."""
    return np.array(
        [
            [score for _, score in sorted(zip(reply.labels, reply.scores, strict=True))]
            for reply in query_outputs(suspect, images, **options)
        ]
    )


def assert_close(actual, expected):
    """The tolerance allows for bf16 on CPUs that support it."""
    expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected)
    np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def export_onnx(module, path, side, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), torch.rand(2, 3, side, side), path, dynamo=False, **options
        )
    return path
