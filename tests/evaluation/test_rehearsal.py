import json
from dataclasses import asdict
from pathlib import Path

import pytest

import hf_dwm
from hf_dwm.cli import main
from hf_dwm.evaluation import robustness
from hf_dwm.evaluation.results import ModelResult, Trial, generate_advice
from hf_dwm.training.trainer import train_classifier
from recipes import small_models  # noqa: F401  Stock backbones are too coarse for 16 px.
from tests.support.data import (
    get_image_files,
    read_directory_tree,
    save_key_with_secret,
    write_image_directory,
)

TRAINING_OPTIONS = {
    "model": "test_resnet",
    "image_size": 32,
    "batch_size": 32,
    "learning_rate": 0.05,
}


@pytest.mark.parametrize("scheme", ["filter", "holdout", "filter+holdout"])
def test_rehearsal_trains_on_the_rows_that_marking_releases(
    data, get_scheme_key, tmp_path, monkeypatch, scheme
):
    training_files = []

    def record_and_train(split, *arguments):
        training_files.append([row.data for row in split.read()])
        return train_classifier(split, *arguments)

    monkeypatch.setattr(robustness, "train_classifier", record_and_train)
    key, out = get_scheme_key(scheme), tmp_path / "rehearsal"
    result = hf_dwm.rehearse(data, key, out, attempts=[], epochs=1, **TRAINING_OPTIONS)
    released = hf_dwm.watermark(data["train"], hf_dwm.Key.load(out / "draw-1" / "key"))
    assert training_files == [get_image_files(released), get_image_files(data["train"])]
    assert len(released) == (320 if scheme == "filter" else 320 - 24)
    assert [trial.attempt for trial in result.trials] == ["none"]
    assert (result.visibility["l_infinity"] == 0) == (scheme == "holdout")


def test_rehearsal_resumes_and_leaves_the_key_unchanged(data, get_scheme_key, tmp_path):
    key = save_key_with_secret(get_scheme_key("filter+holdout"), tmp_path / "keys" / "owner.key")
    out, key_files = tmp_path / "rehearsal", read_directory_tree(key.path.parent)
    options = {"attempts": ["pruning"], "draws": 2, "epochs": 2, **TRAINING_OPTIONS}
    result = hf_dwm.rehearse(data, key, out, **options)
    assert [(trial.draw, trial.attempt) for trial in result.trials] == [
        (draw, attempt) for draw in (1, 2) for attempt in ("none", "pruning")
    ]
    assert 40 <= result.visibility["psnr"] < 42 and result.plot.is_file()
    assert read_directory_tree(key.path.parent) == key_files
    fingerprints = {hf_dwm.Key.load(out / f"draw-{draw}" / "key").fingerprint for draw in (1, 2)}
    assert len(fingerprints - {key.fingerprint}) == 2

    (out / "draw-2" / "none.json").unlink()
    weights = {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")}
    assert asdict(hf_dwm.rehearse(data, key, out, **options)) == asdict(result)
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")} == weights
    with pytest.raises(hf_dwm.InputError, match="data or options"):
        hf_dwm.rehearse(data, key, out, **options | {"epochs": 3})
    diluting = options | {"attempts": ["dilution"], "draws": 1}
    hf_dwm.rehearse(data, key, out, other=data["test"].take(8), **diluting)
    with pytest.raises(hf_dwm.InputError, match="data or options"):
        hf_dwm.rehearse(data, key, out, other=data["test"].skip(120), **diluting)


def test_command_rehearses_a_model_key_on_a_single_split(
    data, create_seeded_model_key, tmp_path, capsys
):
    model_key = create_seeded_model_key(candidates=32, marks=3, psnr=16)
    model_key.save(tmp_path / "model.key")
    directory = write_image_directory(data["train"], tmp_path / "trees")
    line = f"rehearse {directory} --key {model_key.path} --attempt int8 --model vgg5_32px --json"
    assert main([*line.split(), "--epochs=20", "--batch-size=32", "--learning-rate=0.1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [trial["thief"]["verdict"] for trial in result["trials"]] == ["detected"] * 2
    assert result["trials"][0]["never_marked"]["success_rate"] < 0.3
    assert Path(result["plot"]).is_file()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attempts": ["sandpaper"]}, "no attack 'sandpaper'"),
        ({"attempts": ["dilution"]}, "more labeled images"),
        ({"draws": 0}, "`draws` must be"),
    ],
)
def test_bad_options_are_rejected_before_any_work(data, key, tmp_path, options, cause):
    with pytest.raises(hf_dwm.InputError, match=cause):
        hf_dwm.rehearse(data, key, tmp_path / "rehearsal", **options)
    assert not (tmp_path / "rehearsal").exists()


def test_advice_separates_attacks_by_accuracy_loss():
    detected, missed = (
        ModelResult(verdict, 1, 0, 0, 1) for verdict in ("detected", "not detected")
    )
    trials = [
        Trial(1, "none", detected, missed, 0),
        Trial(1, "jpeg", missed, missed, 0.01),
        Trial(1, "blur", missed, missed, 0.2),
    ]
    low_cost_advice, high_cost_advice = generate_advice(trials, "dataset", 35)
    assert "jpeg" in low_cost_advice and "lower `psnr`" in low_cost_advice
    assert "blur" in high_cost_advice and "cost" in high_cost_advice
    assert generate_advice(trials[:1], "dataset", 35) == [
        "The watermark was detected in every trial."
    ]
