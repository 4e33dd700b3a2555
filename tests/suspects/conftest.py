import shutil

import pytest
import torch
from transformers import ViTConfig, ViTForImageClassification

from tests.support.suspects import VIT_SIZES, create_vit_processor


@pytest.fixture(scope="module")
def images(data):
    return list(data["test"][:5]["image"])


@pytest.fixture
def timm_directory(saved_model, tmp_path):
    return shutil.copytree(saved_model.folder, tmp_path / "model")


@pytest.fixture
def vit():
    torch.manual_seed(0)
    return ViTForImageClassification(ViTConfig(num_labels=7, **VIT_SIZES)).eval()


@pytest.fixture
def vit_directory(vit, tmp_path):
    vit.save_pretrained(tmp_path / "vit")
    create_vit_processor().save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"
