import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageClassification

import hf_dwm
from hf_dwm import Copy, Reply
from hf_dwm.evidence.rendering import escape_markdown
from hf_dwm.serialization.container import Payload, pack_container, read_container
from tests.support.data import make_marked_classifier, predict_unmarked, read_directory_tree
from tests.support.models import TinyClassifier

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/version-1/generated/committed"
MARKUP = '<script>alert(1)</script> | [x](http://a.invalid) <img src=x onerror="y"> # title'


@pytest.fixture
def claim(key, tmp_path):
    commitment = key.commit("beacon round 9", "acme")
    copy = key.restore_copy("acme", nonce_source="beacon round 9", nonce="5f3a")
    key.restore_copy("bystander")
    suspect = make_marked_classifier(key, copy)
    report = hf_dwm.verify(suspect, key)
    return report, report.save(tmp_path / "report"), commitment, suspect


def test_public_report_holds_nothing_private(claim, key, tmp_path):
    report, _, commitment, _ = claim
    public = read_directory_tree(tmp_path / "report")
    assert public.keys() == {"report.json", "report.md", "report.html"}
    fields = json.loads(public["report.json"])
    assert (fields["p_value"], fields["commitment"]) == (report.p_value, commitment)
    seed = key.derive_seed(Copy(recipient="acme"))
    for word in (b"acme", b"cedar", b"data:image", seed.hex().encode()):
        assert word not in b"".join(public.values())
    with pytest.raises(hf_dwm.InputError, match="already exists"):
        report.save(tmp_path / "report")


def test_report_names_owner_artifact_and_recipient_on_request(claim, key, tmp_path):
    names = {"owner": "Example Photo Archive", "artifact": "me/photos"}
    hf_dwm.verify(claim[3], key, report=tmp_path / "named", name_recipient=True, **names)
    for content in read_directory_tree(tmp_path / "named").values():
        assert all(name.encode() in content for name in (*names.values(), "acme"))
    assert hf_dwm.audit(tmp_path / "named").passed


def test_evidence_for_one_recipient_discloses_no_other(claim, key):
    content = b"".join(read_directory_tree(claim[1]).values())
    for secret in (
        key.content.secret,
        key.derive_seed(Copy(recipient="bystander")),
        key.state.row_index.digests[:2].tobytes(),
        b"bystander",
    ):
        assert secret not in content and secret.hex().encode() not in content


def test_audit_states_the_level_that_it_checked(claim):
    report, directory, commitment, suspect = claim
    replay = hf_dwm.audit(directory)
    assert (replay.level, replay.p_value, replay.queried_anew) == ("owner", report.p_value, False)
    full = hf_dwm.audit(directory, commitment=commitment, nonce="5f3a", suspect=suspect)
    assert (full.level, full.verdict, full.queried_anew) == ("committed", "detected", True)
    for mismatch in ({"commitment": "0" * 64}, {"nonce": "other"}, {"suspect": predict_unmarked}):
        assert not hf_dwm.audit(directory, **mismatch).passed


def test_audit_of_a_version_1_commitment_corrects_for_the_reply_kind(tmp_path):
    key = hf_dwm.Key.load(
        Path(shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "old")) / "owner.key"
    )
    suspect = make_marked_classifier(key, key.resolve_copy("acme"))
    report = hf_dwm.verify(suspect, key, report=tmp_path / "report")
    inputs = {"commitment": report.summary.commitment, "nonce": "9f2c", "suspect": suspect}
    assert hf_dwm.audit(tmp_path / "report", **inputs).p_value == 2 * report.p_value


def test_audit_preprocesses_a_bare_model_as_verify_does(model_key, tmp_path):
    inputs, model = [], TinyClassifier()
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].numpy()))
    hf_dwm.verify(model, model_key, report=tmp_path / "report")
    verified = np.concatenate(inputs)
    inputs.clear()
    hf_dwm.audit(tmp_path / "report", suspect=model)
    assert verified.min() < 0 and np.array_equal(np.concatenate(inputs), verified)


def forge_answer(header, tensors):
    replies, *rest = json.loads(tensors["transcript.replies"].tobytes())
    forged = json.dumps([[*replies[:-1], Reply(("9",))], *rest]).encode()
    tensors["transcript.replies"] = np.frombuffer(forged, np.uint8)


FORGERIES = {
    "filters": lambda _, tensors: tensors["design.filter.plan.bank"].fill(1),
    "probes": lambda _, tensors: tensors["design.filter.images.pixels"].fill(1),
    "plan": lambda header, _: header["design"]["fields"]["filter"]["plan"].update(amplitude=3.0),
    "seed": lambda header, _: header["claim"].update(seed="00" * 32),
    "recipient": lambda header, _: header["claim"]["copy"].update(recipient="x"),
    "answer": forge_answer,
}


@pytest.mark.parametrize("part", FORGERIES)
def test_forged_evidence_fails_even_with_a_fresh_checksum(claim, part):
    header, tensors = read_container(path := claim[1] / "evidence.safetensors", "evidence")
    FORGERIES[part](header, tensors)
    path.write_bytes(pack_container("evidence", Payload(header, tensors)))
    result = hf_dwm.audit(claim[1])
    assert (result.passed, result.verdict) == (False, None)


def test_design_cannot_claim_the_version_whose_digest_omits_the_scheme(claim):
    header, tensors = read_container(path := claim[1] / "evidence.safetensors", "evidence")
    header["design"]["version"] = 1
    path.write_bytes(pack_container("evidence", Payload(header, tensors)))
    with pytest.raises(hf_dwm.InputError, match="the design's scheme"):
        hf_dwm.audit(claim[1])


def test_audit_rejects_a_model_with_other_weights(key, saved_model, tmp_path):
    original = Path(shutil.copytree(saved_model.folder, tmp_path / "model"))
    hf_dwm.verify(original, key, report=tmp_path / "report")
    assert hf_dwm.audit(tmp_path / "report", suspect=original).passed
    weights = load_file(original / "model.safetensors")
    save_file(weights, original / "model.safetensors", {"format": "pt", "revision": "2"})
    assert "other weights" in hf_dwm.audit(tmp_path / "report", suspect=original).problems[0]


def test_reports_name_no_local_directory(key, saved_model, tmp_path):
    unusable = Path(shutil.copytree(saved_model.folder, tmp_path / "clients" / "model"))
    (unusable / "preprocessor_config.json").write_text("{")
    (unusable / "model.safetensors").write_bytes(b"truncated")
    loaded = AutoModelForImageClassification.from_pretrained(saved_model.folder)
    reports = hf_dwm.verify([unusable, loaded], key, report=tmp_path / "reports")
    assert "model" in reports[0].reason
    for path in (tmp_path / "reports").glob("?/report.*"):
        assert str(tmp_path.parent) not in path.read_text()


def test_altered_report_fails(claim):
    fields = json.loads((path := claim[1] / "report.json").read_text())
    for change in (
        {"p_value": 1e-99},
        {"tests": 1},
        {"marks": 5},
        {"recipient": "bystander"},
        {"suspect": {"kind": "function", "name": "another"}},
    ):
        path.write_text(json.dumps(fields | change))
        assert not hf_dwm.audit(claim[1]).passed


def test_suspects_markup_stays_text(trigger_key, tmp_path):
    def classify_images(images):
        return [f"{MARKUP}{label}" for label in predict_unmarked(images)]

    classify_images.__name__ = MARKUP
    report = hf_dwm.verify(classify_images, trigger_key, owner=MARKUP)
    directory = report.save(tmp_path / "report")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((directory / "report.html").read_text() + report._repr_html_())
    assert not {"script", "onerror"} & set(tags) and sum(MARKUP in text for text in texts) == 3 + 4
    assert escape_markdown(MARKUP) in (directory / "report.md").read_text()
    assert not set(escape_markdown(MARKUP)) & set("<>|[]\n")


def test_control_characters_reach_no_page_or_log(trigger_key, tmp_path, caplog):
    def classify_images(images):
        return [f"\x1b[2J\u202e{label}" for label in predict_unmarked(images)]

    classify_images.__name__ = "model\x1b[31m\u202e"
    with caplog.at_level("INFO", "hf_dwm"):
        report = hf_dwm.verify(classify_images, trigger_key)
    directory = report.save(tmp_path / "report")
    pages = [path.read_text() for path in directory.glob("report.*")]
    for text in (*pages, caplog.text, repr(report), report._repr_html_()):
        assert "x1b" in text and not set(text) & {"\x1b", "\u202e"}
    assert report.summary.suspect.name == r"model\x1b[31m\u202e"
