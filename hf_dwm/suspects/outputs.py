"""Parsing a suspect's output for one image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from hf_dwm.errors import InputError

MAX_REPLY_LABELS = 100
MAX_LABEL_LENGTH = 200
MAX_EMBEDDING_SIZE = 16384
BINARY_LABELS = ("0", "1")

OutputType = Literal["classes", "embedding"]


class Reply(NamedTuple):
    """A classifier's output: `labels` in descending order of `scores`, if it gives scores.

    The score of a class that is not in `labels` is unknown.
    """

    labels: tuple[str, ...]
    scores: tuple[float, ...] | None = None


@dataclass(frozen=True, eq=False)
class Embedding:
    """A feature vector.

    Raises:
        ValueError: `values` is not a vector of 1 to `MAX_EMBEDDING_SIZE` finite float32 numbers.
    """

    values: NDArray[np.float32]

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            values = np.array(self.values, np.float32)
        if values.ndim != 1 or not 0 < values.size <= MAX_EMBEDDING_SIZE:
            raise ValueError(f"expected 1 to {MAX_EMBEDDING_SIZE} values, got shape {values.shape}")
        if not np.isfinite(values).all():
            raise ValueError("expected finite float32 values")
        object.__setattr__(self, "values", values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Embedding) and np.array_equal(self.values, other.values)


class Failure(NamedTuple):
    """A query that has no usable output."""

    reason: str


Output = Reply | Embedding | Failure


def check_output_type(output_type: object) -> None:
    """Raise `InputError` unless `output_type` is an `OutputType`."""
    if output_type not in get_args(OutputType):
        raise InputError(f'`output_type` must be "classes" or "embedding", got {output_type!r}.')


def get_class_names(id2label: Mapping[Any, Any] | None) -> list[str] | None:
    """Return a unique name for each output. ImageNet has two classes called "crane"."""
    if not id2label:
        return None
    names = [str(id2label[index]) for index in sorted(id2label, key=int)]
    first_index = {name: index for index, name in reversed(list(enumerate(names)))}
    return [
        name if first_index[name] == index else f"{name} ({index})"
        for index, name in enumerate(names)
    ]


class OutputParser:
    """Parses the outputs of one suspect.

    A binary classifier's single score is read as a probability until any of its scores lies
    outside [0, 1], and as a logit from that batch on.

    Args:
        output_type: What the suspect returns.
        class_names: The label of each index in a vector of scores.
    """

    def __init__(self, output_type: OutputType, class_names: Sequence[str] | None = None) -> None:
        self._output_type = output_type
        self._class_names = class_names
        self._returns_logits = False

    def parse_batch(self, batch: Any, image_count: int) -> list[Output]:
        """Return an output for each image. All fail if the batch has another length."""
        if isinstance(batch, Iterator):
            batch = list(batch)
        batch = _to_builtin(getattr(batch, "logits", batch))
        if not isinstance(batch, list | tuple) or len(batch) != image_count:
            return [Failure("it did not return one reply for each image")] * image_count
        if self._output_type == "embedding":
            return [parse_embedding(raw) for raw in batch]
        scores = [score for score in map(_get_binary_score, batch) if score is not None]
        self._returns_logits |= not all(0 <= score <= 1 for score in scores)
        return [parse_reply(raw, self._class_names, self._returns_logits) for raw in batch]


def parse_reply(
    raw: Any, class_names: Sequence[str] | None = None, is_logit: bool = False
) -> Reply | Failure:
    """Parse a label, a ranked list of labels, or scores.

    Args:
        raw: The suspect's output for one image.
        class_names: The label of each index in a vector of scores.
        is_logit: Whether a single score in [0, 1] is a logit instead of a probability.

    Returns:
        The reply, or a `Failure` if `raw` has no supported form.
    """
    try:
        if (score := _get_binary_score(raw)) is not None:
            return _build_binary_reply(score, class_names, is_logit)
        return _parse_classes(_to_builtin(raw), class_names)
    except TypeError, ValueError, LookupError, OverflowError:
        return Failure("a reply was not a label, a list of labels or finite scores")


def parse_embedding(raw: Any) -> Embedding | Failure:
    """Parse a vector, or a matrix with one row for each token, whose rows are averaged.

    Args:
        raw: The suspect's output for one image. Leading axes of length 1 are ignored.

    Returns:
        The embedding, or a `Failure` if `raw` is not numeric, finite and within the size limit.
    """
    try:
        # As objects, because NumPy would pad every item to the length of the longest string.
        items = np.array(_to_builtin(raw), dtype=object)
        if not items.size or not set(map(type, map(_to_builtin, items.ravel()))) <= {int, float}:
            raise TypeError("expected numbers")
        values: NDArray[Any] = items.astype(np.float64)
        while values.ndim > 1 and len(values) == 1:
            values = values[0]
        with np.errstate(all="ignore"):
            return Embedding(values.mean(0) if values.ndim == 2 else values)
    except TypeError, ValueError, OverflowError, RuntimeError:
        return Failure(f"a reply was not a vector of 1 to {MAX_EMBEDDING_SIZE} finite numbers")


def _get_binary_score(raw: Any) -> float | None:
    """Return the score in `[score]` or `score`. A bare whole number is a class index."""
    value = _to_builtin(raw)
    if isinstance(value, list | tuple) and len(value) == 1:
        value = _to_builtin(value[0])
    elif isinstance(value, float) and value.is_integer():
        return None
    return value if isinstance(value, float) and math.isfinite(value) else None


def _build_binary_reply(score: float, class_names: Sequence[str] | None, is_logit: bool) -> Reply:
    probabilities = [1 - score, score]
    if is_logit or not 0 <= score <= 1:
        probabilities = np.exp(-np.logaddexp(0, [score, -score])).tolist()
    labels = class_names if class_names and len(class_names) == 2 else BINARY_LABELS
    return _rank_labels(labels, probabilities)


def _parse_classes(raw: Any, class_names: Sequence[str] | None) -> Reply:
    if isinstance(raw, Mapping) and isinstance(raw.get("label"), str | int):
        raw = [raw]
    if isinstance(raw, Mapping):
        return _rank_labels([_parse_label(label) for label in raw], list(raw.values()))
    if not isinstance(raw, list | tuple):
        return Reply((_parse_label(raw),))
    is_vector = all(type(item) is float for item in raw)
    items = raw if is_vector else [_to_builtin(item) for item in raw]
    if isinstance(items[0], Mapping) and "score" not in items[0]:
        items = _unpack_unscored_records(items)
    if isinstance(items[0], Mapping):
        items = [(item["label"], item["score"]) for item in items]
    if isinstance(items[0], list | tuple):
        return _rank_labels(
            [_parse_label(label) for label, _ in items], [score for _, score in items]
        )
    if len(items) == 2 and isinstance(items[0], str) and isinstance(items[1], float):
        return _rank_labels([_parse_label(items[0])], items[1:])
    # Integers are ranked class indices, unless one repeats, as in a one-hot vector.
    has_repeats = isinstance(items[0], int) and len(set(items)) < len(items)
    if not has_repeats and not any(isinstance(item, float) for item in items):
        return Reply(tuple(dict.fromkeys(map(_parse_label, items[:MAX_REPLY_LABELS]))))
    if len(items) == 1:
        raise ValueError("expected a finite score")
    return _rank_labels(class_names or range(len(items)), items)


def _unpack_unscored_records(records: Sequence[Any]) -> list[Any]:
    """Return (label, confidence) pairs if every record has a `confidence`, or else the labels."""
    labels = [_to_builtin(record["label"]) for record in records]
    confidences = [_to_builtin(dict(record).get("confidence")) for record in records]
    are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in confidences)
    if are_numbers and all(isinstance(label, str | int) for label in labels):
        return list(zip(labels, confidences, strict=True))
    return labels


def _rank_labels(labels: Sequence[str] | range, scores: Sequence[Any]) -> Reply:
    values = list(map(float, scores))
    if len(labels) != len(values) or any(map(math.isnan, values)) or not math.isfinite(max(values)):
        raise ValueError("expected a finite score for each label")
    order = sorted(range(len(values)), key=values.__getitem__, reverse=True)[:MAX_REPLY_LABELS]
    score_by_label: dict[str, float] = {}
    for index in order:
        if values[index] > -math.inf:
            score_by_label.setdefault(str(labels[index]), values[index])
    return Reply(tuple(score_by_label), tuple(score_by_label.values()))


def _parse_label(raw: Any) -> str:
    raw = _to_builtin(raw)
    if isinstance(raw, bool) or (isinstance(raw, float) and raw.is_integer()):
        raw = int(raw)
    if not isinstance(raw, str | int):
        raise TypeError("expected a string or an integer")
    return str(raw)[:MAX_LABEL_LENGTH].encode(errors="replace").decode()


def _to_builtin(value: Any) -> Any:
    """Convert an array or a tensor to lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
