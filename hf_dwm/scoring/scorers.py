"""Scorers: one for each type of output, all of which end in replies over classes."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from hf_dwm.scoring.label_matching import PERTURBED_QUERY_VOTES
from hf_dwm.scoring.transcript import QueryTable
from hf_dwm.suspects.outputs import MAX_REPLY_LABELS, Embedding, Reply

COSINE_SCALE = 10.0  # From cosines to the range of a classifier's logits.


class Scorer(Protocol):
    """Converts a suspect's raw outputs, without the assignment. None stands for a failure."""

    def score_outputs(
        self, outputs: Sequence[Any], queries: QueryTable, classes: Sequence[str]
    ) -> Sequence[Reply | None]: ...


class ClassifierScorer:
    """A classifier's replies are used as they are."""

    def score_outputs(
        self, outputs: Sequence[Reply | None], queries: QueryTable, classes: Sequence[str]
    ) -> Sequence[Reply | None]:
        return outputs


class CentroidScorer:
    """Scores an embedding by its cosine to class centroids, which reference images dominate."""

    def score_outputs(
        self, outputs: Sequence[Embedding | None], queries: QueryTable, classes: Sequence[str]
    ) -> Sequence[Reply | None]:
        replies: list[Reply | None] = [None] * len(outputs)
        vectors = {index: item.values for index, item in enumerate(outputs) if item is not None}
        length = len(next(iter(vectors.values()), ()))
        indices = [index for index, vector in vectors.items() if len(vector) == length]
        labels = queries.labels[indices]
        known_classes = np.unique(labels[labels >= 0])
        if len(known_classes) < 2:
            return replies
        embeddings = np.array([vectors[index] for index in indices], np.float64)
        embeddings -= embeddings.mean(0)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True).clip(1e-12)
        votes = np.where(queries.is_reference[indices], 1, PERTURBED_QUERY_VOTES)
        weights = (labels[:, None] == known_classes) * votes[:, None]
        centroids = weights.T @ embeddings
        # Each image is left out of its own centroid, or random vectors would match their class.
        products = embeddings @ centroids.T
        squared_norms = (centroids**2).sum(1) - 2 * weights * products + weights**2
        scores = COSINE_SCALE * (products - weights) / np.sqrt(squared_norms.clip(1e-6))
        for index, row in zip(indices, scores.round(6), strict=True):
            order = np.argsort(-row, kind="stable")[:MAX_REPLY_LABELS]
            names = tuple(classes[label] for label in known_classes[order])
            replies[index] = Reply(names, tuple(row[order].tolist()))
        return replies


SCORERS: dict[str, Scorer] = {"classes": ClassifierScorer(), "embedding": CentroidScorer()}
