"""The examples, commands and links of the manual."""

import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import typer
from transformers import pipeline

import hf_dwm
from hf_dwm.cli import app
from tests.support.data import (
    get_image_files,
    make_marked_classifier,
    predict_unmarked,
    save_key_with_secret,
)
from tests.support.models import TinyClassifier, make_training_arguments, to_tensor_rows
from tests.support.servers import EndpointServer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(page, **namespace):
    namespace |= {"hf_dwm": hf_dwm}
    for block in find_code_blocks(page, "python"):
        exec(block, namespace)
    return namespace


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small_key(data):
    return hf_dwm.create_dataset_key(data, queries=192, seed=0)


def test_readme_example_distinguishes_marked_from_unmarked_model(
    data, hub, saved_model, monkeypatch
):
    monkeypatch.setattr("datasets.load_dataset", {"me/photos": data}.get)
    # With a fresh key, the test's own bound would let the verdict fail once in about 2,000 runs.
    monkeypatch.setattr(hf_dwm, "create_dataset_key", partial(hf_dwm.create_dataset_key, seed=0))
    monkeypatch.setattr("hf_dwm.keys.creation.secrets.token_bytes", bytes)
    Path("someone").mkdir()
    Path("someone/model").symlink_to(saved_model.folder)
    namespace = run_examples("README.md")
    key, marked = namespace["key"], namespace["marked"]
    assert namespace["report"].verdict == "not detected"
    assert get_image_files(marked["train"]) != get_image_files(data["train"])
    assert hf_dwm.trace(marked, key).verdict == "detected"
    assert hf_dwm.verify(make_marked_classifier(key), key).verdict == "detected"


def test_dataset_examples(data):
    namespace = run_examples("docs/datasets.md", ds=data)
    assert namespace["marked"]["train"].data.table.equals(namespace["marked_train"].data.table)


def test_marking_examples(data, get_scheme_key):
    key = save_key_with_secret(get_scheme_key("filter+holdout"), Path("photos.key"))
    namespace = run_examples("docs/marking.md", ds=data["train"], key=key)
    assert len(namespace["marked"]) == len(namespace["ds"]) == len(data["train"]) - 24


def test_model_examples(data, unmarked_model, monkeypatch):
    create_key = hf_dwm.create_model_key
    options = {"psnr": 22, "candidates": 16, "marks": 4}  # So that a short run learns the mark.
    monkeypatch.setattr(hf_dwm, "create_model_key", lambda *args: create_key(*args, **options))
    model = TinyClassifier()
    model.load_state_dict(unmarked_model.state_dict())
    inputs = {"arguments": make_training_arguments("out"), "rows": to_tensor_rows(data["train"])}
    namespace = run_examples("docs/models.md", ds=data, model=model, **inputs)
    assert namespace["callback"].trigger_accuracy > 0.9


def test_verification_examples(small_key, saved_model):
    save_key_with_secret(small_key, Path("photos.key")).restore_copy()
    server = EndpointServer(pipeline("image-classification", str(saved_model.folder)))
    with server.serve_requests() as url:
        inputs = {
            "suspect": predict_unmarked,
            "their_api": lambda image: predict_unmarked([image])[0],
        }
        key = run_examples("docs/verifying.md", **inputs)["key"]
        report = run_examples("docs/suspects.md", key=key, url=url, token="t", **inputs)["report"]
    assert server.reply_count == report.queries
    assert (report.verdict, report.summary.suspect.kind) == ("not detected", "service")


def test_rehearsal_examples(data, small_key):
    key = save_key_with_secret(small_key, Path("photos.key"))
    assert len(run_examples("docs/rehearsal.md", ds=data, key=key)["result"].trials) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        if line.startswith("hf-dwm "):
            _, name, *words = shlex.split(line, comments=True)
            assert commands[name].make_context(name, words).params
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]
