"""Identifying the copy that a set of leaked files comes from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from hf_dwm.data.rows import Row
from hf_dwm.keys.key import Key
from hf_dwm.statistics.correction import check_alpha_reachable
from hf_dwm.verification.verdict import CopySelection, Finding, Verdict, compute_verdict


@dataclass(frozen=True)
class TraceResult:
    """What `trace` found.

    Attributes:
        verdict: "detected", "not detected" or "inconclusive", for the copy that fits best.
        p_value: That copy's, corrected for the number of copies.
        recipient: Who got that copy. No one is named without a detection.
        reason: Why the verdict is inconclusive.
        carriers_found: The number of the key's rows that were recognized among the files.
        findings: The result for each copy, best first.
    """

    verdict: Verdict
    p_value: float
    recipient: str | None
    reason: str | None
    carriers_found: int
    findings: list[Finding]


def trace_rows(rows: Iterable[Row], key: Key, alpha: float) -> TraceResult:
    selection = CopySelection.from_key(key)
    check_alpha_reachable(alpha, key.design.min_p_value, selection.correction)
    responses = key.scheme.trace_rows(key.design, key.state, rows)
    failure = None if responses.match_count else "None of the key's carriers is among the files."
    findings = [
        compute_verdict(
            copy,
            partial(responses.compute_p_value, key.draw_assignment(copy)),
            alpha,
            selection.correction,
            failure,
            selection.caveat,
        )
        for copy in selection.copies
    ]
    findings.sort(key=lambda finding: finding.p_value)
    best = findings[0]
    recipient = best.copy.recipient if best.verdict == "detected" else None
    return TraceResult(
        best.verdict, best.p_value, recipient, best.reason, responses.match_count, findings
    )
