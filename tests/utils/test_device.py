import ast
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments

import hf_dwm
from hf_dwm.cli import main
from hf_dwm.embedding.collator import WatermarkCollator
from hf_dwm.schemes.backdoor import neutral
from hf_dwm.schemes.backdoor.config import NeutralConfig
from hf_dwm.schemes.backdoor.optimization import TriggerRenderer
from hf_dwm.schemes.base import InputSpec, TrainingSchedule
from hf_dwm.schemes.fourier.batch_editor import FourierBatchEditor
from hf_dwm.schemes.trigger_test.pool import Mark
from hf_dwm.surrogates.networks import NarrowResNet, fit_surrogate
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.training.collator import ImageCollator
from hf_dwm.utils.device import get_device, move_to_device


@pytest.fixture(autouse=True)
def _reset_device():
    yield
    hf_dwm.use_device("auto")


@pytest.mark.parametrize(
    ("available", "requested", "expected", "expects_warning"),
    [
        ("mps", "mps", "mps", False),
        ("cuda", "cpu", "cpu", False),
        ("cuda", "auto", "cuda", False),
        (None, "mps", "cpu", True),
    ],
)
def test_use_device_selects_device_or_warns(
    monkeypatch, caplog, available, requested, expected, expects_warning
):
    accelerator = available and torch.device(available)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
    hf_dwm.use_device(requested)
    assert (get_device().type, f"no usable {requested}" in caplog.text) == (
        expected,
        expects_warning,
    )


@pytest.mark.parametrize(("name", "expected"), [("cuda", True), ("mps", False), ("cpu", False)])
def test_copies_are_non_blocking_only_for_cuda(name, expected):
    tensor = Mock()
    move_to_device(tensor, torch.device(name))
    tensor.to.assert_called_once_with(torch.device(name), non_blocking=expected)


def test_every_non_blocking_argument_comes_from_supports_non_blocking():
    root = Path(__file__).parents[2]
    values = {}
    for path in [*root.glob("hf_dwm/**/*.py"), *root.glob("recipes/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            is_keyword = isinstance(node, ast.keyword) and node.arg == "non_blocking"
            is_assignment = isinstance(node, ast.Assign) and any(
                getattr(target, "attr", None) == "non_blocking" for target in node.targets
            )
            if is_keyword or is_assignment:
                values[path.name, node.lineno] = ast.unparse(node.value).partition("(")[0]
    assert set(values.values()) == {"supports_non_blocking"}, values


def test_cli_rejects_unknown_device(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "demo"), "--device", "gpu"]) == 2
    assert "cuda" in capsys.readouterr().err and not (tmp_path / "demo").exists()


def test_inner_loops_do_not_synchronize_with_device(monkeypatch):
    """The meta device holds no values, so reading one raises, as does mixing in a CPU tensor."""
    runtime, pixels = Runtime(), np.zeros((8, 16, 16, 3), np.uint8)
    runtime.device = torch.device("meta")
    monkeypatch.setattr(runtime.accelerator, "prepare_model", lambda model: model)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(
        neutral, "_compute_whitening_matrix", lambda *_: torch.empty(224, 224, device="meta")
    )
    monkeypatch.setattr(neutral, "to_levels", lambda values, _: values)
    model = NarrowResNet(2)
    fit_surrogate(model, pixels, np.zeros(8, np.int64), 10, 0.1, runtime, sides=(8, 16))
    renderer, settings = (
        TriggerRenderer(16, 3, is_tiled=False, is_lossy=True),
        NeutralConfig(steps=2),
    )
    sample = SimpleNamespace(pixels=pixels)
    assert neutral.optimize_triggers(model, sample, renderer, settings, runtime).is_meta


@pytest.mark.parametrize("low_resolution_side", [16, None])
def test_batches_are_augmented_and_marked_on_device(low_resolution_side):
    rows = [(np.zeros((16, 16, 3), np.uint8), "ash")] * 16
    half, meta = [0.5] * 3, torch.device("meta")
    collator = ImageCollator({"ash": 0, "elm": 1}, 32, half, half, low_resolution_side, device=meta)
    triggers = np.ones((1, 32, 32, 3), np.int8)
    editor = FourierBatchEditor(
        SimpleNamespace(triggers=triggers, classes=("ash", "elm"), has_extra_class=False),
        SimpleNamespace(band=np.eye(32) > 0, wave_count=1),
        [Mark(0, 1, 0)],
        InputSpec(size=(32, 32), mean=half, std=half),
    )
    editor.start_training(TrainingSchedule(1, 16, is_resumed=False, rate=0.5), None)
    batch = WatermarkCollator(collator, editor)(rows)
    assert batch["pixel_values"].is_meta and batch["labels"].sum() == 8


@pytest.mark.parametrize("kind", ["dataset", "model"])
def test_key_creation_preserves_trainer_precision(kind, data, unmarked_model, tmp_path):
    arguments = TrainingArguments(tmp_path, bf16=True, use_cpu=True, report_to=[])
    if kind == "model":
        hf_dwm.create_model_key(unmarked_model, data["test"])
    else:
        hf_dwm.create_dataset_key(data["test"], steps=1)
    assert Trainer(torch.nn.Linear(1, 1), arguments).accelerator.mixed_precision == "bf16"
    AcceleratorState._reset_state()
