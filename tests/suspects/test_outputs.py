import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dwm.suspects.outputs import (
    MAX_EMBEDDING_SIZE,
    Embedding,
    Failure,
    OutputParser,
    Reply,
    parse_embedding,
    parse_reply,
)

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(["label", "score", "confidence", "x"]), children)
    ),
)
RANKED_REPLY = Reply(("elm", "ash"), (0.75, 0.25))


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("ash", Reply(("ash",))),
        (3.0, Reply(("3",))),
        ([1], Reply(("1",))),
        ([2, 0, 1], Reply(("2", "0", "1"))),
        ([0, 1, 0], Reply(("1", "0", "2"), (1, 0, 0))),
        (np.array([0.5, 2.0]), Reply(("1", "0"), (2, 0.5))),
        (("ash", 0.5), Reply(("ash",), (0.5,))),
        ({"ash": 0.25, "elm": 0.75}, RANKED_REPLY),
        ([{"label": "ash", "score": 0.25}, {"label": "elm", "score": 0.75}], RANKED_REPLY),
        (
            [{"label": "ash", "confidence": 0.25}, {"label": "elm", "confidence": 0.75}],
            RANKED_REPLY,
        ),
        ({"label": "ash", "confidence": 0.75}, Reply(("ash",), (0.75,))),
        ({"label": "ash", "confidence": "high"}, Reply(("ash",))),
        ([0.75], Reply(("1", "0"), (0.75, 0.25))),
        (0.25, Reply(("0", "1"), (0.75, 0.25))),
    ],
)
def test_parse_reply_accepts_documented_forms(raw, expected):
    assert parse_reply(raw) == expected


@pytest.mark.parametrize("raw", [None, [], [math.nan], [math.inf], [1.0, math.nan], {"a": "b"}])
def test_parse_reply_rejects_other_values(raw):
    assert isinstance(parse_reply(raw), Failure)


def test_single_scores_are_logits_after_one_is_out_of_range():
    parser = OutputParser("classes")
    assert parser.parse_batch([[0.25]], 1)[0].labels == ("0", "1")
    replies = parser.parse_batch([[0.25], [-2.0], [1e4]], 3) + parser.parse_batch([[0.25]], 1)
    assert [reply.labels[0] for reply in replies] == ["1", "0", "1", "1"]
    assert math.log(replies[1].scores[0] / replies[1].scores[1]) == pytest.approx(2)


@pytest.mark.parametrize("output_type", ["classes", "embedding"])
def test_batch_of_wrong_length_fails_entirely(output_type):
    outputs = OutputParser(output_type).parse_batch([[1.0, 2.0]], 2)
    assert [type(output) for output in outputs] == [Failure, Failure]


@pytest.mark.parametrize(
    "raw", [[1, 2.0], [[1, 2]], [[[0, 1], [2, 3]]], np.float16([1, 2]), list(np.float32([1, 2]))]
)
def test_parse_embedding_returns_float32_vector(raw):
    values = parse_embedding(raw).values
    assert (values.tolist(), values.dtype) == ([1, 2], np.float32)


@pytest.mark.parametrize(
    "raw",
    [
        [],
        1.0,
        ["1"],
        [None],
        [True],
        [math.nan],
        [1e39],
        [10**400],
        [[1], [1, 2]],
        np.ones((2, 2, 2)),
        np.ones(MAX_EMBEDDING_SIZE + 1),
    ],
    ids=lambda raw: repr(raw)[:20],
)
def test_parse_embedding_rejects_invalid_vectors(raw):
    assert isinstance(parse_embedding(raw), Failure)


def test_embedding_constructor_rejects_non_finite_values():
    with pytest.raises(ValueError, match="finite"):
        Embedding(np.float32([math.inf]))


@given(JSON_VALUES)
def test_any_json_value_is_valid_output_or_failure(value):
    reply, embedding = parse_reply(value), parse_embedding(value)
    if not isinstance(reply, Failure):
        assert reply.labels and all(isinstance(label, str) for label in reply.labels)
        assert all(map(math.isfinite, reply.scores or ()))
    assert isinstance(embedding, Failure) or np.isfinite(embedding.values).all()
