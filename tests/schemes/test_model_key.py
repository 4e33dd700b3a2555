import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hf_dwm
from hf_dwm import InputError
from hf_dwm.schemes.fourier.creation import select_band
from hf_dwm.schemes.fourier.heat_map import PerturbationEvaluator, compute_heat_map
from hf_dwm.schemes.fourier.waves import generate_wave_patterns, get_frequency_grid
from tests.support.data import encode_test_image, make_dataset_from_files, make_synthetic_dataset
from tests.support.models import TinyClassifier, to_model_input


def get_radii(shape):
    return np.linalg.norm(get_frequency_grid(shape) / np.array(shape), axis=2)


@pytest.mark.parametrize("shape", [(32, 32), (48, 33)])
def test_heat_map_finds_sensitive_band_with_few_forward_passes(shape):
    is_sensitive = (get_radii(shape) > 0.2) & (get_radii(shape) < 0.4)
    batch_sizes = []

    def compute_logits(batch):
        batch_sizes.append(len(batch))
        spectrum = torch.fft.fftshift(torch.fft.fft2(batch - 0.5), (2, 3)).abs().sum(1)
        return torch.stack(
            [spectrum[:, ~is_sensitive].amax(1), spectrum[:, is_sensitive].amax(1)], 1
        )

    images, labels = torch.full((128, 3, *shape), 0.5), torch.zeros(128, dtype=torch.long)
    heat_map = compute_heat_map(
        PerturbationEvaluator(compute_logits, images, labels, np.random.default_rng(0)),
        1.0,
        0.5,
        0.0,
    )
    assert ((heat_map >= 0.5) == is_sensitive).mean() > 0.9
    assert sum(batch_sizes) < heat_map.size * 128 / 10


def test_band_is_lower_frequency_cluster():
    radii = get_radii((32, 32))
    is_low, is_high = (radii > 0.15) & (radii < 0.25), radii > 0.5
    sensitive, band = select_band(np.where(is_low | is_high, 0.8, 0.1).astype(np.float32), 0.65)
    assert (sensitive == (is_low | is_high)).all() and (band == is_low).all()


@given(st.floats(20, 48), st.sampled_from([1, 3]), st.sampled_from([0, 3]))
def test_triggers_reach_psnr_and_lie_in_band(psnr, channel_count, wave_count):
    band = (get_radii((20, 28)) > 0.15) & (get_radii((20, 28)) < 0.3)
    patterns = generate_wave_patterns(
        band, 2, wave_count, channel_count, 255 / 10 ** (psnr / 20), np.random.default_rng(0)
    ).astype(float)
    actual_psnr = 10 * np.log10(255**2 / (patterns**2).mean((1, 2, 3)))
    assert (actual_psnr >= psnr).all() and (actual_psnr < psnr + 0.7).all()
    power = np.abs(np.fft.fftshift(np.fft.fft2(patterns, axes=(1, 2)), (1, 2))) ** 2
    assert power[:, band].sum() > 0.9 * power.sum()


def test_processor_determines_normalization(unmarked_model, data):
    key = hf_dwm.create_model_key(unmarked_model, data, processor=to_model_input)
    assert np.allclose([key.state.mean, key.state.std], 0.5)
    assert len(key.design.queries) == 512


def test_gray_non_square_images_get_matching_triggers():
    class BrightnessClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(1, 1, 1, bias=False)
            nn.init.ones_(self.layer.weight)

        def forward(self, pixels):
            score = self.layer(pixels)[:, 0, ::3, ::5].amax((1, 2)) - 0.54
            return torch.stack([-score, score], 1)

    rows = make_synthetic_dataset(64, seed=1, size=(24, 16))
    files = [
        encode_test_image(
            row["image"]
            .convert("L")
            .point([level // 8 + 90 + 50 * (row["label"] % 2) for level in range(256)])
        )
        for row in rows
    ]
    dataset = make_dataset_from_files(
        files, [label % 2 for label in rows["label"]], ["dark", "light"]
    )
    key = hf_dwm.create_model_key(BrightnessClassifier(), dataset)
    assert key.design.pool.triggers.shape == (64, 16, 24, 1)


def test_unusable_models_and_options_raise(unmarked_model, data):
    constant = TinyClassifier()
    nn.init.zeros_(constant.classifier.weight)
    with pytest.raises(InputError, match=r"at chance.*Train it first"):
        hf_dwm.create_model_key(constant, data)
    with pytest.raises(InputError, match="9 outputs"):
        hf_dwm.create_model_key(TinyClassifier(9), data)
    with pytest.raises(InputError, match="Lower `threshold`"):
        hf_dwm.create_model_key(unmarked_model, data, threshold=0.65, coefficient=0.01)
    with pytest.raises(InputError, match="waves=5000 exceeds"):
        hf_dwm.create_model_key(unmarked_model, data, waves=5000)


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (15, {}, "Only 15 images can serve as probes"),
        (128, {"queries": 100}, "Raise `queries`"),
        (128, {"candidates": 16, "marks": 3, "extra_class": True}, "out of reach"),
    ],
)
def test_infeasible_plans_raise_before_heat_map(
    unmarked_model, data, monkeypatch, row_count, options, message
):
    monkeypatch.setattr(PerturbationEvaluator, "compute_errors", lambda *_: pytest.fail("It ran."))
    with pytest.raises(InputError, match=message):
        hf_dwm.create_model_key(unmarked_model, data["test"].take(row_count), **options)


def test_seed_determines_design(unsaved_model_key, create_seeded_model_key):
    pool = create_seeded_model_key(candidates=32, marks=4, queries=256, psnr=22).design.pool
    assert np.array_equal(pool.triggers, unsaved_model_key.design.pool.triggers)
    assert np.array_equal(pool.probes, unsaved_model_key.design.pool.probes)
