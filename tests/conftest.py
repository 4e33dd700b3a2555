import logging
import os
from functools import cache, partial

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_XET"] = "1"
os.environ["TQDM_DISABLE"] = "1"

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants, hf_api
from hypothesis import settings

import hf_dwm
from hf_dwm.schemes.registry import SCHEMES
from tests.support.data import SMALL_TRIGGER_OPTIONS, make_synthetic_dataset, save_key_with_secret
from tests.support.hub import Hub
from tests.support.models import train_tiny_classifier

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_key_and_cache_directories(tmp_path_factory):
    os.environ["HF_DWM_HOME"] = str(tmp_path_factory.mktemp("keys"))
    os.environ["HF_DATASETS_CACHE"] = datasets.config.HF_DATASETS_CACHE = str(
        tmp_path_factory.mktemp("cache")
    )


@pytest.fixture(scope="session")
def create_seeded_model_key(unmarked_model, data):
    return partial(hf_dwm.create_model_key, unmarked_model, data["test"], seed=0)


@pytest.fixture(autouse=True)
def _reset_log_level():
    """A command sets the level for its process, which all tests share."""
    logging.getLogger("hf_dwm").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def data():
    return datasets.DatasetDict(
        train=make_synthetic_dataset(320, seed=1), test=make_synthetic_dataset(128, seed=2)
    )


@pytest.fixture(scope="session")
def unsaved_trigger_key(data):
    return hf_dwm.create_dataset_key(data, seed=0, **SMALL_TRIGGER_OPTIONS)


@pytest.fixture
def trigger_key(unsaved_trigger_key, tmp_path):
    """A key of the scheme "neutral", saved, with an empty record and a fixed secret."""
    return save_key_with_secret(unsaved_trigger_key, tmp_path / "saved-keys" / "data.key")


@pytest.fixture(scope="session")
def get_scheme_key(request, data):
    """Return a function from a scheme's name to an unsaved key, which is created once."""
    options = {
        "filter": {},
        "holdout": {"method": "holdout", "holdout_pairs": 24},
        "filter+holdout": {"holdout_pairs": 24},
        "class-aligned": {"method": "class-aligned", "ood": data["test"], **SMALL_TRIGGER_OPTIONS},
    }
    fixture_names = {"neutral": "unsaved_trigger_key", "fourier": "unsaved_model_key"}

    @cache
    def get_key(name):
        if name in fixture_names:
            return request.getfixturevalue(fixture_names[name])
        return hf_dwm.create_dataset_key(data, seed=0, **options[name])

    return get_key


@pytest.fixture(params=SCHEMES)
def scheme_key(request, get_scheme_key, tmp_path):
    """Each registered scheme's key, saved, with an empty record and a fixed secret."""
    return save_key_with_secret(get_scheme_key(request.param), tmp_path / "keys" / "scheme.key")


@pytest.fixture
def key(get_scheme_key, tmp_path):
    """A key of the default scheme, saved, with an empty record and a fixed secret."""
    return save_key_with_secret(get_scheme_key("filter"), tmp_path / "keys" / "default.key")


@pytest.fixture(scope="session")
def unmarked_model(data):
    return train_tiny_classifier(data["train"])


@pytest.fixture(scope="session")
def unsaved_model_key(create_seeded_model_key):
    return create_seeded_model_key(candidates=32, marks=4, queries=256, psnr=22)


@pytest.fixture
def model_key(unsaved_model_key, tmp_path):
    return save_key_with_secret(unsaved_model_key, tmp_path / "saved-keys" / "model.key")


@pytest.fixture(scope="session")
def saved_model(data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("models") / "unmarked"
    return hf_dwm.train(
        data,
        output_directory,
        model="test_resnet",
        image_size=32,
        epochs=6,
        batch_size=32,
        learning_rate=0.05,
    )


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    with server.serve_requests() as server.url:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_owner_token")
        HfFileSystem.clear_instance_cache()
        yield server
