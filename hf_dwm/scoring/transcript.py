"""The table of a design's queries, and a suspect's outputs for them."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, ConfigDict, TypeAdapter

from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import require_condition, to_canonical_json
from hf_dwm.suspects.outputs import MAX_REPLY_LABELS, Reply

MAX_FAILURE_FRACTION = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class QueryTable:
    """One row for each query, in the order of the transcript."""

    image_indices: NDArray[np.integer]  # Into the design's base images.
    perturbation_indices: NDArray[np.integer]  # Into its perturbations or views; -1 for none.
    amplitudes: NDArray[np.floating]
    labels: NDArray[np.integer]  # The base image's class index; -1 if it is unknown.
    is_reference: NDArray[np.bool_]  # Unperturbed, typical images, on which labels are matched.
    is_interim: NDArray[np.bool_]  # The queries of the interim analysis; none if there is none.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_interim_analysis(self) -> bool:
        return bool(self.is_interim.any())

    def get_stage_indices(self, is_interim: bool) -> list[int]:
        """Return the queries that the interim or the final analysis uses."""
        return list(np.flatnonzero(self.is_interim).tolist() if is_interim else range(len(self)))


def _check_reply(reply: Reply) -> Reply:
    require_condition(0 < len(reply.labels) <= MAX_REPLY_LABELS, "1 to 100 labels")
    require_condition(
        reply.scores is None or len(reply.scores) == len(reply.labels), "a score for each label"
    )
    return reply


StoredReply = Annotated[Reply, AfterValidator(_check_reply)]


class _StoredTranscript(NamedTuple):
    replies: tuple[StoredReply | None, ...]
    failure_reason: str | None
    skipped_count: int = 0


_TRANSCRIPT_SCHEMA = TypeAdapter(_StoredTranscript, config=ConfigDict(allow_inf_nan=False))


@dataclass(frozen=True, repr=False)
class Transcript:
    """A reply for each row of a `QueryTable`, or None if it failed or was not sent."""

    replies: tuple[Reply | None, ...]
    failure_reason: str | None = None  # The most common cause of a missing reply.
    skipped_count: int = 0  # The queries that an interim analysis leaves out.
    is_from_embeddings: bool = False

    @property
    def is_interim(self) -> bool:
        return self.skipped_count > 0

    @property
    def query_count(self) -> int:
        return len(self.replies) - self.skipped_count

    @property
    def answered_count(self) -> int:
        return sum(reply is not None for reply in self.replies)

    @property
    def has_too_many_failures(self) -> bool:
        return self.query_count - self.answered_count > MAX_FAILURE_FRACTION * self.query_count

    @property
    def reply_kind(self) -> str:
        if self.is_from_embeddings:
            return "embeddings"
        rankings = [reply for reply in self.replies if reply and len(reply.labels) > 1]
        if not rankings:
            return "labels"
        return "scores" if any(reply.scores for reply in rankings) else "ranked labels"

    def with_top_labels_only(self) -> Transcript:
        """Drop all but each reply's first label. Embeddings have no labels, and stay whole."""
        if self.is_from_embeddings:
            return self
        replies = tuple(reply and Reply(reply.labels[:1]) for reply in self.replies)
        return replace(self, replies=replies)

    def to_json(self) -> bytes:
        """Return the bytes that a report's `transcript_sha256` covers."""
        skipped = [self.skipped_count] if self.is_interim else []
        return to_canonical_json([self.replies, self.failure_reason, *skipped])

    def to_payload(self) -> Payload:
        header = {"is_from_embeddings": self.is_from_embeddings}
        return Payload(header, {"replies": np.frombuffer(self.to_json(), np.uint8)})

    @classmethod
    def from_payload(cls, payload: Payload, queries: QueryTable) -> Transcript:
        stored = _TRANSCRIPT_SCHEMA.validate_json(payload.tensors["replies"].tobytes())
        transcript = cls(*stored, is_from_embeddings=bool(payload.header["is_from_embeddings"]))
        require_condition(len(transcript.replies) == len(queries), "an entry for each query")
        planned = queries.get_stage_indices(transcript.is_interim)
        require_condition(
            0 < transcript.query_count == len(planned), "an analysis that the plan defines"
        )
        return transcript
