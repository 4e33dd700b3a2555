"""The public form of a report: the only fields that may ever be uploaded."""

from importlib.metadata import version
from pathlib import Path
from typing import Literal

from pydantic import Field

from hf_dwm.errors import reraise_as_input_error
from hf_dwm.schemes.base import ArtifactKind, TestKind
from hf_dwm.serialization import v1
from hf_dwm.serialization.records import Record, require_condition
from hf_dwm.statistics.correction import MAX_ALPHA
from hf_dwm.suspects.base import SuspectIdentity
from hf_dwm.verification.verdict import Verdict

SUMMARY_FILE = "report.json"
MAX_SUMMARY_BYTES = 1 << 20
LIBRARIES = ("hf_dwm", "torch", "transformers", "timm", "numpy", "pillow")


class Summary(Record):
    """The fields of `report.json`. Their names are the stored format."""

    format: Literal["hf_dwm report"] = "hf_dwm report"
    version: Literal[2] = 2
    verdict: Verdict
    reason: str | None  # Of an inconclusive verdict.
    p_value: float = Field(gt=0, le=1)
    alpha: float = Field(gt=0, le=MAX_ALPHA)
    tests: int = Field(ge=1, le=10**9)  # Suspects times copies, by which p was multiplied.
    queries: int
    answered: int
    resumed: int = 0  # The answers that came from the journal of an interrupted run.
    replies: str
    coverage: float
    marked: ArtifactKind
    test: TestKind
    candidates: int | None
    marks: int
    suspect: SuspectIdentity
    owner: str | None = None  # This and the next are as the owner states them.
    artifact: str | None = None
    recipient: str | None = None  # Only if the owner chose to name it.
    level: Literal["owner", "committed"]
    commitment: str
    nonce_source: str | None
    transcript_sha256: str
    created: str
    versions: dict[str, str]

    @classmethod
    def read(cls, directory: Path) -> Summary:
        path = directory / SUMMARY_FILE
        with reraise_as_input_error(
            f"Can't read {path} as a report", "Give the directory of a saved report."
        ):
            require_condition(path.stat().st_size < MAX_SUMMARY_BYTES, "a file under 1 MiB")
            return cls.model_validate(v1.upgrade_report(path.read_text("utf-8-sig")))


def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}
