import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from transformers import TimmWrapperImageProcessor

from hf_dwm.models.preprocessing import from_processor

SIDES = st.integers(8, 40)


def make_noise_image(height, width, mode="RGB"):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


@given(SIDES, SIDES, st.sampled_from(["center", "squash", "border"]), st.sampled_from([0.875, 1]))
def test_timm_preprocessing_equals_processor_output(height, width, crop_mode, crop_fraction):
    timm_config = {"input_size": (3, 16, 16), "crop_mode": crop_mode, "crop_pct": crop_fraction}
    processor = TimmWrapperImageProcessor(timm_config)
    images = [make_noise_image(height, width), make_noise_image(width, height)]
    assert torch.equal(from_processor(processor)(images), processor(images)["pixel_values"])


@pytest.mark.parametrize(
    ("mode", "steps", "mean"),
    [
        ("L", [transforms.Resize(12)], 0.4),
        ("L", [], [0.4]),
        ("RGB", [], [0.4]),
        ("RGB", [transforms.CenterCrop(30)], np.array([0.4, 0.5, 0.6])),
        ("RGB", [lambda image: np.asarray(image, np.float32)], [0.4, 0.5, 0.6]),
    ],
)
def test_batched_transform_equals_per_image_transform(mode, steps, mean):
    chain = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, mean)])
    image = make_noise_image(20, 24, mode)
    assert torch.equal(from_processor(chain)([image, image])[1], chain(image))
