import json
from pathlib import Path

import pytest
from huggingface_hub import constants

import hf_dwm
from hf_dwm.cli import main
from tests.support.data import read_directory_tree


@pytest.fixture
def models(hub, saved_model, trigger_key):
    """Serve two classifiers and a repository without weights, and find them in any search."""
    trigger_key.restore_copy()
    files = read_directory_tree(saved_model.folder)
    other_config = files["config.json"].replace(b"ash", b"ant").replace(b"elm", b"eel")
    hub.create_repo("model", "them/trees", False, files)
    hub.create_repo(
        "model",
        "them/animals",
        False,
        files | {"config.json": other_config.replace(b"cedar", b"cat")},
    )
    hub.create_repo("model", "them/empty", False, {"README.md": b""})
    hub.endpoints["/api/models"] = [{"id": name} for _, name in hub.repos]
    return hub


def test_scan_continues_past_unusable_models_and_frees_the_cache(models, trigger_key, tmp_path):
    result = hf_dwm.scan(trigger_key, tmp_path / "scan", ["them/missing"], author="them")
    assert [(item.suspect.name, item.verdict, item.tests) for item in result.summaries] == [
        ("them/missing", "inconclusive", 4),
        ("them/trees", "not detected", 4),
        ("them/animals", "not detected", 4),
        ("them/empty", "inconclusive", 4),
    ]
    assert "0 of 4 models detected" in result.report.read_text()
    assert hf_dwm.audit(tmp_path / "scan.private" / "2").passed
    cached = Path(constants.HF_HUB_CACHE).rglob("*")
    assert sum(path.stat().st_size for path in cached if path.is_file()) < 1000


def test_scan_resumes_with_its_fixed_list(models, trigger_key, tmp_path):
    first = hf_dwm.scan(trigger_key, tmp_path / "scan", author="them")
    models.endpoints["/api/models"] = [{"id": "them/newer"}]
    del models.repos["model", "them/trees"]
    assert (
        hf_dwm.scan(trigger_key, tmp_path / "scan", author="them").summaries[:2]
        == first.summaries[:2]
    )
    with pytest.raises(hf_dwm.InputError, match="another key, record of copies or options"):
        hf_dwm.scan(trigger_key, tmp_path / "scan", author="them", labels_only=True)


def test_command_selects_models_by_class_names(models, trigger_key, tmp_path, capsys):
    line = f"scan --key {trigger_key.path} --out {tmp_path}/scan --match-classes --json --fail-on"
    assert main([*line.split(), "detected"]) == 0
    summaries = json.loads(capsys.readouterr().out)["suspects"]
    assert [item["suspect"]["name"] for item in summaries] == ["them/trees"]
    assert main([*line.split(), "not detected"]) == 1
