"""Interrupted and failing verifications of an endpoint on loopback."""

import time

import pytest

import hf_dwm
from hf_dwm.evidence.report import Report
from hf_dwm.verification.querying import _sample_recheck_indices
from tests.support.data import (
    CLASSES,
    make_marked_classifier,
    predict_unmarked,
    save_key_with_secret,
)
from tests.support.servers import EndpointServer

INTERRUPTED_AT = 200


class Deployment:
    """An endpoint whose model can be replaced, and which can reject all later requests."""

    def __init__(self, classify):
        self.classify, self.request_limit, self.status = classify, None, 401
        self.server = EndpointServer(self.predict_label, self.reject_request)

    def predict_label(self, image, **_):
        return [{"label": CLASSES[self.classify([image])[0]], "score": 1.0}]

    def reject_request(self, handler, number):
        is_rejected = self.request_limit is not None and number >= self.request_limit
        if is_rejected:
            handler.send_reply(self.status)
        return is_rejected


@pytest.fixture
def key(request, get_scheme_key, tmp_path):
    scheme = getattr(request, "param", "neutral")
    key = save_key_with_secret(get_scheme_key(scheme), tmp_path / "keys" / "owner.key")
    key.restore_copy()
    return key


@pytest.fixture
def deployment(key):
    deployment = Deployment(make_marked_classifier(key))
    with deployment.server.serve_requests() as url:
        deployment.endpoint = hf_dwm.Endpoint(url, rate=10_000, concurrency=2)
        yield deployment


@pytest.fixture
def interrupted(key, deployment):
    deployment.request_limit = INTERRUPTED_AT
    with pytest.raises(hf_dwm.InputError, match="401"):
        hf_dwm.verify(deployment.endpoint, key)
    deployment.request_limit = None
    deployment.server.requests.clear()
    return deployment


def list_journals(key):
    return list(key.path.parent.glob("*.journal"))


def test_interrupted_run_resumes_after_a_recheck_and_the_report_says_so(key, interrupted):
    report = hf_dwm.verify(interrupted.endpoint, key)
    assert (report.verdict, report.summary.resumed) == ("detected", INTERRUPTED_AT - 32)
    assert len(interrupted.server.requests) == report.queries - report.summary.resumed
    assert not list_journals(key)


@pytest.mark.parametrize("key", ["neutral", "filter"], indirect=True)
def test_journal_does_not_accuse_another_model_at_the_same_address(key, interrupted):
    interrupted.classify = predict_unmarked
    report = hf_dwm.verify(interrupted.endpoint, key)
    assert (report.verdict, report.summary.resumed) == ("not detected", 0)
    assert len(interrupted.server.requests) == report.queries


def test_recheck_covers_every_trigger(get_scheme_key):
    queries = get_scheme_key("fourier").design.queries
    sample = _sample_recheck_indices(list(range(len(queries))), queries)
    triggers = queries.perturbation_indices
    assert set(triggers[sample]) == set(triggers[~queries.is_reference])


def test_journal_expires_after_a_day(key, interrupted, monkeypatch):
    tomorrow = time.time() + 24 * 3600 + 1
    monkeypatch.setattr("hf_dwm.verification.journal.time.time", lambda: tomorrow)
    assert hf_dwm.verify(interrupted.endpoint, key).summary.resumed == 0


def test_journal_serves_only_the_same_list_of_suspects(key, interrupted):
    assert hf_dwm.verify([interrupted.endpoint, predict_unmarked], key)[0].summary.resumed == 0


def test_wrong_arguments_are_found_before_any_query(key, deployment, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hf_dwm.InputError, match="missing"):
        hf_dwm.verify([deployment.endpoint, tmp_path / "missing"], key)
    with pytest.raises(hf_dwm.InputError, match="Can't write"):
        hf_dwm.verify(deployment.endpoint, key, report=tmp_path / "file" / "report")
    assert not deployment.server.requests


def test_answers_are_kept_until_the_report_is_on_disk(key, deployment, tmp_path, monkeypatch):
    def fail_to_save(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Report, "save", fail_to_save)
        hf_dwm.verify(deployment.endpoint, key, report=tmp_path / "report")
    report = hf_dwm.verify(deployment.endpoint, key, report=tmp_path / "report")
    assert report.summary.resumed == report.queries - 32
    assert "interrupted run" in (tmp_path / "report" / "report.md").read_text()


def test_failures_end_the_run_early_as_inconclusive(key, deployment):
    deployment.request_limit, deployment.status = 10, 400
    report = hf_dwm.verify(deployment.endpoint, key)
    assert report.verdict == "inconclusive" and "HTTP 400" in report.reason
    assert len(deployment.server.requests) < report.queries / 4 and list_journals(key)
