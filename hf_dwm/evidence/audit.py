"""Checking a claim as a third party."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hf_dwm.evidence.evidence import EVIDENCE_FILE, Evidence
from hf_dwm.evidence.summary import Summary
from hf_dwm.evidence.verifier import open_suspect
from hf_dwm.keys.record import normalize_text
from hf_dwm.statistics.correction import REPLY_ALPHA_FRACTIONS
from hf_dwm.suspects.base import SuspectIdentity
from hf_dwm.utils.filesystem import get_private_directory
from hf_dwm.verification.querying import QuerySession
from hf_dwm.verification.verdict import Analysis, Finding, Verdict

ProofLevel = Literal["owner", "committed"]

LEVEL_DESCRIPTIONS = {
    "owner": (
        "The report follows from its evidence. That does not show that the secret was drawn only "
        "once: that takes a published commitment and its nonce, both obtained by the auditor."
    ),
    "committed": (
        "The report follows from its evidence, and the draw from the commitment and the nonce "
        "that the auditor supplied. It holds against a dishonest owner if the commitment was "
        "published before the nonce was known, and the suspect was queried anew."
    ),
}


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found.

    Attributes:
        passed: Whether the report follows from its evidence and from the auditor's inputs.
        problems: One sentence for each contradiction.
        level: "committed" if the auditor's commitment and nonce match, and else "owner".
        checked: What that level does and does not show.
        verdict: From the auditor's own queries if there were any; else None on failure.
        p_value: The same for p.
        queried_anew: Whether the auditor queried the suspect.
        alpha: The report's bound on the false-positive rate.
        tests: The owner's own count of suspects times copies, which no audit can confirm.
    """

    passed: bool
    problems: list[str]
    level: ProofLevel
    checked: str
    verdict: Verdict | None
    p_value: float | None
    queried_anew: bool
    alpha: float
    tests: int


def audit_report(
    directory: Path, commitment: str | None, nonce: str | None, suspect: Any, processor: Any
) -> AuditResult:
    """`directory` is a report's private directory, or the public one beside it."""
    summary, private_directory = Summary.read(directory), get_private_directory(directory)
    is_public = not (directory / EVIDENCE_FILE).exists() and private_directory.exists()
    evidence = Evidence.read(private_directory if is_public else directory)
    finding = evidence.compute_finding(summary.alpha, summary.tests)
    derived = evidence.derive_fields(finding, summary.suspect)
    derived["recipient"] = summary.recipient and evidence.copy.recipient
    problems = [
        f"The report's {name} does not follow from the evidence."
        for name, value in derived.items()
        if getattr(summary, name) != value
    ]
    if commitment is not None and commitment.strip().lower() != derived["commitment"]:
        problems.append("The design, recipient or secret is not the one that was committed to.")
    if nonce is not None and normalize_text("nonce", nonce) != evidence.copy.nonce:
        problems.append("The draw was made with another nonce.")
    is_committed = bool(commitment and nonce)
    result = None if problems else finding
    if suspect is not None:
        result, identity = _query_anew(suspect, processor, summary, evidence, is_committed)
        digests = identity.weights_sha256, summary.suspect.weights_sha256
        if all(digests) and digests[0] != digests[1]:
            problems.append("The queried model has other weights than the one in the report.")
        if result.verdict != summary.verdict:
            problems.append(f"Queried anew, the suspect gives the verdict {result.verdict!r}.")
    level: ProofLevel = "committed" if is_committed and not problems else "owner"
    return AuditResult(
        passed=not problems,
        problems=problems,
        level=level,
        checked="The claim does not hold as it stands." if problems else LEVEL_DESCRIPTIONS[level],
        verdict=result.verdict if result else None,
        p_value=result.p_value if result else None,
        queried_anew=suspect is not None,
        alpha=summary.alpha,
        tests=summary.tests,
    )


def _query_anew(
    suspect: Any, processor: Any, summary: Summary, evidence: Evidence, is_committed: bool
) -> tuple[Finding, SuspectIdentity]:
    stored_design = evidence.analysis.stored_design
    # A version 1 commitment covers neither the kind of reply nor the fallback preprocessing.
    has_open_choices = is_committed and stored_design.version == 1
    adapter = open_suspect(
        suspect,
        None if has_open_choices else stored_design.input_spec,
        processor,
        "embedding" if summary.replies == "embeddings" else None,
    )
    transcript = QuerySession(adapter, stored_design.design).run_stage()
    if summary.replies == "labels":
        transcript = transcript.with_top_labels_only()
    fraction = REPLY_ALPHA_FRACTIONS[transcript.reply_kind] if has_open_choices else 1
    fresh_evidence = replace(evidence, analysis=Analysis.from_transcript(stored_design, transcript))
    finding = fresh_evidence.compute_finding(summary.alpha, summary.tests / fraction)
    return finding, adapter.identity
