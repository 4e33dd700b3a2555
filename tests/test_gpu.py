import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState

import hf_dwm
from hf_dwm.models.inference import compute_logits
from hf_dwm.schemes.backdoor.optimization import TriggerRenderer
from hf_dwm.training.collator import ImageCollator
from tests.support.data import SMALL_TRIGGER_OPTIONS
from tests.support.models import to_tensor_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _reset_accelerator_state():
    """Accelerate would keep the CPU device of an earlier test's Trainer."""
    AcceleratorState._reset_state(reset_partial_state=True)


def count_synchronizations(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "renderer", [TriggerRenderer(32, 3, False, False), TriggerRenderer(128, 3, True, False)]
)
def test_views_match_cpu(renderer):
    images, triggers = (
        torch.rand(4, 3, renderer.side, renderer.side),
        torch.rand(4, *renderer.trigger_shape) / 16,
    )
    cpu_result, gpu_result = (
        renderer.render_views(
            images.to(device), triggers.to(device), torch.Generator().manual_seed(0)
        )
        for device in ("cpu", "cuda")
    )
    assert torch.allclose(cpu_result, gpu_result.cpu(), atol=1e-4)


@pytest.mark.parametrize("low_resolution_side", [16, None])
def test_augmented_batches_match_cpu(low_resolution_side):
    images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)

    def collate_batch(device):
        torch.manual_seed(0)
        collator = ImageCollator(
            {"ash": 0}, 32, [0.5] * 3, [0.5] * 3, low_resolution_side, device=device
        )
        return collator([(image, "ash") for image in images])["pixel_values"]

    assert torch.allclose(collate_batch(None), collate_batch(torch.device("cuda")).cpu(), atol=1e-3)


def test_logits_match_cpu(unmarked_model, data):
    inputs = torch.stack([row["pixel_values"] for row in to_tensor_rows(data["test"])])
    cpu_result, gpu_result = (
        compute_logits(copy.deepcopy(unmarked_model).to(device), inputs)
        for device in ("cpu", "cuda")
    )
    assert torch.allclose(cpu_result, gpu_result, atol=0.03 * float(cpu_result.abs().max()))


def test_key_creation_and_training_use_gpu(data, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    key = hf_dwm.create_dataset_key(data, **SMALL_TRIGGER_OPTIONS)
    assert torch.cuda.max_memory_allocated() > initial_bytes
    assert 0 < np.abs(key.design.pool.triggers).max() <= 16
    options = {"image_size": 32, "epochs": 6, "batch_size": 32, "learning_rate": 0.05}
    assert hf_dwm.train(data, tmp_path / "model", model="test_resnet", **options).accuracy > 0.8


def test_key_creation_steps_do_not_synchronize(data):
    short_run_count, long_run_count = (
        count_synchronizations(
            partial(hf_dwm.create_dataset_key, data, **SMALL_TRIGGER_OPTIONS | {"steps": steps})
        )
        for steps in (2, 22)
    )
    assert 0 < long_run_count <= short_run_count


def test_training_steps_do_not_synchronize(data, tmp_path):
    train = partial(hf_dwm.train, data, model="test_resnet", epochs=1)
    short_run_count, long_run_count = (
        count_synchronizations(partial(train, tmp_path / str(size), batch_size=size))
        for size in (160, 8)
    )
    assert 0 < long_run_count <= short_run_count
