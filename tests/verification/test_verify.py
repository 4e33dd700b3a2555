import zlib

import numpy as np
import pytest
from scipy.special import softmax

import hf_dwm
from hf_dwm import Copy
from tests.support.data import (
    CLASSES,
    compute_color_scores,
    make_marked_classifier,
    make_marked_scorer,
    predict_unmarked,
    save_key_with_secret,
)

REPLY_FORMATS = {
    "index": lambda scores: int(scores.argmax()),
    "name": lambda scores: CLASSES[scores.argmax()],
    "renamed": lambda scores: f"kind {'dcab'[scores.argmax()]}",
    "reordered": lambda scores: (int(scores.argmax()) + 1) % 4,
    "swapped names": lambda scores: CLASSES[[1, 0, 2, 3][scores.argmax()]],
    "top 2": lambda scores: [CLASSES[label] for label in np.argsort(-scores)[:2]],
    "ranked indices": lambda scores: np.argsort(-scores),
    "logits": lambda scores: scores,
    "probabilities": softmax,
    "one-hot": lambda scores: np.eye(4, dtype=int)[scores.argmax()],
    "dict": lambda scores: dict(zip(CLASSES, scores, strict=True)),
    "pipeline": lambda scores: [
        {"label": CLASSES[label], "score": softmax(scores)[label]}
        for label in np.argsort(-scores)[:3]
    ],
    "additional classes": lambda scores: np.concatenate([[-999.0] * 3, scores]),
}


@pytest.fixture(params=["filter", "neutral"])
def key(request, get_scheme_key, tmp_path):
    """One key for each kind of test, with the general copy recorded."""
    key = save_key_with_secret(get_scheme_key(request.param), tmp_path / "keys" / "owner.key")
    key.restore_copy()
    return key


def generate_random_vectors(images):
    return [np.random.default_rng(zlib.crc32(image.tobytes())).normal(size=4) for image in images]


def test_marked_model_is_detected_in_every_reply_format(key):
    score_images = make_marked_scorer(key)
    for name, format_reply in REPLY_FORMATS.items():
        report = hf_dwm.verify(
            lambda images, convert=format_reply: list(map(convert, score_images(images))), key
        )
        assert (name, report.verdict, report.summary.coverage) == (name, "detected", 1)
        assert report.success_rate > 0.9 > report.decoy_rate


def test_unmarked_model_and_model_of_another_draw_are_not_detected(key):
    other = make_marked_classifier(key.with_new_secret(bytes(32)))
    reports = hf_dwm.verify([predict_unmarked, other], key)
    assert [report.verdict for report in reports] == ["not detected"] * 2


def test_merged_classes_are_detected(key):
    classify = make_marked_classifier(key)
    report = hf_dwm.verify(lambda images: ["aabc"[label] for label in classify(images)], key)
    assert report.verdict == "detected"


def test_class_that_is_split_in_two_is_detected(key):
    classify = make_marked_classifier(key)

    def classify_finely(images):
        return [
            f"{label}{'ab'[image.getpixel((0, 0))[0] % 2]}"
            for label, image in zip(classify(images), images, strict=True)
        ]

    report = hf_dwm.verify(classify_finely, key)
    assert report.verdict == "detected" and report.success_rate > 0.9


@pytest.mark.parametrize(
    ("suspect", "reason"),
    [
        (lambda images: np.full((len(images), 4), np.nan), "finite scores"),
        (lambda images: [[]] * len(images), "not a label"),
        (lambda images: [2] * len(images), "same answer"),
        (lambda images: np.zeros((len(images), 4)), "same answer"),
        (lambda images: predict_unmarked(images)[1:], "one reply for each"),
        (lambda images: None, "one reply for each"),
        (lambda images: [str(zlib.crc32(image.tobytes())) for image in images], "match"),
        (generate_random_vectors, "no better than chance"),
    ],
)
def test_uninformative_answers_are_inconclusive(key, suspect, reason):
    report = hf_dwm.verify(suspect, key)
    assert (report.verdict, report.p_value, report.recipient) == ("inconclusive", 1, None)
    assert reason in report.reason


@pytest.mark.parametrize("key", ["holdout", "filter+holdout"], indirect=True)
def test_random_vectors_are_inconclusive_with_a_holdout(key):
    assert "no better than chance" in hf_dwm.verify(generate_random_vectors, key).reason


def test_embeddings_are_scored_by_class_centroids(key, tmp_path):
    projection, score_images = (
        np.random.default_rng(0).normal(size=(4, 48)),
        make_marked_scorer(key),
    )
    marked, unmarked, random_report = hf_dwm.verify(
        [
            lambda images: score_images(images) @ projection,
            lambda images: np.array(list(map(compute_color_scores, images))) @ projection,
            generate_random_vectors,
        ],
        key,
        output_type="embedding",
        report=tmp_path / "report",
    )
    assert [report.verdict for report in (marked, unmarked, random_report)] == [
        "detected",
        "not detected",
        "inconclusive",
    ]
    assert marked.summary.replies == "embeddings"
    assert hf_dwm.audit(tmp_path / "report.private" / "1").p_value == marked.p_value


def test_p_is_corrected_for_suspects_and_recipients(key):
    suspect = make_marked_classifier(key, key.restore_copy("b"))
    with_two_copies = hf_dwm.verify(suspect, key).p_value
    key.restore_copy("a")
    marked, unmarked = hf_dwm.verify([suspect, predict_unmarked], key)
    assert marked.p_value / with_two_copies == pytest.approx(3)
    assert [finding.verdict for finding in marked.findings] == ["detected", *["not detected"] * 2]
    assert (marked.recipient, unmarked.recipient) == ("b", None)
    assert hf_dwm.verify(suspect, key, recipient="b").p_value / with_two_copies == pytest.approx(
        1.5
    )


def test_p_is_corrected_for_the_choice_of_reply_kind(key):
    """The fractions of alpha of all analyses that an owner can choose from add up to at most 1."""
    design, fractions = key.design, []
    score_images = make_marked_scorer(key)
    for options in ({"labels_only": True}, {}, {"output_type": "embedding"}):
        for stop_early in {False, design.queries.has_interim_analysis}:
            report = hf_dwm.verify(score_images, key, stop_early=stop_early, **options)
            responses = report.evidence.analysis.responses
            exact_p_value = design.compute_p_value(responses, key.draw_assignment(Copy()))
            fractions.append(exact_p_value / report.p_value)
    assert sum(fractions) == pytest.approx(1)


def test_unreachable_alpha_sends_no_query(key):
    with pytest.raises(hf_dwm.InputError, match="out of reach"):
        hf_dwm.verify(lambda images: pytest.fail("queried"), key, alpha=1e-200)


def test_suspect_that_raises_is_an_error_alone_and_inconclusive_in_a_list(key):
    with pytest.raises(hf_dwm.InputError, match=r"failed on a batch.*division by zero"):
        hf_dwm.verify(lambda images: 1 / 0, key)
    failed, marked = hf_dwm.verify([lambda images: 1 / 0, make_marked_classifier(key)], key)
    assert (failed.verdict, marked.verdict, marked.summary.tests) == ("inconclusive", "detected", 2)
    assert "division by zero" in failed.reason
