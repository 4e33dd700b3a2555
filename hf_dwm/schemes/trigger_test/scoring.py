"""From a transcript to the response matrix of a decoy test, without the assignment.

Stored reports depend on this arithmetic. A change needs a new `Statistic` beside the old ones.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

import numpy as np
from numpy.typing import NDArray

from hf_dwm.schemes.trigger_test.pool import EXTRA_CLASS, TriggerPool, get_carrier_weights
from hf_dwm.scoring.class_scores import has_probabilities, to_logit
from hf_dwm.scoring.label_matching import NAME_VOTES, match_labels_by_name
from hf_dwm.scoring.transcript import Transcript
from hf_dwm.statistics.rank_product import ResponseMatrix
from hf_dwm.suspects.outputs import Reply

MAX_MARGIN = 20.0  # In logits.
SIGMOID_TEMPERATURE = 1.5


@dataclass(frozen=True)
class TriggerResponses:
    matrix: ResponseMatrix  # A row for each trigger, and a column for each target.
    hit_rates: NDArray[np.float64]  # The same, counting only each reply's first label.
    coverage: float


def measure_trigger_responses(pool: TriggerPool, transcript: Transcript) -> TriggerResponses:
    replies, queries = transcript.replies, pool.queries
    target_labels, coverage = _match_targets(pool, replies)
    is_probability = has_probabilities(replies)
    triggered_replies = [
        replies[index]
        for index in queries.get_stage_indices(transcript.is_interim)
        if not queries.is_reference[index]
    ]
    image_count = len(triggered_replies) // len(pool.triggers)
    matrix, hit_rates = np.zeros((2, len(pool.triggers), len(pool.targets)))
    for column, (target, labels) in enumerate(target_labels.items()):
        measurements = [
            (
                _score_reply(reply, labels, is_probability, pool.queries_carriers),
                _is_hit(reply, labels),
            )
            for reply in triggered_replies
        ]
        values = np.reshape(measurements, (len(pool.triggers), image_count, 2))
        is_own_class = pool.base_images[1][:image_count] == target
        if pool.queries_carriers:
            matrix[:, column] = _average_images(values[..., 0] * get_carrier_weights(is_own_class))
            hit_rates[:, column] = _average_images(values[..., 1])
        else:
            is_untriggered_hit = np.array(
                [_is_hit(reply, labels) for reply in replies[:image_count]]
            )
            eligible = values[:, ~is_own_class & ~is_untriggered_hit]
            matrix[:, column], hit_rates[:, column] = _average_images(eligible).T
    if pool.baseline is not None:
        matrix = regress_out_baseline(pool.baseline, matrix)
    return TriggerResponses(matrix, hit_rates, coverage)


def regress_out_baseline(baseline: NDArray[np.float32], matrix: ResponseMatrix) -> ResponseMatrix:
    """Return the residuals of regressing `sqrt(matrix)` on `sqrt(baseline)`, centered by column.

    The slope is non-negative. This removes the class bias that unmarked models have in common.
    """
    expected, observed = np.sqrt([baseline.astype(np.float64), matrix])
    expected, observed = expected - expected.mean(0), observed - observed.mean(0)
    slope = max((expected * observed).sum() / max((expected**2).sum(), 1e-12), 0)
    residuals: ResponseMatrix = (observed - slope * expected).round(9)
    return residuals


def _match_targets(
    pool: TriggerPool, replies: Sequence[Reply | None]
) -> tuple[dict[int, frozenset[str]], float]:
    """Return each target's labels, and the fraction of targets that the suspect distinguishes."""
    references = [
        (reply.labels[0], int(index))
        for reply, index in zip(replies, pool.probe_labels, strict=False)
        if reply and index >= 0
    ]
    used_labels = sorted({label for reply in replies if reply for label in reply.labels})
    by_name = match_labels_by_name(used_labels, (*pool.classes, EXTRA_CLASS))
    votes: defaultdict[tuple[str, int], float] = defaultdict(float, Counter(references))
    if 3 * sum(by_name.get(label) == index for label, index in references) >= len(references):
        for pair in by_name.items():
            votes[pair] += NAME_VOTES

    probe_counts = Counter(index for _, index in references)
    ranked_pairs = sorted(
        (pair for pair in votes if votes[pair] >= min(NAME_VOTES, max(probe_counts[pair[1]], 1))),
        key=lambda pair: (-votes[pair], pair),
    )
    best_class = dict(reversed(ranked_pairs))
    best_label = {index: label for label, index in reversed(ranked_pairs)}
    class_labels = {
        index: frozenset({first, *(label for label in best_class if best_class[label] == index)})
        for index, first in best_label.items()
    }
    untriggered = {reply.labels[0] for reply in replies[: len(pool.probes)] if reply}
    target_labels = {index: class_labels.get(index, frozenset()) for index in pool.targets}
    covered = {
        index
        for index, matched_labels in target_labels.items()
        if matched_labels and not untriggered <= matched_labels
    }
    if pool.has_extra_class:
        extra = len(pool.classes)
        covered.add(extra)  # The absence of such a class is a result, not a failure to match.
        unmatched = frozenset(used_labels) - untriggered - best_class.keys()
        target_labels[extra] = target_labels[extra] or unmatched
    return target_labels, len(covered) / len(target_labels)


def _average_images(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the mean over axis 1, or 0 if it is empty. Sorting makes equal multisets tie."""
    means: NDArray[np.float64] = np.sort(values, 1).mean(1) if values.size else values.sum(1)
    return means


def _is_hit(reply: Reply | None, labels: frozenset[str]) -> bool:
    return reply is not None and reply.labels[0] in labels


def _score_reply(
    reply: Reply | None, labels: frozenset[str], is_probability: bool, use_sigmoid: bool
) -> float:
    """Return the support for `labels`, from 0, which is also the value of a missing reply, to 1."""
    if reply is None:
        return 0.0
    rank = next(compress(count(), map(labels.__contains__, reply.labels)), None)
    if rank is None:
        return 0.0
    other = next((index for index, label in enumerate(reply.labels) if label not in labels), None)
    if reply.scores is None or other is None:
        return 1 / (rank + 1)
    margin = to_logit(reply.scores[rank], is_probability) - to_logit(
        reply.scores[other], is_probability
    )
    if use_sigmoid:
        return 0.5 + math.tanh(margin / (2 * SIGMOID_TEMPERATURE)) / 2
    return min(max(0.5 + margin / (2 * MAX_MARGIN), 0.0), 1.0)
