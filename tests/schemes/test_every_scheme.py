"""What every registered scheme must do. Stored keys are in tests/test_stored_files.py."""

import pickle
import zlib

import numpy as np
import pytest

import hf_dwm
from hf_dwm.keys.record import Copy
from hf_dwm.scoring.transcript import Transcript
from hf_dwm.statistics.keyed_stream import KeyedStream
from tests.support.data import (
    compute_color_scores,
    make_marked_classifier,
    make_marked_scorer,
    predict_unmarked,
    save_key_with_secret,
)

NULL_DRAW_COUNT = 2000


def score_erratically(images):
    """A model that is independent of the draw, and whose answers vary with every pixel."""
    noises = [
        np.random.default_rng(zlib.crc32(image.tobytes())).normal(0, 3, 4) for image in images
    ]
    return np.array(list(map(compute_color_scores, images))) + noises


def record_queries(suspect, log):
    return lambda images: log.extend(image.tobytes() for image in images) or suspect(images)


@pytest.mark.parametrize("make_suspect", [make_marked_classifier, make_marked_scorer])
def test_detects_the_right_copy_and_no_other(scheme_key, make_suspect):
    for recipient in ("first", "second"):
        scheme_key.restore_copy(recipient)
    report = hf_dwm.verify(make_suspect(scheme_key, Copy(recipient="second")), scheme_key)
    assert report.recipient == "second"
    assert [finding.verdict for finding in report.findings] == ["detected", "not detected"]
    assert report.success_rate > report.decoy_rate + 0.3
    assert hf_dwm.verify(score_erratically, scheme_key).verdict == "not detected"


@pytest.mark.parametrize("labels_only", [False, True])
def test_false_positive_rate_is_at_most_alpha(scheme_key, labels_only):
    design = scheme_key.design
    report = hf_dwm.verify(score_erratically, scheme_key, labels_only=labels_only)
    p_values = np.array(
        [
            design.compute_p_value(
                report.evidence.analysis.responses,
                design.draw_assignment(KeyedStream(seed.to_bytes(32))),
            )
            for seed in range(NULL_DRAW_COUNT)
        ]
    )
    for alpha in (0.05, 0.01):
        assert (p_values <= alpha).mean() <= alpha + 3 * (alpha / NULL_DRAW_COUNT) ** 0.5
    # An exact test is tight at each value that p attains, up to the factor 3 of a combined key.
    attained = np.sort(p_values)[NULL_DRAW_COUNT // 10]
    assert attained < 1 and (p_values <= attained).mean() > attained / 4


def test_queries_are_identical_under_two_draws(scheme_key, tmp_path):
    other_key = save_key_with_secret(scheme_key, tmp_path / "other.key", bytes(32))
    first, second = [], []
    hf_dwm.verify(record_queries(predict_unmarked, first), scheme_key)
    hf_dwm.verify(record_queries(predict_unmarked, second), other_key)
    assert repr(scheme_key.draw_assignment(Copy())) != repr(other_key.draw_assignment(Copy()))
    assert first == second and len(first) == len(scheme_key.design.queries) <= 2048


def test_key_survives_saving_and_loading(scheme_key):
    scheme_key.commit("beacon round 9", "acme")
    loaded = hf_dwm.Key.load(scheme_key.path)
    assert loaded.get_info() == scheme_key.get_info()
    for name, tensor in scheme_key.state.to_payload().tensors.items():
        assert np.array_equal(loaded.state.to_payload().tensors[name], tensor)
    assert loaded.design.to_payload().header == scheme_key.stored_design.payload.header["fields"]


def test_saved_report_passes_an_audit_at_the_committed_level(scheme_key, tmp_path):
    commitment = scheme_key.commit("beacon round 9")
    copy = scheme_key.restore_copy(nonce_source="beacon round 9", nonce="5f3a")
    suspect = make_marked_classifier(scheme_key, copy)
    report = hf_dwm.verify(suspect, scheme_key, report=tmp_path / "report")
    audit = hf_dwm.audit(tmp_path / "report", commitment=commitment, nonce="5f3a", suspect=suspect)
    assert (audit.problems, audit.level, audit.p_value) == ([], "committed", report.p_value)
    assert "data:image/png" in (tmp_path / "report.private" / "report.html").read_text()
    assert "data:image/png" not in (tmp_path / "report" / "report.html").read_text()


def test_transcript_without_replies_gives_no_evidence(scheme_key):
    design = scheme_key.design
    responses = design.measure_responses(Transcript((None,) * len(design.queries)))
    assert design.compute_p_value(responses, scheme_key.draw_assignment(Copy())) == 1


def test_pickled_transform_holds_no_secret(scheme_key):
    pickled = pickle.dumps(hf_dwm.WatermarkTransform(scheme_key))
    assert scheme_key.content.secret not in pickled
    assert scheme_key.derive_seed(Copy()) not in pickled
