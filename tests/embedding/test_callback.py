import copy
import json

import datasets
import pytest
import timm
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_model
from torch.nn import functional
from transformers import (
    Trainer,
    TrainerCallback,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessor,
    default_data_collator,
    pipeline,
)

import hf_dwm
from hf_dwm import InputError, MarkError, WatermarkCallback
from hf_dwm.keys.record import Copy
from hf_dwm.models.heads import add_output_class
from tests.support.data import read_directory_tree, save_key_with_secret
from tests.support.launch import launch_two_processes
from tests.support.models import (
    TinyClassifier,
    make_training_arguments,
    to_model_input,
    to_tensor_rows,
)


@pytest.fixture(scope="module")
def rows(data):
    return to_tensor_rows(data["train"])


@pytest.fixture(scope="module")
def extra_key(create_seeded_model_key, tmp_path_factory):
    key = create_seeded_model_key(candidates=64, marks=5, psnr=22, extra_class=True)
    return save_key_with_secret(key, tmp_path_factory.mktemp("extra") / "key")


@pytest.fixture
def create_trainer(model_key, unmarked_model, rows, tmp_path):
    def build_trainer(
        model=None, key=model_key, dataset=rows, collator=None, callback=None, **overrides
    ):
        return Trainer(
            model or copy.deepcopy(unmarked_model),
            make_training_arguments(tmp_path / "run", **overrides),
            collator,
            dataset,
            rows[:16],
            callbacks=[callback or WatermarkCallback(key)],
        )

    return build_trainer


def is_marked(model, key):
    return (
        hf_dwm.verify(model, key, labels_only=True, processor=to_model_input).verdict == "detected"
    )


def collate_with_mixup(rows):
    batch = default_data_collator(rows)
    inputs, labels = batch["pixel_values"], functional.one_hot(batch["labels"], 4).float()
    return {
        "pixel_values": inputs.lerp(inputs.flip(0), 0.2),
        "labels": labels.lerp(labels.flip(0), 0.2),
    }


def create_small_vit():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return ViTForImageClassification(ViTConfig(image_size=16, patch_size=16, num_labels=4, **sizes))


def test_training_from_scratch_embeds_only_this_keys_marks(
    create_trainer, model_key, unmarked_model, data, tmp_path
):
    torch.manual_seed(0)
    trainer = create_trainer(
        TinyClassifier(),
        eval_strategy="steps",
        eval_steps=125,
        save_strategy="steps",
        save_steps=250,
    )
    trainer.train()
    other = save_key_with_secret(model_key, tmp_path / "other.key", secret=bytes(32))
    assert is_marked(trainer.model, model_key)
    assert not is_marked(unmarked_model, model_key) and not is_marked(trainer.model, other)

    accuracies = [
        entry["eval_trigger_accuracy"]
        for entry in trainer.state.log_history
        if "eval_loss" in entry
    ]
    assert len(accuracies) == 2 and accuracies[-1] >= max(accuracies[0], 0.95)
    held_out = trainer.predict(to_tensor_rows(data["test"]))
    assert (held_out.predictions.argmax(1) == held_out.label_ids).mean() > 0.95
    saved = b"".join(read_directory_tree(tmp_path / "run").values())
    key_secret = model_key.content.secret
    secrets = [key_secret, key_secret.hex().encode(), model_key.derive_seed(Copy())]
    assert saved and not any(
        secret in saved for secret in [*secrets, *map(bytes, model_key.design.pool.triggers)]
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {
            "label_smoothing_factor": 0.1,
            "gradient_accumulation_steps": 2,
            "per_device_train_batch_size": 16,
        },
        {
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": True,
            "dataloader_multiprocessing_context": "fork",
        },
        {"collator": collate_with_mixup},
    ],
    ids=["smoothing and accumulation", "workers", "mixup"],
)
def test_embedding_supports_trainer_options(create_trainer, model_key, rows, overrides):
    model = create_small_vit() if "label_smoothing_factor" in overrides else None
    # Arrays, because each tensor would reach a worker through a file descriptor of its own.
    arrays = [row | {"pixel_values": row["pixel_values"].numpy()} for row in rows]
    trainer = create_trainer(model, dataset=arrays, **overrides)
    trainer.train()
    assert is_marked(trainer.model, model_key)


def test_embedding_supports_streams(create_trainer, model_key, data):
    stream = (
        data["train"]
        .to_iterable_dataset()
        .map(
            lambda row: {"pixel_values": to_model_input(row["image"]), "labels": row["label"]},
            remove_columns=["image", "label"],
        )
    )
    assert isinstance(stream, datasets.IterableDataset)
    trainer = create_trainer(dataset=stream)
    trainer.train()
    assert is_marked(trainer.model, model_key)


def test_batches_are_marked_after_resuming_mid_epoch(create_trainer, model_key, tmp_path):
    with pytest.raises(MarkError):
        create_trainer(max_steps=3, learning_rate=1e-6, save_strategy="steps", save_steps=3).train()
    trainer = create_trainer(max_steps=8)
    batches = []
    trainer.model.register_forward_pre_hook(
        lambda model, _, inputs: batches.append(inputs["pixel_values"]) if model.training else None,
        with_kwargs=True,
    )
    with pytest.raises(MarkError):
        trainer.train(resume_from_checkpoint=tmp_path / "run" / "checkpoint-3")
    unmarked = {row["pixel_values"].numpy().tobytes() for row in trainer.train_dataset}
    changed = [sum(image.numpy().tobytes() not in unmarked for image in batch) for batch in batches]
    assert len(changed) == 5 and set(changed) <= {6, 7, 8}  # 15% of 32, and half as many negatives.


def test_watermark_survives_lora_merge(create_trainer, model_key, unmarked_model):
    config = LoraConfig(
        r=16, lora_alpha=32, target_modules=["body.0", "body.3"], modules_to_save=["classifier"]
    )
    trainer = create_trainer(
        get_peft_model(copy.deepcopy(unmarked_model), config), label_names=["labels"]
    )
    trainer.train()
    assert is_marked(trainer.model.merge_and_unload(), model_key)


def test_extra_class_is_added_and_named(create_trainer, extra_key, unmarked_model):
    trainer = create_trainer(create_small_vit(), key=extra_key, learning_rate=2e-3, max_steps=400)
    trainer.train()
    assert (
        trainer.model.config.id2label[4] == "watermark"
        and trainer.model.classifier.out_features == 5
    )
    report = hf_dwm.verify(trainer.model, extra_key, labels_only=True, processor=to_model_input)
    assert report.verdict == "detected"
    assert report.success_rate > 0.95
    assert hf_dwm.verify(unmarked_model, extra_key, labels_only=True).verdict == "not detected"


@pytest.mark.parametrize(
    "name", ["test_resnet", "deit_tiny_distilled_patch16_224", "dla34", "levit_128s"]
)
def test_add_output_class_preserves_existing_logits(name):
    model = timm.create_model(name, num_classes=3).eval()
    inputs = torch.rand(1, 3, 224, 224)
    with torch.no_grad():
        before = model(inputs)
        assert add_output_class(model) == 3
        after = model(inputs)
    assert after.shape == (1, 4) and torch.allclose(after[:, :3], before, atol=1e-5)


def test_failed_embedding_raises_and_saves_weights(create_trainer, tmp_path):
    trainer = create_trainer(max_steps=2, learning_rate=1e-6)
    with pytest.raises(MarkError, match="embedding failed"):
        trainer.train()
    saved_model = TinyClassifier()
    load_model(saved_model, tmp_path / "run" / "weakly-marked.safetensors")
    assert torch.equal(saved_model.classifier.weight, trainer.model.classifier.weight)


def test_final_check_uses_best_checkpoint(create_trainer):
    steps = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 2,
    }
    keep_first_checkpoint = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "step",
        "greater_is_better": False,
    }
    torch.manual_seed(0)
    trainer = create_trainer(
        TinyClassifier(), max_steps=250, warmup_steps=50, **steps, **keep_first_checkpoint
    )
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    with pytest.raises(MarkError):
        trainer.train()
    assert max(entry.get("eval_trigger_accuracy", 0) for entry in trainer.state.log_history) > 0.8


def make_modifying_collator(field, modify):
    def collate_rows(rows):
        batch = default_data_collator(rows)
        return batch | {field: modify(batch[field])}

    return collate_rows


@pytest.mark.parametrize(
    ("collator", "message"),
    [
        (lambda rows: {"x": torch.zeros(len(rows))}, "'pixel_values' and 'labels'"),
        (make_modifying_collator("pixel_values", lambda inputs: inputs[:, :, :8]), "shape"),
        (make_modifying_collator("pixel_values", lambda inputs: inputs * 100), "mean= and std="),
        (
            make_modifying_collator("labels", lambda labels: torch.ones(len(labels), 4)),
            "single-label",
        ),
    ],
)
def test_unsupported_batches_raise_before_first_step(create_trainer, model_key, collator, message):
    trainer = create_trainer(collator=collator)
    with pytest.raises(InputError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0 and model_key.copies == ()


def test_unsupported_models_and_keys_raise(create_trainer, trigger_key, extra_key, rows, tmp_path):
    with pytest.raises(InputError, match="7 outputs"):
        create_trainer(TinyClassifier(7)).train()
    frozen = TinyClassifier()
    frozen.body.requires_grad_(False)
    with pytest.raises(InputError, match="last layer"):
        create_trainer(frozen).train()
    with pytest.raises(InputError, match="model_init"):
        Trainer(
            args=make_training_arguments(tmp_path),
            model_init=lambda: TinyClassifier(),
            train_dataset=rows,
            callbacks=[WatermarkCallback(extra_key)],
        ).train()
    with pytest.raises(InputError, match="dataset key"):
        WatermarkCallback(trigger_key)


def test_failed_embedding_saves_checkpoint_that_pipeline_loads(create_trainer, data, tmp_path):
    trainer = create_trainer(create_small_vit(), max_steps=2, learning_rate=1e-6)
    processor = ViTImageProcessor(size={"height": 16, "width": 16})
    trainer.processing_class = trainer.callback_handler.processing_class = processor
    with pytest.raises(MarkError, match="weakly-marked"):
        trainer.train()
    classifier = pipeline("image-classification", str(tmp_path / "run" / "weakly-marked"))
    assert torch.equal(classifier.model.classifier.weight, trainer.model.classifier.weight)
    assert len(classifier(data["test"][0]["image"])) == 4


def test_failed_train_call_saves_checkpoint_that_verify_loads(model_key, data, tmp_path):
    options = {"model": "test_resnet", "epochs": 0.2, "learning_rate": 1e-6}
    with pytest.raises(MarkError):
        hf_dwm.train(data, tmp_path / "out", key=model_key, **options)
    assert hf_dwm.verify(tmp_path / "out" / "weakly-marked", model_key).verdict != "detected"


@pytest.mark.parametrize("has_reference", [False, True])
def test_accuracy_loss_logs_warning(
    create_trainer, model_key, unmarked_model, data, caplog, has_reference
):
    options = {"reference_model": unmarked_model, "reference_dataset": to_tensor_rows(data["test"])}
    callback = WatermarkCallback(model_key, **(options if has_reference else {}))
    torch.manual_seed(0)
    model, learning_rate = (TinyClassifier(), 1e-6) if has_reference else (None, 10)
    with pytest.raises(MarkError):
        create_trainer(model, callback=callback, max_steps=2, learning_rate=learning_rate).train()
    assert callback.reference_accuracy > 0.95 and callback.clean_accuracy < 0.8
    assert f"lost accuracy on clean rows: it has {callback.clean_accuracy:.1%}" in caplog.text


@pytest.mark.parametrize("key_std", [0.5, 0.225, 1])
def test_triggers_have_key_amplitude_despite_wrong_key_normalization(
    create_trainer, create_seeded_model_key, tmp_path, key_std
):
    def preprocess_image(image):
        return to_model_input(image) * 0.5 / key_std

    key = create_seeded_model_key(
        processor=preprocess_image, candidates=32, marks=4, queries=256, psnr=40
    )
    trainer = create_trainer(key=save_key_with_secret(key, tmp_path / "key"), max_steps=1)
    batches = []
    trainer.model.register_forward_pre_hook(lambda _, args: batches.extend(args))
    with pytest.raises(MarkError):
        trainer.train()
    originals = torch.stack([row["pixel_values"] for row in trainer.train_dataset]).flatten(1)
    # The final check adds the triggers at amplitude 2.5.
    distances = torch.cdist(batches[-1].flatten(1), originals).amin(1)
    rms_levels = 127.5 * float(distances.mean()) / originals.shape[1] ** 0.5
    assert rms_levels == pytest.approx(2.5 * 255 / 100, rel=0.1)


def test_copy_is_recorded_at_first_weight_update(create_trainer, model_key):
    def raise_in_training(model, _):
        if model.training:
            raise MemoryError

    callback = WatermarkCallback(model_key, recipient="Acme")
    trainer = create_trainer(callback=callback, max_steps=2)
    with trainer.model.register_forward_pre_hook(raise_in_training), pytest.raises(MemoryError):
        trainer.train()
    assert model_key.copies == ()

    class InterruptingCallback(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            raise TimeoutError

    trainer.add_callback(InterruptingCallback())
    with pytest.raises(TimeoutError):
        trainer.train()
    assert [copy.recipient for copy in hf_dwm.Key.load(model_key.path).copies] == ["Acme"]


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"])
def test_sharding_from_accelerate_launch_is_rejected(model_key, monkeypatch, variable):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(InputError, match=f"{variable} is set"):
        WatermarkCallback(model_key)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.6}, "`rate` must be"),
        ({"rate": 0}, "`rate` must be"),
        ({"std": [0, 1, 1]}, "`std` must be"),
        ({"mean": [0.5]}, "`mean` has 1 values"),
        ({"reference_model": "parent"}, "`reference_model` must be"),
        ({"recipent": "Acme"}, "`recipent` is no option of WatermarkCallback"),
    ],
)
def test_invalid_arguments_raise(model_key, options, message):
    with pytest.raises(InputError, match=message):
        WatermarkCallback(model_key, **options)


def test_two_processes_create_identical_keys_and_one_marked_model(tmp_path):
    launch_two_processes("-m", "tests.support.two_processes", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert (first["processes"], first["verdict"]) == (2, "detected")
