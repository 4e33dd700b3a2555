"""The result of `mark`."""

from dataclasses import dataclass
from pathlib import Path

UNCOMMITTED_MESSAGE = (
    "This copy has no committed nonce, so a third party must trust that it was drawn only once. "
    "Committing is possible only before marking: run `commit` first, for a new recipient or key."
)


@dataclass(frozen=True)
class MarkingResult:
    """What `mark` wrote. Distortion and strength are measured on the decoded output.

    Attributes:
        out: The output directory.
        rows: The number of training rows in the input.
        carriers: The number of rows whose pixels changed.
        psnr: Their mean PSNR in decibels; 100 if no pixel changed.
        largest_change: The largest change of any sample, in 8-bit levels.
        strength: The mean fraction of the perturbation that remains after clipping and encoding;
            1 if no pixel changed.
        commitment: The hash of this copy's draw.
        contact_sheet: A private image of the most visible changes.
        changed_rows: A private CSV file of every changed, withheld, skipped and missing row.
        withheld_rows: The number of rows that the output lacks.
        skipped_rows: The number of selected rows that stay unchanged, by reason.
        missing_rows: The number of rows that the key planned to use and that the input lacks.
        evidence: The fraction of the key's planned evidence that the output has.
        skipped_files: One line for each reason for which files were left out or not read as rows.
        is_committed: Whether the draw depends on a nonce that was committed to beforehand.
    """

    out: Path
    rows: int
    carriers: int
    psnr: float
    largest_change: int
    strength: float
    commitment: str
    contact_sheet: Path
    changed_rows: Path
    withheld_rows: int
    skipped_rows: dict[str, int]
    missing_rows: int
    evidence: float
    skipped_files: list[str]
    is_committed: bool

    def format_lines(self) -> list[str]:
        """Return a summary for the owner."""
        withheld = f" and withheld {self.withheld_rows:,}" if self.withheld_rows else ""
        lines = [
            f"Marked {self.carriers:,}{withheld} of {self.rows:,} training rows in {self.out}."
        ]
        if self.carriers:
            lines += [
                f"Mean PSNR {self.psnr:.1f} dB, largest change {self.largest_change}/255.",
                f"Contact sheet (private): {self.contact_sheet}",
            ]
        lines += [format_evidence(self.evidence), f"List of rows (private): {self.changed_rows}"]
        return lines if self.is_committed else [*lines, UNCOMMITTED_MESSAGE]


def format_evidence(fraction: float) -> str:
    return f"The copy has {fraction:.0%} of the evidence that the key planned."
