"""Files that a released version wrote give the same queries, marks and p-values."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import hf_dwm
from hf_dwm.evidence.evidence import Evidence
from hf_dwm.schemes.registry import SCHEMES
from tests.support.create_fixture import hash_pixels, hash_queries
from tests.support.data import make_marked_classifier

FIXTURES = Path(__file__).parent / "fixtures"
KEY_DIRECTORIES = sorted(path.parent for path in FIXTURES.rglob("expected.json"))
REPORT_DIRECTORIES = sorted(path.parent for path in FIXTURES.rglob("report.json"))


def get_fixture_id(directory):
    return directory.relative_to(FIXTURES).as_posix()


@pytest.fixture(params=KEY_DIRECTORIES, ids=get_fixture_id)
def stored(request, tmp_path):
    directory = Path(shutil.copytree(request.param, tmp_path / "stored"))
    expected = json.loads((directory / "expected.json").read_text())
    dataset = datasets.Dataset.from_parquet(
        str((request.param.parent / expected["dataset"]).resolve())
    )
    return hf_dwm.Key.load(directory / "owner.key"), expected, dataset, directory


class ReplaySuspect:
    """Gives the replies of a stored transcript."""

    identity = hf_dwm.SuspectIdentity(kind="function", name="replay")
    journal_name = None
    output_type = "classes"

    def __init__(self, report_directory):
        self.replies = Evidence.read(report_directory).analysis.transcript.replies

    def answer_queries(self, queries):
        return ((index, self.replies[index]) for index, _ in queries)


def test_every_scheme_has_a_stored_key():
    keys = [hf_dwm.Key.load(directory / "owner.key") for directory in KEY_DIRECTORIES]
    assert {key.stored_design.scheme_name for key in keys} == set(SCHEMES)


def test_stored_key_renders_the_same_queries(stored):
    key, expected, *_ = stored
    assert key.fingerprint == expected["fingerprint"]
    assert hash_queries(key) == expected["queries_sha256"]


def test_stored_key_gives_the_same_verdict_before_and_after_saving(stored, tmp_path):
    key, expected, _, directory = stored
    key.save(tmp_path / "upgraded.key")
    upgraded = hf_dwm.Key.load(tmp_path / "upgraded.key")
    assert upgraded.copies == key.copies
    for loaded in (key, upgraded):
        suspect = ReplaySuspect(directory / "report")
        report = hf_dwm.verify(suspect, loaded, stop_early=expected["stop_early"])
        assert (report.verdict, report.p_value, report.summary.commitment) == (
            expected["verdict"],
            expected["p_value"],
            expected["commitment"],
        )


def test_stored_key_marks_the_same_pixels(stored):
    key, expected, dataset, _ = stored
    trigger_rows = 16 if key.kind == "model" else None
    marked = hf_dwm.watermark(
        dataset, key, recipient=expected["recipient"], trigger_rows=trigger_rows
    )
    assert hash_pixels(marked) == expected["marked_pixels_sha256"]
    if key.kind == "dataset":
        assert hf_dwm.trace(marked, key).p_value == expected["trace_p_value"]


@pytest.mark.parametrize("directory", REPORT_DIRECTORIES, ids=get_fixture_id)
def test_stored_report_passes_its_audit(directory):
    fields = json.loads((directory / "report.json").read_text())
    result = hf_dwm.audit(directory, commitment=fields["commitment"])
    assert (result.problems, result.verdict, result.p_value) == (
        [],
        fields["verdict"],
        fields["p_value"],
    )


def test_rank_product_keys_give_the_same_verdict():
    directory = FIXTURES / "version-1"
    key, model_key = (hf_dwm.Key.load(directory / name) for name in ("dataset.key", "model.key"))
    fields = json.loads((directory / "report" / "report.json").read_text())
    report = hf_dwm.verify(make_marked_classifier(key, key.copies[0]), key)
    assert (report.recipient, report.p_value) == ("acme", fields["p_value"])
    assert hf_dwm.verify(make_marked_classifier(model_key), model_key).verdict == "detected"
