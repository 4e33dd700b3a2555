"""What an auditor needs to check one copy's claim, and nothing about any other copy."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_dwm.errors import reraise_as_input_error
from hf_dwm.keys.record import Copy
from hf_dwm.keys.stored_design import StoredDesign
from hf_dwm.schemes.base import ResultDetails
from hf_dwm.scoring.transcript import Transcript
from hf_dwm.serialization import v1
from hf_dwm.serialization.container import Payload, pack_container
from hf_dwm.serialization.records import require_condition, to_canonical_json
from hf_dwm.suspects.base import SuspectIdentity
from hf_dwm.utils.filesystem import write_private_file
from hf_dwm.verification.verdict import Analysis, Finding

EVIDENCE_FILE = "evidence.safetensors"


@dataclass(frozen=True, repr=False)
class Evidence:
    analysis: Analysis
    copy: Copy
    seed: bytes
    salt: bytes  # Keeps the published hash from confirming a guess at the answers.
    caveat: str | None  # Why a negative result would prove nothing.

    @cached_property
    def assignment(self) -> Any:
        return self.analysis.stored_design.draw_assignment(self.seed, self.copy)

    def compute_finding(self, alpha: float, test_count: float) -> Finding:
        return self.analysis.test_assignment(
            self.copy, self.assignment, alpha, test_count, self.caveat
        )

    def describe_result(self) -> ResultDetails:
        analysis = self.analysis
        return analysis.stored_design.design.describe_result(
            analysis.responses, self.assignment, analysis.transcript
        )

    def derive_fields(self, finding: Finding, suspect: SuspectIdentity) -> dict[str, Any]:
        """Return the fields of a `Summary` that follow from the evidence, and so can be audited."""
        stored_design, transcript = self.analysis.stored_design, self.analysis.transcript
        test = stored_design.design.describe_test()
        hashed = self.salt + to_canonical_json(suspect.model_dump()) + transcript.to_json()
        return {
            "verdict": finding.verdict,
            "reason": finding.reason,
            "p_value": finding.p_value,
            "queries": transcript.query_count,
            "answered": transcript.answered_count,
            "replies": transcript.reply_kind,
            "coverage": self.analysis.responses.coverage,
            "marked": stored_design.scheme.artifact,
            "test": test.test,
            "candidates": test.candidates,
            "marks": test.marks,
            "level": "committed" if self.copy.nonce else "owner",
            "commitment": stored_design.compute_commitment(self.seed, self.copy),
            "nonce_source": self.copy.nonce_source,
            "transcript_sha256": hashlib.sha256(hashed).hexdigest(),
        }

    def write(self, directory: Path) -> None:
        claim = {
            "copy": self.copy.model_dump(),
            "seed": self.seed.hex(),
            "salt": self.salt.hex(),
            "caveat": self.caveat,
        }
        parts = {
            "design": self.analysis.stored_design.payload,
            "claim": Payload(claim, {}),
            "transcript": self.analysis.transcript.to_payload(),
        }
        content = pack_container("evidence", Payload.from_parts(parts))
        write_private_file(directory / EVIDENCE_FILE, content)

    @classmethod
    def read(cls, directory: Path) -> Evidence:
        path = directory / EVIDENCE_FILE
        with reraise_as_input_error(
            f"Can't read {path} as evidence",
            "Ask the owner for the report's private directory, unaltered.",
        ):
            payload = v1.read_upgraded_container(path, "evidence")
            stored_design = StoredDesign.from_payload(payload.get_part("design"))
            queries = stored_design.design.queries
            transcript = Transcript.from_payload(payload.get_part("transcript"), queries)
            claim = payload.header["claim"]
            copy = Copy.model_validate(claim["copy"])
            require_condition(
                (copy.nonce is None) == (copy.nonce_source is None), "a nonce with its source"
            )
            return cls(
                Analysis.from_transcript(stored_design, transcript),
                copy,
                bytes.fromhex(claim["seed"]),
                bytes.fromhex(claim["salt"]),
                claim["caveat"],
            )
