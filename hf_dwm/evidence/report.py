"""The result of a verification."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hf_dwm.evidence.evidence import Evidence
from hf_dwm.evidence.rendering import write_report_pages
from hf_dwm.evidence.summary import Summary
from hf_dwm.schemes.base import ResultDetails
from hf_dwm.utils.display import render_html_table
from hf_dwm.utils.filesystem import check_directories_empty, get_private_directory
from hf_dwm.verification.verdict import Finding, Verdict


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict on one suspect, for the copy that fits it best.

    Attributes:
        summary: The public fields, which `report.json` holds.
        findings: The result for each copy, best first.
        evidence: What an auditor needs. It is private.

    Example:
        >>> report = hf_dwm.verify("someone/model", key)
        >>> report.verdict, report.p_value
        >>> report.save("evidence")
    """

    summary: Summary
    findings: list[Finding]
    evidence: Evidence

    @property
    def verdict(self) -> Verdict:
        """One of "detected", "not detected" and "inconclusive"."""
        return self.summary.verdict

    @property
    def p_value(self) -> float:
        """A bound on the probability of such a result for a model independent of the key."""
        return self.summary.p_value

    @property
    def queries(self) -> int:
        """The number of queries that the verdict rests on."""
        return self.summary.queries

    @property
    def reason(self) -> str | None:
        """Why the verdict is inconclusive."""
        return self.summary.reason

    @property
    def recipient(self) -> str | None:
        """Whose copy the suspect learned from. No one is named without a detection."""
        return self.evidence.copy.recipient if self.verdict == "detected" else None

    @property
    def success_rate(self) -> float:
        """How often the suspect answered as this copy's draw predicts. It is no evidence alone."""
        return self._details.success_rate

    @property
    def decoy_rate(self) -> float:
        """The same rate for what was not drawn."""
        return self._details.decoy_rate

    @cached_property
    def _details(self) -> ResultDetails:
        return self.evidence.describe_result()

    def save(
        self, folder: str | os.PathLike[str], private: str | os.PathLike[str] | None = None
    ) -> Path:
        """Write the public report, and its private evidence.

        Args:
            folder: A new or empty directory for the public report.
            private: The same for the evidence. By default it is `folder` plus ".private".

        Returns:
            The private directory, which `audit` takes.

        Raises:
            InputError: If either directory is not empty.
        """
        public_directory = Path(folder)
        private_directory = Path(private or get_private_directory(public_directory))
        check_directories_empty(public_directory, private_directory)
        private_directory.mkdir(0o700, parents=True, exist_ok=True)
        self.evidence.write(private_directory)
        write_report_pages(self.summary, public_directory)
        write_report_pages(self.summary, private_directory, self.evidence.copy, self._details)
        return private_directory

    def push_to_hub(self, repo_id: str, *, public: bool = False) -> str:
        """Upload the public report to a dataset repository.

        Args:
            repo_id: The repository, which is created if it does not exist.
            public: Allow a public repository.

        Returns:
            The repository's URL.

        Raises:
            InputError: If the repository is public but `public` is not set, or can't be written.
        """
        from hf_dwm.hub.upload import upload_report

        return upload_report(self.summary, repo_id, public)

    def __repr__(self) -> str:
        return (
            f"Report(suspect={self.summary.suspect.name!r}, verdict={self.verdict!r}, "
            f"p_value={self.p_value:.2g}, queries={self.queries})"
        )

    def _repr_html_(self) -> str:
        fields = {
            "suspect": self.summary.suspect.name,
            "verdict": self.verdict,
            "reason": self.reason,
            "p_value": f"{self.p_value:.2g}",
            "alpha": self.summary.alpha,
            "recipient": self.recipient,
            "queries": self.queries,
        }
        return render_html_table("hf_dwm report", fields)
