"""A transcript in terms of the key's classes. Stored reports depend on this arithmetic."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hf_dwm.scoring.label_matching import match_labels
from hf_dwm.scoring.transcript import QueryTable
from hf_dwm.suspects.outputs import Reply

MAX_LOGIT_GAP = 20.0
MIN_PROBABILITY = 1e-30


def has_probabilities(replies: Iterable[Reply | None]) -> bool:
    return all(0 <= score <= 1 for reply in replies if reply for score in reply.scores or ())


def to_logit(score: float, is_probability: bool) -> float:
    return math.log(max(score, MIN_PROBABILITY)) if is_probability else score


@dataclass(frozen=True, eq=False, repr=False)
class ClassScores:
    """Finite values with a row for each query, and a column for each requested class."""

    # 1 for the first label's class and 0 elsewhere; or reciprocal ranks; or, from scores, logits
    # minus the reply's largest, at least -MAX_LOGIT_GAP. A row without a reply is all 0.
    values: NDArray[np.float64]
    has_logits: bool
    predictions: NDArray[np.int64]  # The first label's index among all classes, or -1.
    is_answered: NDArray[np.bool_]
    coverage: float  # The fraction of the requested, queried classes that some label stands for.

    @classmethod
    def from_replies(
        cls,
        replies: Sequence[Reply | None],
        queries: QueryTable,
        classes: Sequence[str],
        class_indices: Sequence[int],
    ) -> ClassScores:
        """Return the scores of the classes in `class_indices`, in that order."""
        matching = match_labels(replies, queries, classes)
        columns = {class_index: column for column, class_index in enumerate(class_indices)}
        valid_replies = [reply for reply in replies if reply]
        has_logits = all(reply.scores and len(reply.labels) > 1 for reply in valid_replies)
        is_probability = has_probabilities(valid_replies)
        values = np.zeros((len(replies), len(columns)))
        for row, reply in zip(values, replies, strict=True):
            if reply is None:
                continue
            if has_logits and reply.scores:
                logits = [to_logit(score, is_probability) for score in reply.scores]
                reply_values = [max(logit - logits[0], -MAX_LOGIT_GAP) for logit in logits]
                row[:] = reply_values[-1]  # An unlisted class scores at most the last listed one.
            else:
                reply_values = [1 / rank for rank in range(1, len(reply.labels) + 1)]
            for label, value in zip(reply.labels[::-1], reply_values[::-1], strict=True):
                if (column := columns.get(matching.get(label, -1))) is not None:
                    row[column] = value
        predictions = [matching.get(reply.labels[0], -1) if reply else -1 for reply in replies]
        is_answered = np.array([reply is not None for reply in replies])
        queried = columns.keys() & queries.labels[is_answered].tolist() or columns.keys()
        coverage = len(queried & set(matching.values())) / len(queried)
        return cls(values, has_logits, np.array(predictions), is_answered, coverage)
