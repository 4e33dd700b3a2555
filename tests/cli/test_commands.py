import json
import shutil
import subprocess
import sys

import datasets
import pytest

import hf_dwm
from hf_dwm.cli import main
from tests.support.data import CLASSES, read_directory_tree, write_image_directory

WRAPPER = """
import hf_dwm
from tests.support.data import make_marked_classifier

def classify(images):
    print("unrelated output")
    key = hf_dwm.Key.load("trees.key")
    return make_marked_classifier(key, key.copies[0])(images)
"""


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    for name, split in data.items():
        write_image_directory(split, tmp_path / "trees" / name)

    def run_line(line, status=0):
        assert main([*line.split(), "--json"]) == status, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run_line


def test_dataset_workflow_from_keygen_to_audit(run_command, tmp_path, hub, saved_model, capsys):
    description = run_command("keygen trees --key trees.key --dry-run")
    assert (description["row_counts"], list(tmp_path.glob("*.key"))) == (
        {"test": 128, "train": 320},
        [],
    )
    assert run_command("keygen trees --key trees.key --queries 256")["carriers"] == 80
    shutil.copy("trees.key", "backup.key")
    commitment = run_command("commit --key trees.key --recipient acme --nonce-source beacon")[
        "commitment"
    ]
    marked = run_command("mark trees --key trees.key --out marked --recipient acme --nonce 77")
    assert (marked["carriers"], marked["commitment"]) == (80, commitment)
    assert datasets.load_dataset("marked")["train"].num_rows == 320
    assert run_command("trace marked --key trees.key")["recipient"] == "acme"

    info = run_command("info --key trees.key")
    assert (info["scheme"], info["classes"]) == ("filter", CLASSES)
    assert info["copies"] == [
        {"recipient": "acme", "nonce_source": "beacon", "nonce": "77", "commitment": commitment}
    ]
    assert run_command("restore --key backup.key --from trees.key")["copies"] == info["copies"]

    (tmp_path / "their_api.py").write_text(WRAPPER)
    result = run_command(
        "verify their_api:classify --key trees.key --report evidence --fail-on detected", status=1
    )
    assert (result["verdict"], result["recipient"], result["queries"]) == ("detected", "acme", 256)
    combined_result = run_command(
        f"verify their_api:classify {saved_model.folder} --key trees.key --report both"
    )["suspects"]
    assert [item["verdict"] for item in combined_result] == ["detected", "not detected"]
    assert combined_result[0]["p_value"] == 2 * result["p_value"]
    assert (
        not list((tmp_path / "both").rglob("*.safetensors"))
        and run_command("audit both.private/1")["passed"]
    )

    audit = run_command(
        f"audit evidence.private --commitment {commitment} --nonce 77 --suspect their_api:classify"
    )
    assert (audit["passed"], audit["level"], audit["p_value"]) == (
        True,
        "committed",
        result["p_value"],
    )
    assert run_command("publish marked me/trees")["url"].endswith("me/trees")
    assert main(["audit", "evidence"]) == 0 and "The audit passed." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "scheme", "carrier_count", "withheld_count"),
    [
        ("--method holdout", "holdout", 0, 16),
        ("--holdout-pairs 24", "filter+holdout", 80, 24),
        ("--method neutral --candidates 24 --marks 4 --carriers 24 --steps 3", "neutral", 24, 0),
    ],
)
def test_keygen_options_select_the_scheme(
    run_command, tmp_path, options, scheme, carrier_count, withheld_count
):
    run_command(f"keygen trees --key trees.key --queries 256 {options}")
    info = run_command("info --key trees.key")
    assert (info["scheme"], info["carriers"]) == (scheme, carrier_count)
    marked = run_command("mark trees --key trees.key --out marked")
    before, after = (read_directory_tree(tmp_path / name) for name in ("trees", "marked"))
    assert len(before.keys() - after.keys()) == marked["withheld_rows"] == withheld_count
    changed_count = sum(after.get(name, data) != data for name, data in before.items())
    assert carrier_count - withheld_count <= changed_count == marked["carriers"] <= carrier_count


def test_restore_adds_a_copy_that_info_lists(run_command, key, capsys):
    (copy,) = run_command(f"restore --key {key.path} --recipient acme")["copies"]
    assert copy["commitment"] == key.compute_commitment(hf_dwm.Copy(recipient="acme"))
    assert main(["info", "--key", str(key.path)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["acme", copy["commitment"]]


@pytest.mark.parametrize(
    ("verdict", "status"), [("detected", 0), ("not detected", 1), ("inconclusive", 0)]
)
def test_fail_on_matches_only_its_verdict(key, capsys, verdict, status):
    key.restore_copy()
    arguments = ["verify", "tests.support.data:predict_unmarked", "--key", str(key.path)]
    assert main([*arguments, "--fail-on", verdict]) == status
    assert "not detected" in capsys.readouterr().out


def test_model_workflow_from_keygen_to_publish(run_command, tmp_path, hub):
    options = "--model test_resnet --image-size 64 --batch-size 32 --learning-rate 0.1"
    assert run_command(f"train trees --out parent {options} --epochs 5")["accuracy"] > 0.9
    created = run_command(
        "keygen trees --key model.key --model parent --psnr 18 --marks 3 --queries 256"
    )
    assert (tmp_path / created["picture"]).exists()
    run_command(f"train trees --out marked {options} --epochs 22 --key model.key --recipient acme")
    results = run_command("verify marked parent --key model.key")["suspects"]
    assert [(item["verdict"], item["recipient"]) for item in results] == [
        ("detected", "acme"),
        ("not detected", None),
    ]
    assert (tmp_path / "marked" / "config.json").read_text() == (
        tmp_path / "parent" / "config.json"
    ).read_text()
    run_command("publish marked me/model")
    run_command("publish marked me/checked --key model.key")
    assert hub.repos["model", "me/model"].files == hub.repos["model", "me/checked"].files


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("keygen trees --key KEY", "never overwritten"),
        ("keygen ./missing --key new.key", "does not exist"),
        ("keygen trees --key new.key --waves 3", "no option"),
        ("keygen trees --key new.key --method holdout --psnr 40", "no option"),
        ("restore --key KEY --from KEY --recipient acme", "either --from"),
        ("verify trees --key KEY --fail-on guilty", "--fail-on"),
        ("keygen trees --key trees/train/ash/0000.png/key", "Can't write"),
        ("mark trees --key missing.key --out out", "missing.key"),
        ("mark trees --key trees/train/ash/0000.png --out out", "as a key"),
        ("mark trees --key KEY", "--out"),
        ("train trees --out out --key KEY", "dataset key"),
        ("verify trees --key KEY", "safetensors"),
        ("verify trees --key KEY --alpha high", "--alpha"),
        ("verify trees --key KEY --report trees", "already exists"),
        ("verify no_such_module:function --key KEY", "Can't import"),
        (
            "verify http://127.0.0.1/a http://127.0.0.1/b --key KEY --token-env TOKEN",
            "one endpoint",
        ),
        ("audit trees", "as a report"),
        ("rewind", "No such command"),
    ],
)
def test_unusable_input_exits_2_with_one_line(run_command, key, capsys, line, reason):
    assert main(line.replace("KEY", str(key.path)).split()) == 2
    printed = capsys.readouterr()
    assert (
        printed.out == ""
        and reason in printed.err.splitlines()[-1]
        and "Traceback" not in printed.err
    )


def test_version_flag(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"hf-dwm {hf_dwm.__version__}\n"


def test_command_exits_without_library_warnings(saved_model, trigger_key):
    trigger_key.restore_copy()
    command = [
        sys.executable,
        "-m",
        "hf_dwm",
        "verify",
        saved_model.folder,
        "--key",
        trigger_key.path,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "not detected" in result.stdout.lower() and "leaked" not in result.stderr
