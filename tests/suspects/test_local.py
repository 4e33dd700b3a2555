import json
import shutil
import sys

import httpx2
import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForImageClassification, pipeline

from hf_dwm import InputError
from hf_dwm.models.preprocessing import ResizeNormalizeTransform
from hf_dwm.suspects.local import load_model
from hf_dwm.suspects.outputs import get_class_names
from hf_dwm.suspects.registry import PreprocessingOptions, check_suspect, resolve_local_model
from tests.support.data import CLASSES, read_directory_tree
from tests.support.suspects import (
    VIT_SIZES,
    assert_close,
    create_adapter,
    create_vit_processor,
    export_onnx,
    preprocess_for_vit,
    query_outputs,
    query_scores,
    update_config,
)


def compute_pipeline_scores(directory, images):
    classifier = pipeline("image-classification", str(directory), dtype="float32")
    return [
        [item["score"] for item in sorted(reply, key=lambda item: item["label"])]
        for reply in classifier(images, function_to_apply="none", top_k=10)
    ]


def load_timm_module(directory):
    return timm.create_model(f"local-dir:{directory}", pretrained=True)


def export_timm_to_onnx(directory, relative_path="model.onnx"):
    return export_onnx(load_timm_module(directory), directory / relative_path, 32)


def convert_to_pickle(directory, source="model", target="pytorch_model"):
    path = directory / f"{source}.safetensors"
    torch.save(load_file(path), directory / f"{target}.bin")
    path.unlink()
    return directory


SUSPECT_FACTORIES = {
    "directory": lambda directory: directory,
    "pickle": convert_to_pickle,
    "pipeline": lambda directory: pipeline("image-classification", str(directory)),
    "transformers module": AutoModelForImageClassification.from_pretrained,
    "timm module": load_timm_module,
    "onnx": export_timm_to_onnx,
    "onnx in a subdirectory": lambda directory: export_timm_to_onnx(directory, "onnx/model.onnx"),
    "onnx in a directory named onnx": lambda directory: export_timm_to_onnx(
        directory.rename(directory.with_name("onnx"))
    ),
}


@pytest.fixture(scope="module")
def pipeline_scores(saved_model, images):
    return compute_pipeline_scores(saved_model.folder, images)


@pytest.mark.parametrize("kind", SUSPECT_FACTORIES)
def test_scores_match_pipeline(timm_directory, images, pipeline_scores, kind):
    suspect = SUSPECT_FACTORIES[kind](timm_directory)
    check_suspect(suspect)
    assert_close(query_scores(suspect, images), pipeline_scores)


def test_float16_checkpoint_uses_saved_processor(vit, vit_directory, images):
    vit.half().save_pretrained(vit_directory)
    adapter = create_adapter(vit_directory, default=ResizeNormalizeTransform((24, 24)))
    assert_close(query_scores(adapter, images), compute_pipeline_scores(vit_directory, images))
    assert "preprocessing" not in adapter.identity.model_dump()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_processor_nested_in_processor_config_is_used(vit, vit_directory, images, is_loaded):
    path = vit_directory / "preprocessor_config.json"
    nested = {"image_processor": json.loads(path.read_text())}
    (vit_directory / "processor_config.json").write_text(json.dumps(nested))
    path.unlink()
    suspect = type(vit).from_pretrained(vit_directory) if is_loaded else vit_directory
    assert_close(query_scores(suspect, images), vit(preprocess_for_vit(images)).logits)


@pytest.mark.parametrize("kind", ["directory", "onnx"])
def test_saved_model_without_processor_requires_one(vit, vit_directory, images, tmp_path, kind):
    suspect = tmp_path / "checkpoint-10"
    vit.save_pretrained(suspect)
    if kind == "onnx":
        suspect = export_onnx(vit, suspect / "model.onnx", 24)
    with pytest.raises(InputError, match="`processor=`"):
        create_adapter(suspect)
    for processor in (create_vit_processor(), vit_directory):
        scores = query_scores(suspect, images, processor=processor)
        assert_close(scores, vit(preprocess_for_vit(images)).logits)
    adapter = create_adapter(suspect, default=ResizeNormalizeTransform((24, 24), [0.3], [0.5]))
    assert_close(query_scores(adapter, images), scores)
    assert "24x24, scaled to [0, 1], mean 0.3, std 0.5" in adapter.identity.preprocessing


def test_timm_checkpoint_without_pretrained_cfg_requires_processor(timm_directory):
    update_config(timm_directory, pretrained_cfg={})
    with pytest.raises(InputError, match="`processor=`"):
        create_adapter(timm_directory)


def test_key_creation_loads_checkpoint_without_processor(vit, tmp_path):
    vit.save_pretrained(tmp_path)
    assert "assumed" in resolve_local_model(tmp_path, PreprocessingOptions()).identity.preprocessing


def test_module_without_processor_states_assumed_preprocessing(images):
    adapter = create_adapter(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    assert_close(query_scores(adapter, images), np.mean(images, (1, 2)) / 255)
    assert "scaled to [0, 1], mean 0, std 1" in adapter.identity.model_dump()["preprocessing"]


@pytest.mark.parametrize("processor", [3, "./missing"])
def test_invalid_processor_is_rejected(vit, processor):
    with pytest.raises(InputError, match="processor"):
        create_adapter(vit, processor=processor)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_peft_adapter_uses_own_head_and_base_processor(vit_directory, images, tmp_path, is_pickled):
    base = AutoModelForImageClassification.from_pretrained(
        vit_directory, num_labels=4, ignore_mismatched_sizes=True
    )
    config = LoraConfig(
        target_modules=r".*(query|q_proj)", modules_to_save=["classifier"], init_lora_weights=False
    )
    model = get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    if is_pickled:
        convert_to_pickle(tmp_path / "adapter", "adapter_model", "adapter_model")
    expected = model(pixel_values=preprocess_for_vit(images)).logits
    assert_close(query_scores(tmp_path / "adapter", images), expected)


def test_querying_preserves_training_mode_and_state(timm_directory, images):
    model = AutoModelForImageClassification.from_pretrained(timm_directory).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    query_scores(model, images)
    assert model.training
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_single_logit_model_returns_two_classes(images, tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(num_labels=1, **VIT_SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    inputs = preprocess_for_vit(images)
    model.classifier.bias.data -= model(inputs).logits.mean().detach()
    model.save_pretrained(tmp_path)
    scores = query_scores(tmp_path, images, processor=create_vit_processor())
    assert_close(scores, torch.cat([-model(inputs).logits, model(inputs).logits], 1).sigmoid())


def test_hub_model_is_pinned_and_skips_pickles(timm_directory, hub, tmp_path):
    files = read_directory_tree(timm_directory)
    pickles = {"training_args.bin": b"pickle", "pytorch_model.bin": b"pickle"}
    repo = hub.create_repo("model", "them/model", False, files | pickles)
    revision = repo.head
    check_suspect("them/model")
    assert not list(tmp_path.glob("hub-cache/**/*.safetensors"))
    assert create_adapter("them/model").identity.revision == revision
    repo.create_commit({"config.json": b"{}"})
    assert create_adapter(f"them/model@{revision}").identity.revision == revision
    assert not list(tmp_path.glob("hub-cache/**/*.bin"))


def test_uncached_hub_model_loads_under_a_long_etag_timeout(timm_directory, hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    repo = hub.create_repo("model", "them/model", False, read_directory_tree(timm_directory))
    assert create_adapter("them/model").identity.revision == repo.head


def test_hub_model_with_only_pickled_weights_loads(timm_directory, images, pipeline_scores, hub):
    hub.create_repo(
        "model", "them/model", False, read_directory_tree(convert_to_pickle(timm_directory))
    )
    assert_close(query_scores("them/model", images), pipeline_scores)


@pytest.mark.parametrize("function", [check_suspect, create_adapter])
def test_missing_hub_model_is_rejected(hub, function):
    with pytest.raises(InputError, match="neither a directory nor a Hub model"):
        function("them/missing")


@pytest.mark.parametrize(
    ("error", "cause"),
    [(httpx2.ReadTimeout(""), "ReadTimeout"), (OSError(28, "No space left"), "No space left")],
)
def test_download_failure_names_its_cause(monkeypatch, error, cause):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_error)
    with pytest.raises(InputError, match=cause) as raised:
        create_adapter("them/model")
    assert "spelling" not in str(raised.value)


def test_checkpoint_without_head_weights_only_returns_embeddings(timm_directory, images):
    expected = query_outputs(timm_directory, images, output_type="embedding")
    path = timm_directory / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    del weights["fc.weight"], weights["fc.bias"]
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks trained weights.*output_type"):
        create_adapter(timm_directory)
    assert query_outputs(timm_directory, images, output_type="embedding") == expected
    del weights["conv1.0.weight"]
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks trained weights for \S*conv1"):
        create_adapter(timm_directory, output_type="embedding")


@pytest.mark.parametrize("fixture_name", ["timm_directory", "vit_directory"])
def test_pickle_cannot_call_functions(fixture_name, request, monkeypatch):
    directory = request.getfixturevalue(fixture_name)

    class CopyOnLoad:
        def __reduce__(self):
            return shutil.copy, (str(directory / "config.json"), str(directory / "ran"))

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (directory / "model.safetensors").unlink()
    torch.save({"fc.weight": CopyOnLoad()}, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="objects other than tensors"):
        create_adapter(directory)
    assert not (directory / "ran").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"model_args": {"checkpoint_path": "weights.pt"}},
        {"architecture": "local-dir:elsewhere"},
        {"_attn_implementation_internal": "someone/kernel"},
        {"vision_config": {"backbone": "someone/model"}},
    ],
)
def test_config_cannot_load_files(timm_directory, changes):
    update_config(timm_directory, **changes)
    with pytest.raises(InputError, match="loads other files or code"):
        create_adapter(timm_directory)


def test_remote_code_is_not_run(vit_directory):
    (vit_directory / "code.py").write_text(f"open({str(vit_directory / 'ran')!r}, 'w')")
    update_config(vit_directory, model_type="custom", auto_map={"AutoConfig": "code.Config"})
    with pytest.raises(InputError, match="endpoint"):
        create_adapter(vit_directory)
    assert not (vit_directory / "ran").exists()


@pytest.mark.parametrize("weights_name", ["model.safetensors", "pytorch_model.bin"])
def test_shard_index_cannot_name_other_files(vit_directory, weights_name):
    (vit_directory / "model.safetensors").rename(vit_directory / weights_name)
    index = {"weight_map": {"classifier.weight": f"../{weights_name}"}}
    (vit_directory / f"{weights_name}.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="loads other files"):
        create_adapter(vit_directory)


def test_sharded_checkpoint_loads(vit, images, tmp_path):
    vit.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    scores = query_scores(tmp_path, images, processor=create_vit_processor())
    assert_close(scores, vit(preprocess_for_vit(images)).logits)


def test_pickled_transformers_checkpoint_loads(vit, vit_directory, images):
    scores = query_scores(convert_to_pickle(vit_directory), images)
    assert_close(scores, vit(preprocess_for_vit(images)).logits)


def test_class_names_are_not_config_fields(vit_directory, images):
    names = ["food", "architecture", "backbone", "my_implementation", "a", "b", "c"]
    label2id = {name: index for index, name in enumerate(names)}
    update_config(vit_directory, id2label=dict(enumerate(names)), label2id=label2id)
    assert set(query_outputs(vit_directory, images)[0].labels) == set(names)


def test_imagenet_class_names_match_transformers(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    expected = get_class_names(transformers.AutoConfig.from_pretrained(tmp_path).id2label)
    assert expected[0].startswith("tench") and load_model(str(tmp_path)).class_names == expected


def test_timm_checkpoint_loads_without_transformers(timm_directory, images, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert set(query_outputs(timm_directory, images)[0].labels) == set(CLASSES)


def test_timm_checkpoint_saved_by_transformers_loads(
    timm_directory, images, pipeline_scores, tmp_path
):
    model = AutoModelForImageClassification.from_pretrained(timm_directory)
    model.save_pretrained(tmp_path / "copy")
    assert_close(query_scores(tmp_path / "copy", images), pipeline_scores)


def test_hub_kernels_are_disabled(vit_directory):
    assert not load_model(str(vit_directory)).module.use_kernels


def test_duplicate_class_names_remain_distinct(timm_directory, images):
    update_config(timm_directory, label_names=["crane", "crane", *CLASSES[2:]])
    assert query_scores(timm_directory, images).shape == (5, 4)
