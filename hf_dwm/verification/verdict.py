"""The only module that combines measured responses with a copy's assignment."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hf_dwm.errors import InputError
from hf_dwm.keys.key import Key
from hf_dwm.keys.record import Copy, normalize_text
from hf_dwm.keys.stored_design import StoredDesign
from hf_dwm.schemes.base import Responses
from hf_dwm.scoring.transcript import Transcript

logger = logging.getLogger(__name__)

Verdict = Literal["detected", "not detected", "inconclusive"]

MIN_COVERAGE = 0.5
EMPTY_RECORD_CAVEAT = (
    "The key records no marked copy, so only the general copy could be tested. If the key file is "
    "older than a release, add that copy with `hf-dwm restore`."
)
CHANCE_CAVEAT = (
    "The suspect's answers on ordinary images match the key's classes no better than chance. If "
    "it returns embeddings, declare that with output_type."
)


@dataclass(frozen=True)
class Finding:
    """The result for one copy.

    Attributes:
        copy: The copy's `recipient`, `nonce_source` and `nonce`.
        verdict: "detected", "not detected" or "inconclusive".
        p_value: Corrected for all suspects, copies and analyses; 1 if inconclusive.
        reason: Why the verdict is inconclusive.
    """

    copy: Copy
    verdict: Verdict
    p_value: float
    reason: str | None = None


@dataclass(frozen=True)
class CopySelection:
    """The copies to test, and the number of copies that p is multiplied by."""

    copies: tuple[Copy, ...]
    correction: int
    caveat: str | None  # Why a negative result would prove nothing.

    @classmethod
    def from_key(cls, key: Key, recipient: str | None = None) -> CopySelection:
        """Naming a recipient does not lower the correction: it could follow a first result."""
        record = key.read_record()
        drawn = tuple(copy for copy in record.copies if not copy.awaits_nonce)
        if recipient is not None:
            copy = record.find_copy(normalize_text("recipient", recipient))
            if copy is None or copy.awaits_nonce:
                raise InputError(
                    f"The key records no marked copy for recipient={recipient!r}. See `hf-dwm "
                    "info`, and add a missing copy with `hf-dwm restore`."
                )
            return cls((copy,), len(drawn), None)
        if drawn:
            if len(drawn) < len(record.copies):
                logger.warning(
                    "%d copies await their nonce, and are not tested. If one was released, add "
                    "its nonce with `hf-dwm restore`.",
                    len(record.copies) - len(drawn),
                )
            return cls(drawn, len(drawn), None)
        if record.copies:
            raise InputError(
                "Every copy that the key records awaits its nonce. If one was released, add its "
                "nonce with `hf-dwm restore`."
            )
        return cls((Copy(),), 1, EMPTY_RECORD_CAVEAT)


def compute_verdict(
    copy: Copy,
    compute_p_value: Callable[[], float],
    alpha: float,
    correction: float,
    failure: str | None,
    caveat: str | None,
) -> Finding:
    """`failure` rules out any verdict, and `caveat` only a negative one."""
    if failure is None:
        p_value = compute_p_value()
        if not p_value > 0:
            raise RuntimeError(f"An exact test returned p={p_value}.")
        p_value = min(1.0, p_value * correction)
        if p_value <= alpha:
            return Finding(copy, "detected", p_value)
        if caveat is None:
            return Finding(copy, "not detected", p_value)
    return Finding(copy, "inconclusive", 1.0, failure or caveat)


@dataclass(frozen=True, repr=False)
class Analysis:
    """One transcript's responses, which are measured once and tested for each copy."""

    stored_design: StoredDesign
    transcript: Transcript
    responses: Responses

    @classmethod
    def from_transcript(cls, stored_design: StoredDesign, transcript: Transcript) -> Analysis:
        return cls(stored_design, transcript, stored_design.design.measure_responses(transcript))

    def test_assignment(
        self, copy: Copy, assignment: Any, alpha: float, test_count: float, caveat: str | None
    ) -> Finding:
        stored_design, transcript = self.stored_design, self.transcript
        fraction = stored_design.get_alpha_fraction(transcript.is_interim, transcript.reply_kind)
        return compute_verdict(
            copy,
            lambda: stored_design.design.compute_p_value(self.responses, assignment),
            alpha,
            test_count / fraction,
            self._get_inconclusive_reason(),
            caveat,
        )

    def _get_inconclusive_reason(self) -> str | None:
        """Stored reports hold these texts, and audits compare them."""
        transcript, coverage = self.transcript, self.responses.coverage
        if transcript.has_too_many_failures:
            return (
                f"The suspect answered only {transcript.answered_count} of "
                f"{transcript.query_count} queries: {transcript.failure_reason}."
            )
        indices = np.flatnonzero(self.stored_design.design.queries.is_reference)
        if len({reply.labels[0] for index in indices if (reply := transcript.replies[index])}) < 2:
            return "The suspect gave the same answer to all ordinary images."
        if coverage < MIN_COVERAGE:
            return (
                f"Only {coverage:.0%} of the key's classes could be matched to the suspect's "
                "labels."
            )
        return None
