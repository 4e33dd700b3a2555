import numpy as np
import pytest
import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from hf_dwm import InputError
from hf_dwm.suspects.outputs import Embedding
from hf_dwm.suspects.registry import PreprocessingOptions, resolve_local_model
from tests.support.servers import EndpointServer
from tests.support.suspects import (
    VIT_SIZES,
    assert_close,
    create_adapter,
    create_vit_processor,
    export_onnx,
    preprocess_for_vit,
    query_outputs,
)


def query_vectors(suspect, images, **options):
    adapter = create_adapter(suspect, **options)
    assert adapter.output_type == "embedding"
    return np.stack([output.values for output in query_outputs(adapter, images)])


def save_with_processor(model, directory):
    model.eval().save_pretrained(directory)
    create_vit_processor().save_pretrained(directory)
    return directory


@pytest.fixture
def dinov2():
    torch.manual_seed(0)
    return transformers.Dinov2Model(transformers.Dinov2Config(**VIT_SIZES)).eval()


@pytest.mark.parametrize("kind", ["directory", "module", "pipeline", "onnx"])
def test_headless_model_returns_pooler_output(dinov2, images, tmp_path, kind):
    suspect = save_with_processor(dinov2, tmp_path)
    if kind == "module":
        suspect = transformers.AutoModel.from_pretrained(tmp_path)
    elif kind == "pipeline":
        suspect = transformers.pipeline("image-feature-extraction", str(tmp_path))
    elif kind == "onnx":
        names = ["last_hidden_state", "pooler_output"]
        suspect = export_onnx(dinov2, tmp_path / "model.onnx", 24, output_names=names)
    assert_close(query_vectors(suspect, images), dinov2(preprocess_for_vit(images)).pooler_output)


def test_headless_model_is_rejected_where_classes_are_required(dinov2, tmp_path):
    with pytest.raises(InputError, match="lacks trained weights for classifier"):
        resolve_local_model(save_with_processor(dinov2, tmp_path), PreprocessingOptions())


def test_peft_adapter_of_headless_model_is_applied(dinov2, images, tmp_path):
    base = transformers.AutoModel.from_pretrained(save_with_processor(dinov2, tmp_path / "base"))
    config = LoraConfig(target_modules=r".*(value|v_proj)", lora_alpha=64, init_lora_weights=False)
    model = get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    expected = model(preprocess_for_vit(images)).pooler_output
    for suspect in (tmp_path / "adapter", model):
        assert_close(query_vectors(suspect, images), expected)


def test_vit_returns_class_token_with_or_without_head(vit, vit_directory, images, tmp_path):
    expected = vit.vit(preprocess_for_vit(images)).last_hidden_state[:, 0]
    assert create_adapter(vit_directory).output_type == "classes"
    assert_close(query_vectors(vit_directory, images, output_type="embedding"), expected)
    assert_close(query_vectors(save_with_processor(vit.vit, tmp_path / "body"), images), expected)
    assert_close(query_vectors(vit.vit, images, processor=create_vit_processor()), expected)


def test_image_text_model_returns_image_features(images, tmp_path):
    text_sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.CLIPConfig(vision_config=VIT_SIZES, text_config=text_sizes)
    model = transformers.CLIPModel(config)
    vectors = query_vectors(save_with_processor(model, tmp_path), images)
    assert_close(vectors, model.get_image_features(preprocess_for_vit(images)).pooler_output)


def test_timm_model_returns_pooled_features(timm_directory, images, tmp_path):
    model = timm.create_model(f"local-dir:{timm_directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(torch.stack([transform(image) for image in images]))
    expected = model.forward_head(features, pre_logits=True)
    for classifier in (timm_directory, model):
        assert_close(query_vectors(classifier, images, output_type="embedding"), expected)
    model.reset_classifier(0)
    timm.models.save_for_hf(model, tmp_path / "backbone", safe_serialization=True)
    for backbone in (tmp_path / "backbone", model):
        assert_close(query_vectors(backbone, images), expected)


def test_plain_module_returns_head_input_and_keeps_no_hooks(images):
    model = nn.Sequential()
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    vectors = query_vectors(model, images, output_type="embedding")
    assert_close(vectors, np.mean(images, (1, 2)) / 255)
    assert not model.fc._forward_pre_hooks


def test_function_output_type_is_declared_and_never_inferred(images):
    vectors = np.random.default_rng(0).normal(size=(len(images), 768))
    assert create_adapter(lambda _: vectors).output_type == "classes"
    outputs = query_outputs(lambda _: vectors, images, output_type="embedding")
    assert outputs == [Embedding(vector) for vector in vectors]
    with pytest.raises(InputError, match="`output_type` must be"):
        PreprocessingOptions(output_type="features")


def test_feature_extraction_endpoint_returns_mean_token(dinov2, images, tmp_path):
    directory = str(save_with_processor(dinov2, tmp_path))
    server = EndpointServer(transformers.pipeline("image-feature-extraction", directory))
    with server.serve_requests() as url:
        vectors = query_vectors(url, images, output_type="embedding")
    assert_close(vectors, dinov2(preprocess_for_vit(images)).last_hidden_state.mean(1))
    assert all(body.keys() == {"inputs"} for _, body in server.requests)
