from dataclasses import replace

import pytest

import hf_dwm
from hf_dwm.evidence.evidence import Evidence
from tests.support.data import make_marked_classifier, predict_unmarked, save_key_with_secret


@pytest.fixture(params=["filter", "holdout", "filter+holdout"])
def key(request, get_scheme_key, tmp_path):
    key = save_key_with_secret(get_scheme_key(request.param), tmp_path / "owner.key")
    key.restore_copy()
    return key


def record_queries(suspect, log):
    return lambda images: log.extend(image.tobytes() for image in images) or suspect(images)


def test_strong_watermark_is_detected_within_300_queries(key, tmp_path):
    suspect, log = make_marked_classifier(key), []
    report = hf_dwm.verify(record_queries(suspect, log), key, stop_early=True)
    assert (report.verdict, report.queries) == ("detected", len(log))
    assert len(log) <= 300 < len(key.design.queries)
    audit = hf_dwm.audit(report.save(tmp_path / "report"))
    assert (audit.passed, audit.p_value) == (True, report.p_value)


def test_negative_interim_result_continues_without_repeating_a_query(key):
    staged_log, final_only_log = [], []
    staged = hf_dwm.verify(record_queries(predict_unmarked, staged_log), key, stop_early=True)
    final_only_report = hf_dwm.verify(record_queries(predict_unmarked, final_only_log), key)
    assert sorted(staged_log) == sorted(final_only_log)
    assert (staged.verdict, staged.p_value) == ("not detected", final_only_report.p_value)


def test_evidence_of_an_unplanned_analysis_is_rejected(key, tmp_path):
    directory = hf_dwm.verify(make_marked_classifier(key), key).save(tmp_path / "report")
    evidence = Evidence.read(directory)
    transcript = replace(evidence.analysis.transcript, skipped_count=7)
    replace(evidence, analysis=replace(evidence.analysis, transcript=transcript)).write(directory)
    with pytest.raises(hf_dwm.InputError, match="plan defines"):
        hf_dwm.audit(directory)
