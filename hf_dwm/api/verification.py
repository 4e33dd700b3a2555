"""Verifying suspects, tracing leaked files, and auditing someone else's claim."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from hf_dwm.api.options import (
    DatasetInput,
    DatasetOptions,
    ModelInput,
    Processor,
    ReportOptions,
    VerifyOptions,
)
from hf_dwm.api.selection import split_options
from hf_dwm.errors import InputError
from hf_dwm.evidence.audit import AuditResult, audit_report
from hf_dwm.evidence.report import Report
from hf_dwm.evidence.verifier import VerificationOptions, Verifier, save_reports
from hf_dwm.hub.scan import ScanResult, SearchFilter, run_scan
from hf_dwm.keys.key import Key
from hf_dwm.statistics.correction import DEFAULT_ALPHA
from hf_dwm.suspects.registry import check_suspect
from hf_dwm.utils.distributed import is_main_process
from hf_dwm.utils.filesystem import (
    check_directories_empty,
    check_directories_writable,
    get_private_directory,
)
from hf_dwm.utils.validation import validate_arguments
from hf_dwm.verification.tracing import TraceResult, trace_rows


@overload
def verify(  # type: ignore[overload-overlap]
    suspect: list[Any] | tuple[Any, ...], key: Key, **options: Unpack[VerifyOptions]
) -> list[Report]: ...
@overload
def verify(suspect: object, key: Key, **options: Unpack[VerifyOptions]) -> Report: ...
@validate_arguments
def verify(
    suspect: ModelInput, key: Key, **options: Unpack[VerifyOptions]
) -> Report | list[Report]:
    """Query a suspect, or each of a list, and give the verdict of the exact test.

    p is corrected for the number of suspects and of copies, so give all suspects in one call.

    Args:
        suspect: A Hub id, a directory, an ONNX file, a URL, an `Endpoint`, "module:function", a
            pipeline, a torch module, or a function from a list of PIL images to a reply for each.
        key: The key that marked the dataset or the model.
        **options: See `VerifyOptions`.

    Returns:
        A report, or one for each suspect of a list. In a list of several, a suspect that can't be
        loaded or queried is "inconclusive", with the cause as its reason.

    Raises:
        InputError: If a path or URL is wrong, `alpha` is out of the key's reach, or a single
            suspect is unusable.

    Example:
        >>> report = hf_dwm.verify("someone/model", key, report="evidence")
        >>> report.verdict, report.p_value
    """
    is_list = isinstance(suspect, list | tuple)
    suspects = list(suspect) if is_list else [suspect]
    keywords: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    report_directory = Path(keywords.pop("report")) if "report" in keywords else None
    verifier = Verifier(key, suspects, VerificationOptions(**keywords))
    if report_directory:
        directories = report_directory, get_private_directory(report_directory)
        check_directories_empty(*directories)
        check_directories_writable(*directories)
    for item in suspects:
        check_suspect(item)
    verify_one = verifier.verify_or_skip_suspect if len(suspects) > 1 else verifier.verify_suspect
    reports = list(map(verify_one, suspects))
    if report_directory and is_main_process():
        save_reports(reports, report_directory)
    verifier.delete_journals()
    return reports if is_list else reports[0]


@validate_arguments
def scan(
    key: Key,
    out: str | os.PathLike[str],
    models: Sequence[str] = (),
    *,
    task: str | None = None,
    author: str | None = None,
    base_model: str | None = None,
    trained_on: str | None = None,
    match_classes: bool = False,
    limit: int = 100,
    max_gigabytes: float = 4.0,
    **options: Unpack[ReportOptions],
) -> ScanResult:
    """Verify many Hub models, with p corrected for their number.

    The list is fixed and saved before any query. Running the same call again resumes. Each model
    that the scan downloads is deleted from the cache after its test.

    Args:
        key: The key that marked the dataset or the model.
        out: A directory for the table and the reports. Private evidence goes beside it.
        models: Hub ids to test, in addition to any that the search options find.
        task: Search for models with this pipeline tag.
        author: Search for models of this user or organization.
        base_model: Search for models that name this base model.
        trained_on: Search for models that name this dataset.
        match_classes: Keep only search results with at least half of the key's class names.
        limit: The largest number of search results, most downloaded first.
        max_gigabytes: Report a model with larger weights as inconclusive.
        **options: See `ReportOptions`.

    Returns:
        A summary for each model. An unusable model is "inconclusive", with its reason.

    Raises:
        InputError: If no model is found, or `out` holds a scan with other arguments.

    Example:
        >>> result = hf_dwm.scan(key, "scan", base_model="microsoft/resnet-50", limit=20)
        >>> [summary.suspect.name for summary in result.detected]
    """
    keywords: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    search = SearchFilter(task, author, base_model, trained_on, match_classes, limit)
    return run_scan(key, Path(out), models, search, max_gigabytes, VerificationOptions(**keywords))


@validate_arguments
def trace(
    dataset: DatasetInput,
    key: Key,
    *,
    alpha: float = DEFAULT_ALPHA,
    **options: Unpack[DatasetOptions],
) -> TraceResult:
    """Say whose copy leaked files are, also after resizing and recompression.

    Args:
        dataset: The leaked files. Without `split`, all splits are searched.
        key: The dataset key that marked the copies.
        alpha: The bound on the false-positive rate.
        **options: See `DatasetOptions`.

    Returns:
        The verdict for the copy that fits best, and a finding for each copy.

    Raises:
        InputError: If the dataset is unreadable, or `key` is a model key.

    Example:
        >>> hf_dwm.trace("leaked-files", key).recipient
    """
    from hf_dwm.data.sources import open_source

    if key.kind != "dataset":
        raise InputError("This is a model key. Only a dataset key can trace files.")
    # A leak may have another layout than the original, so only the key's image column applies.
    stored_options = {"image_column": key.content.dataset_options.get("image_column")}
    selection = split_options(options)[0].with_defaults(stored_options)
    return trace_rows(open_source(dataset, selection).iterate_rows(), key, alpha)


@validate_arguments
def audit(
    folder: str | os.PathLike[str],
    *,
    commitment: str | None = None,
    nonce: str | None = None,
    suspect: ModelInput | None = None,
    processor: Processor | None = None,
) -> AuditResult:
    """Replay a saved report's draw and test, without the key.

    Args:
        folder: The report's private directory, or the public one beside it.
        commitment: The hash, taken from where it was published and not from the report.
        nonce: The nonce, taken from its source.
        suspect: A suspect to query anew, so that the verdict is the auditor's own.
        processor: That suspect's preprocessing, if it states none.

    Returns:
        Whether the claim holds, and at which level of proof.

    Raises:
        InputError: If the report or its evidence is unreadable.

    Example:
        >>> hf_dwm.audit("evidence.private", suspect="someone/model").passed
    """
    return audit_report(Path(folder), commitment, nonce, suspect, processor)
