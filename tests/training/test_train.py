import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from pydantic import ValidationError
from transformers import pipeline

import hf_dwm
from hf_dwm import InputError
from hf_dwm.training.augmentation import apply_random_resized_crop, apply_shift_and_flip
from hf_dwm.training.config import TrainingConfig
from hf_dwm.utils.filesystem import lock_output_directory
from tests.support.data import CLASSES, make_synthetic_dataset


def test_saved_model_is_accurate_and_loads_in_pipeline_and_timm(saved_model, data):
    image = data["test"][1]["image"]
    top_prediction = pipeline("image-classification", str(saved_model.folder))(
        image, function_to_apply="none"
    )[0]
    model = timm.create_model(f"local-dir:{saved_model.folder}", pretrained=True).eval()
    logits = model(
        timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    )[0]
    assert saved_model.accuracy > 0.9 and list(saved_model.class_accuracy) == CLASSES
    assert top_prediction["label"] == CLASSES[logits.argmax()] == "birch"
    assert top_prediction["score"] == pytest.approx(logits.max().item(), abs=1e-3)


def test_fine_tuning_keeps_head_with_same_classes(saved_model, data, tmp_path):
    tuned = hf_dwm.train(
        data,
        tmp_path / "tuned",
        model=str(saved_model.folder),
        epochs=0.1,
        learning_rate=1e-9,
        image_size=32,
    )
    assert tuned.accuracy > 0.9


@pytest.mark.skipif(
    sys.platform != "linux", reason="on other platforms, workers import the script again"
)
def test_script_without_main_guard_trains_with_workers(data, tmp_path):
    data["test"].to_parquet(tmp_path / "train.parquet")
    (tmp_path / "script.py").write_text(
        "import hf_dwm\n"
        "print('started')\n"
        "hf_dwm.train('train.parquet', 'model', model='test_resnet', epochs=1, workers=1)\n"
    )
    stdout = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert stdout == "started\n" and (tmp_path / "model" / "model.safetensors").exists()


def test_transformer_is_saved_with_requested_image_size(tmp_path):
    rows = make_synthetic_dataset(8, seed=1, size=(90, 70), format_name="JPEG")
    trained = hf_dwm.train(rows, tmp_path / "vit", model="test_vit", image_size=48, epochs=1)
    assert trained.accuracy is None
    assert len(pipeline("image-classification", str(trained.folder))(rows[0]["image"])) == 4


def test_train_rejects_invalid_arguments(data, saved_model, tmp_path):
    with pytest.raises(hf_dwm.InputError, match="already exists"):
        hf_dwm.train(data, saved_model.folder)
    with pytest.raises(hf_dwm.InputError, match="epochs"):
        hf_dwm.train(data, tmp_path, epochs=0)


@pytest.mark.parametrize(
    "options",
    [{"epochs": float("inf")}, {"batch_size": 2.5}, {"workers": -1}, {"seed": -1}, {"epoch": 1}],
)
def test_training_config_rejects_invalid_fields(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        TrainingConfig(**options)


def test_resolve_defaults_keeps_explicit_values():
    resolved = TrainingConfig().resolve_defaults(32)
    assert (resolved.model, resolved.image_size, resolved.epochs) == ("resnet10t", 64, 30)
    resolved = TrainingConfig().resolve_defaults(500)
    assert (resolved.image_size, resolved.epochs) == (224, 5)
    explicit = TrainingConfig(model="test_vit", image_size=48, epochs=0.5)
    assert explicit.resolve_defaults(32) == explicit


def test_shifts_are_crops_of_reflection_padded_image():
    image = torch.arange(3 * 16 * 8.0).view(1, 3, 16, 8)
    padded = torch.nn.functional.pad(image, (1, 1, 2, 2), "reflect")[0]
    windows = [padded[:, top : top + 16, left : left + 8] for top in range(5) for left in range(3)]
    expected = {
        window.numpy().tobytes() for window in [*windows, *(window.flip(2) for window in windows)]
    }
    shifted = apply_shift_and_flip(
        image.expand(600, -1, -1, -1), generator=torch.Generator().manual_seed(0)
    )
    assert {window.numpy().tobytes() for window in shifted} == expected


def test_crops_of_mixed_sizes_exclude_padding():
    torch.manual_seed(0)
    images = [
        np.full((height, width, 3), 255, np.uint8)
        for height, width in [(20, 60), (70, 25), (9, 9)] * 30
    ]
    crops = apply_random_resized_crop(images, 32)
    assert crops.shape == (90, 3, 32, 32) and crops.min() > 0.999


def test_marking_run_checks_its_output_before_training(data, model_key, tmp_path):
    with lock_output_directory(tmp_path / "out"), pytest.raises(InputError, match="Another run"):
        hf_dwm.train(data, tmp_path / "out", key=model_key)
    (tmp_path / "out.private").touch()
    with pytest.raises(InputError, match=r"Can't write to .*out\.private"):
        hf_dwm.train(data, tmp_path / "out", key=model_key)
    assert not model_key.copies
