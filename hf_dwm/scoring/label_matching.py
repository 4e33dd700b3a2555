"""Which class each of a suspect's labels stands for, estimated without the assignment.

Stored reports depend on this arithmetic.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from hf_dwm.scoring.transcript import QueryTable
from hf_dwm.suspects.outputs import Reply

NAME_VOTES = 1.5  # A matching name outweighs one reference image, but not two.
PERTURBED_QUERY_VOTES = 1 / 16  # Those images are hard, so they mostly break ties.
MIN_REFERENCE_COUNT = 8
PERMUTATION_COUNT = 999
CHANCE_ALPHA = 0.01


def match_labels_by_name(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Map labels to class indices by name, or else as an index such as "3" or "LABEL_3"."""
    exact = {name: index for index, name in enumerate(classes)}
    normalized = {_normalize_name(name): index for index, name in enumerate(classes)}
    matches = {}
    for label in labels:
        number = re.fullmatch(r"(?:LABEL_)?([0-9]{1,6})", label)
        fallback = normalized.get(_normalize_name(label), int(number[1]) if number else None)
        index = exact.get(label, fallback)
        if index is not None and index < len(classes):
            matches[label] = index
    return matches


def match_labels(
    replies: Sequence[Reply | None], queries: QueryTable, classes: Sequence[str]
) -> dict[str, int]:
    """Map each label to the class with the most votes from labeled queries and from its name."""
    votes: defaultdict[tuple[str, int], float] = defaultdict(float)
    for reply, index, is_reference in zip(
        replies, queries.labels.tolist(), queries.is_reference, strict=True
    ):
        if reply and index >= 0:
            votes[reply.labels[0], index] += 1 if is_reference else PERTURBED_QUERY_VOTES
    used_labels = {label for reply in replies if reply for label in reply.labels}
    by_name = match_labels_by_name(used_labels, classes)
    references = _get_reference_answers(replies, queries)
    if 3 * sum(by_name.get(label) == index for label, index in references) >= len(references):
        for pair in by_name.items():
            votes[pair] += NAME_VOTES
    return dict(sorted(votes, key=lambda pair: (votes[pair], pair)))


def is_matching_above_chance(
    replies: Sequence[Reply | None], queries: QueryTable, classes: Sequence[str]
) -> bool:
    """Return whether the answers on reference images depend on their classes.

    This is a permutation test on the number of pairs with equal class and equal answer, plus the
    answers that name the right class. With too few labeled images there is nothing to test.
    """
    references = _get_reference_answers(replies, queries)
    if len(references) < MIN_REFERENCE_COUNT:
        return True
    answers, true_classes = map(np.array, zip(*references, strict=True))
    by_name = match_labels_by_name(answers.tolist(), classes)
    named_classes = np.array([by_name.get(answer, -1) for answer in answers.tolist()])
    first, second = np.nonzero(np.triu(answers[:, None] == answers, 1))
    # From a hash, because the streams of library generators change between versions.
    random_bytes = hashlib.shake_128().digest(4 * PERMUTATION_COUNT * len(answers))
    sort_keys = np.frombuffer(random_bytes, "<u4").reshape(PERMUTATION_COUNT, -1)
    labelings = np.vstack([true_classes, true_classes[sort_keys.argsort(1, kind="stable")]])
    agreements = np.array(
        [(row[first] == row[second]).sum() + (row == named_classes).sum() for row in labelings]
    )
    return bool((agreements >= agreements[0]).mean() <= CHANCE_ALPHA)


def _get_reference_answers(
    replies: Sequence[Reply | None], queries: QueryTable
) -> list[tuple[str, int]]:
    indices = np.flatnonzero(queries.is_reference & (queries.labels >= 0)).tolist()
    return [
        (reply.labels[0], int(queries.labels[index]))
        for index in indices
        if (reply := replies[index])
    ]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()
