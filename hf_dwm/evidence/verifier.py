"""From suspects to reports: the steps of `verify`."""

import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hf_dwm.errors import InputError
from hf_dwm.evidence.evidence import Evidence
from hf_dwm.evidence.report import Report
from hf_dwm.evidence.summary import Summary, get_library_versions
from hf_dwm.keys.key import Key
from hf_dwm.schemes.base import InputSpec
from hf_dwm.scoring.label_matching import is_matching_above_chance
from hf_dwm.scoring.transcript import Transcript
from hf_dwm.statistics.correction import DEFAULT_ALPHA, check_alpha_reachable
from hf_dwm.suspects.base import Suspect, SuspectIdentity
from hf_dwm.suspects.registry import PreprocessingOptions, resolve_suspect
from hf_dwm.utils.display import escape_control_characters
from hf_dwm.utils.filesystem import get_private_directory
from hf_dwm.verification.journal import Journal
from hf_dwm.verification.querying import QuerySession
from hf_dwm.verification.verdict import CHANCE_CAVEAT, Analysis, CopySelection

logger = logging.getLogger(__name__)

MAX_SUSPECTS = 1000
UNUSABLE_KIND = "unusable suspect"


@dataclass(frozen=True)
class VerificationOptions:
    """The keyword arguments of `hf_dwm.verify`."""

    alpha: float = DEFAULT_ALPHA
    recipient: str | None = None
    processor: Any = None
    output_type: Any = None
    labels_only: bool = False
    stop_early: bool = False
    owner: str | None = None
    artifact: str | None = None
    name_recipient: bool = False


class Verifier:
    """Tests a fixed list of suspects. Every p is corrected for the whole list."""

    def __init__(self, key: Key, suspects: Sequence[Any], options: VerificationOptions) -> None:
        if not 0 < len(suspects) <= MAX_SUSPECTS:
            raise InputError(f"There are {len(suspects)} suspects. Give 1 to {MAX_SUSPECTS}.")
        self.key, self.suspects, self.options = key, suspects, options
        self._selection = CopySelection.from_key(key, options.recipient)
        self._test_count = len(suspects) * self._selection.correction
        self._finished_journals: list[Journal] = []
        check_alpha_reachable(options.alpha, key.stored_design.min_p_value, self._test_count)

    def verify_suspect(self, suspect: Any) -> Report:
        options, stored_design = self.options, self.key.stored_design
        adapter = open_suspect(
            suspect, stored_design.input_spec, options.processor, options.output_type
        )
        journal = self._open_journal(adapter)
        session = QuerySession(adapter, stored_design.design, journal)
        has_interim = options.stop_early and stored_design.design.queries.has_interim_analysis
        for is_interim in (True, False) if has_interim else (False,):
            transcript = session.run_stage(is_interim)
            report = self._create_report(adapter.identity, transcript, session.resumed_count)
            if report.verdict == "detected" or not transcript.answered_count:
                break
        if journal and not transcript.has_too_many_failures:
            self._finished_journals.append(journal)
        return report

    def verify_or_skip_suspect(self, suspect: Any) -> Report:
        try:
            return self.verify_suspect(suspect)
        except InputError as error:
            return self.skip_suspect(suspect, error)

    def skip_suspect(self, suspect: Any, error: InputError) -> Report:
        """Return the inconclusive report of a suspect that can't be loaded or queried."""
        identity = SuspectIdentity(kind=UNUSABLE_KIND, name=describe_suspect(suspect))
        reason = str(error).rstrip(".")
        if isinstance(suspect, str | os.PathLike):  # The reason is public, and a path is not.
            for path in (Path(suspect).resolve(), os.fspath(suspect), Path(suspect)):
                reason = reason.replace(str(path), identity.name)
        reason = escape_control_characters(reason)
        logger.warning("Skipping %s: %s.", escape_control_characters(identity.name), reason)
        transcript = Transcript((None,) * len(self.key.design.queries), reason)
        return self._create_report(identity, transcript, 0)

    def delete_journals(self) -> None:
        """Call this once the reports are saved. The model behind an address can change."""
        for journal in self._finished_journals:
            journal.delete_file()

    def _open_journal(self, suspect: Suspect) -> Journal | None:
        path = self.key.path
        if not (suspect.journal_name and path and os.access(path.parent, os.W_OK)):
            return None
        run_description = [
            self.key.stored_design.digest,
            suspect.journal_name,
            self.options.output_type,
            list(map(describe_suspect, self.suspects)),
        ]
        return Journal.for_run(path, run_description)

    def _create_report(
        self, identity: SuspectIdentity, transcript: Transcript, resumed_count: int
    ) -> Report:
        key, options = self.key, self.options
        identity = identity.model_copy(update={"name": escape_control_characters(identity.name)})
        if options.labels_only:
            transcript = transcript.with_top_labels_only()
        caveat = self._selection.caveat
        if not is_matching_above_chance(transcript.replies, key.design.queries, key.classes):
            caveat = CHANCE_CAVEAT
        analysis = Analysis.from_transcript(key.stored_design, transcript)
        salt = secrets.token_bytes(32)
        results = []
        for copy in self._selection.copies:
            evidence = Evidence(analysis, copy, key.derive_seed(copy), salt, caveat)
            results.append((evidence.compute_finding(options.alpha, self._test_count), evidence))
        results.sort(key=lambda result: result[0].p_value)
        finding, evidence = results[0]
        is_named = options.name_recipient and finding.verdict == "detected"
        summary = Summary(
            **evidence.derive_fields(finding, identity),
            alpha=options.alpha,
            tests=self._test_count,
            resumed=resumed_count,
            suspect=identity,
            owner=options.owner,
            artifact=options.artifact,
            recipient=finding.copy.recipient if is_named else None,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=get_library_versions(),
        )
        return Report(summary, [finding for finding, _ in results], evidence)


def open_suspect(
    suspect: Any, input_spec: InputSpec | None, processor: Any, output_type: Any
) -> Suspect:
    """Resolve a suspect. A copy of a marked model that states no preprocessing has its parent's."""
    default = None
    if input_spec:
        from hf_dwm.models.preprocessing import ResizeNormalizeTransform  # It imports torch.

        default = ResizeNormalizeTransform(input_spec.size, input_spec.mean, input_spec.std)
    return resolve_suspect(suspect, PreprocessingOptions(processor, default, output_type))


def describe_suspect(suspect: Any) -> str:
    """Return a name without loading the suspect, and without a URL's query or a local path."""
    if identity := getattr(suspect, "identity", None):
        return str(identity.name)
    if not isinstance(suspect, str | os.PathLike):
        return str(getattr(suspect, "__name__", type(suspect).__name__))
    name = os.fspath(suspect)
    is_path = os.path.exists(name) or os.path.isabs(name)
    return Path(name).resolve().name if is_path else name.partition("?")[0]


def save_reports(reports: Sequence[Report], directory: Path) -> None:
    """Save one report in `directory`, or several in its subdirectories 1, 2 and so on."""
    for number, report in enumerate(reports, 1):
        name = str(number) if len(reports) > 1 else ""
        report.save(directory / name, get_private_directory(directory) / name)
