"""Publishing real outputs of `mark`, `train` and `verify`."""

import base64
import gzip
import json
import shutil

import datasets
import pytest
from huggingface_hub import DatasetCard, ModelCard

import hf_dwm
from hf_dwm import InputError
from hf_dwm.hub.manifest import OutputManifest
from tests.support.data import (
    get_image_files,
    make_marked_classifier,
    read_directory_tree,
    save_key_with_secret,
    write_image_directory,
)

GENERATED_FILES = {".gitattributes", "README.md"}


@pytest.fixture
def marked(data, trigger_key, tmp_path):
    for name, split in data.items():
        split.to_parquet(tmp_path / "source" / f"{name}-00000-of-00001.parquet")
    return hf_dwm.mark(tmp_path / "source", trigger_key, tmp_path / "marked")


def assert_no_secret_was_sent(hub, key):
    files = [content for repo in hub.repos.values() for content in repo.files.values()]
    sent = b"".join([*hub.received, *files])
    assert b"hf_dwm_private" not in sent
    for secret in (bytes(range(32)), key.derive_seed(key.resolve_copy())):
        for encoded in (secret, secret.hex().encode(), base64.b64encode(secret)):
            assert encoded not in sent


def test_marked_dataset_loads_unchanged_from_a_private_repository(marked, data, trigger_key, hub):
    hf_dwm.push_to_hub(marked.out, "me/trees")
    repo = hub.repos["dataset", "me/trees"]
    assert repo.private
    assert read_directory_tree(marked.out).items() <= repo.files.items()
    expected = get_image_files(hf_dwm.watermark(data, trigger_key)["train"])
    assert get_image_files(datasets.load_dataset("me/trees")["train"]) == expected
    assert f"    {marked.commitment}\n" in repo.files["README.md"].decode()
    assert_no_secret_was_sent(hub, trigger_key)


@pytest.mark.parametrize("scheme", ["filter", "holdout", "neutral"])
def test_in_memory_dataset_is_checked_for_its_marks(data, get_scheme_key, scheme, hub, tmp_path):
    key = save_key_with_secret(get_scheme_key(scheme), tmp_path / "owner.key")
    marked = hf_dwm.watermark(data, key)
    with pytest.raises(InputError, match="not detected"):
        hf_dwm.push_to_hub(data, "me/trees", key=key)
    assert not hub.received
    hf_dwm.push_to_hub(marked, "me/trees", key=key, public=True, notice=False)
    repo = hub.repos["dataset", "me/trees"]
    assert not repo.private
    assert "README.md" not in repo.files
    loaded = datasets.load_dataset("me/trees")["train"]
    assert get_image_files(loaded) == get_image_files(marked["train"])


def test_directory_without_manifest_uploads_only_dataset_and_documentation(
    data, trigger_key, hub, tmp_path
):
    directory = tmp_path / "trees"
    write_image_directory(hf_dwm.watermark(data["train"], trigger_key), directory / "train")
    (directory / "LICENSE").write_text("MIT")
    expected = read_directory_tree(directory).keys() | GENERATED_FILES
    write_image_directory(data["train"].select(range(8)), directory / ".originals")
    for name in (".env", "SHA256SUMS", "notes.txt", "originals.h5"):
        (directory / name).write_text("not for release")
    with pytest.raises(InputError, match="not a finished output"):
        hf_dwm.push_to_hub(directory, "me/trees")
    hf_dwm.push_to_hub(directory, "me/trees", key=trigger_key)
    assert hub.repos["dataset", "me/trees"].files.keys() == expected


def test_key_does_not_extend_the_manifest(marked, trigger_key, hub, tmp_path):
    expected = read_directory_tree(marked.out).keys() | GENERATED_FILES
    source = tmp_path / "source" / "train-00000-of-00001.parquet"
    shutil.copy(source, marked.out / "train-unmarked.parquet")
    hf_dwm.push_to_hub(marked.out, "me/trees", key=trigger_key)
    assert hub.repos["dataset", "me/trees"].files.keys() == expected


def test_every_private_output_is_rejected_under_any_name(marked, trigger_key, hub):
    private_files = [*trigger_key.path.parent.iterdir(), *marked.contact_sheet.parent.iterdir()]
    contents = [path.read_bytes() for path in private_files if path.stat().st_size]
    assert len(contents) >= 3
    for content in contents:
        (marked.out / "LICENSE").write_bytes(content)
        with pytest.raises(InputError, match="is a key or another private file"):
            hf_dwm.push_to_hub(marked.out, "me/trees", key=trigger_key)
    assert not hub.received


def test_mark_rejects_a_compressed_key_in_its_input(data, trigger_key, tmp_path):
    data["train"].to_parquet(tmp_path / "source" / "train.parquet")
    (tmp_path / "source" / "backup.gz").write_bytes(gzip.compress(trigger_key.path.read_bytes()))
    with pytest.raises(InputError, match="is a key or another private file"):
        hf_dwm.mark(tmp_path / "source", trigger_key, tmp_path / "marked")


def test_hub_dataset_keeps_its_card_through_marking(data, trigger_key, hub, tmp_path):
    data["train"].to_parquet(tmp_path / "source" / "train.parquet")
    card = b"---\nlicense: cc-by-4.0\nextra_gated_prompt: Research only\n---\n# Trees\n"
    files = read_directory_tree(tmp_path / "source") | {"README.md": card}
    hub.create_repo("dataset", "me/source", True, files)
    hf_dwm.push_to_hub(hf_dwm.mark("me/source", trigger_key, tmp_path / "marked").out, "me/trees")
    repo = hub.repos["dataset", "me/trees"]
    published = DatasetCard(repo.files["README.md"].decode())
    assert (published.data.license, repo.gated) == ("cc-by-4.0", "manual")
    assert "# Trees" in published.text


def test_model_is_uploaded_without_pickles_or_checkpoints(saved_model, hub, tmp_path):
    directory = shutil.copytree(saved_model.folder, tmp_path / "model")
    expected = read_directory_tree(directory)
    shutil.copytree(directory, directory / "checkpoint-1")
    for name in ("training_args.bin", "model-unmarked.safetensors", "wandb_config.json"):
        (directory / name).write_bytes(b"not for release")
    OutputManifest.write("model", "ab" * 32, directory, directory)
    hf_dwm.push_to_hub(directory, "me/model")
    files = dict(hub.repos["model", "me/model"].files)
    card = ModelCard(files.pop("README.md").decode())
    assert files == expected | {".gitattributes": b""}
    assert (card.data.library_name, card.data.tags) == ("transformers", ["hf_dwm"])
    assert "ab" * 32 in card.text


def test_unmarked_model_is_rejected(saved_model, model_key, hub):
    with pytest.raises(InputError, match="not detected in the model"):
        hf_dwm.push_to_hub(saved_model.folder, "me/model", key=model_key)
    assert not hub.received


def test_only_the_public_form_of_a_report_is_uploaded(trigger_key, hub, tmp_path):
    report = hf_dwm.verify(make_marked_classifier(trigger_key), trigger_key)
    report.push_to_hub("me/direct")
    private_directory = report.save(tmp_path / "report")
    (tmp_path / "report" / "notes.txt").write_text("not for release")
    hf_dwm.push_to_hub(tmp_path / "report", "me/saved")
    direct, saved = (hub.repos["dataset", name].files for name in ("me/direct", "me/saved"))
    assert direct == saved
    assert saved.keys() == {"report.json", "report.md", "report.html"} | GENERATED_FILES
    assert json.loads(saved["report.json"])["p_value"] == report.p_value
    with pytest.raises(InputError, match="private file"):
        hf_dwm.push_to_hub(private_directory, "me/leak")
    assert_no_secret_was_sent(hub, trigger_key)
