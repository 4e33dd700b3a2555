"""The commands that make and check a claim."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import hf_dwm
from hf_dwm.cli.options import Dataset, Device, KeyFile, TokenEnv, add_options
from hf_dwm.cli.output import CommandResult, format_table
from hf_dwm.errors import InputError
from hf_dwm.evidence.summary import Summary
from hf_dwm.suspects.registry import is_address
from hf_dwm.utils.filesystem import get_private_directory

FAIL_ON_STATUS = 1

FailOn = Annotated[
    Literal["detected", "not detected", "inconclusive"] | None,
    Option(help="Exit with status 1 if any suspect gets this verdict."),
]


@add_options(hf_dwm.verify)
def verify(
    suspects: Annotated[
        list[str],
        Argument(help="Hub ids, directories, ONNX files, URLs, endpoint:NAME or module:function."),
    ],
    key: KeyFile,
    token_env: TokenEnv = None,
    concurrency: Annotated[int | None, Option(help="Requests to an endpoint at once (8).")] = None,
    rate: Annotated[float | None, Option(help="Requests to an endpoint a second (100).")] = None,
    timeout: Annotated[float | None, Option(help="Seconds to wait for a reply (60).")] = None,
    fail_on: FailOn = None,
    device: Device = None,
    **options: Any,
) -> CommandResult:
    """Query suspects, and give the verdict of the exact test."""
    limits = {"concurrency": concurrency, "rate": rate, "timeout": timeout}
    resolved = _create_endpoints(suspects, token_env, limits)
    reports = hf_dwm.verify(resolved, hf_dwm.Key.load(key), **options)
    fields, lines, exit_status = _describe_results(
        [(report.summary, report.recipient) for report in reports], fail_on
    )
    if directory := options["report"]:
        private_directory = get_private_directory(Path(directory))
        lines.append(f"Report: {directory}. Its private evidence: {private_directory}")
    return CommandResult(fields["suspects"][0] if len(reports) == 1 else fields, lines, exit_status)


@add_options(hf_dwm.scan)
def scan(
    key: KeyFile,
    out: Annotated[Path, Option(help="A directory for the reports, to write to or resume from.")],
    models: Annotated[list[str] | None, Argument(help="Hub ids to test.")] = None,
    fail_on: FailOn = None,
    device: Device = None,
    **options: Any,
) -> CommandResult:
    """Verify a list of Hub models, or those that a search finds."""
    result = hf_dwm.scan(hf_dwm.Key.load(key), out, models or (), **options)
    described = _describe_results([(item, item.recipient) for item in result.summaries], fail_on)
    return described._replace(lines=[*described.lines, f"Report: {result.report}"])


@add_options(hf_dwm.trace)
def trace(dataset: Dataset, key: KeyFile, **options: Any) -> CommandResult:
    """Say whose copy a set of leaked files is."""
    result = hf_dwm.trace(dataset, hf_dwm.Key.load(key), **options)
    rows = [
        (finding.copy.recipient or "(general copy)", finding.verdict, f"{finding.p_value:.2g}")
        for finding in result.findings
    ]
    fields = {name: value for name, value in vars(result).items() if name != "findings"}
    headline = result.reason or f"{result.carriers_found} of the key's rows were recognized."
    return CommandResult(fields, [headline, *format_table([("Recipient", "Verdict", "p"), *rows])])


@add_options(hf_dwm.audit)
def audit(
    directory: Annotated[Path, Argument(help="A report's private directory.")],
    token_env: TokenEnv = None,
    device: Device = None,
    **options: Any,
) -> CommandResult:
    """Check a claim as a third party, without the key."""
    if options["suspect"]:
        (options["suspect"],) = _create_endpoints([options["suspect"]], token_env, {})
    result = hf_dwm.audit(directory, **options)
    lines = [f"The audit {'passed' if result.passed else 'FAILED'}.", *result.problems]
    if result.passed:
        source = "new queries" if result.queried_anew else "the owner's transcript"
        lines += [
            f"From {source}: {result.verdict}, p = {result.p_value:.2g}.",
            f"That is at alpha {result.alpha:g}, and for the {result.tests} test(s) that the "
            "owner declares.",
            f"Level of proof: {result.level}. {result.checked}",
        ]
    return CommandResult(asdict(result), lines)


def _describe_results(
    results: Sequence[tuple[Summary, str | None]], fail_on: str | None
) -> CommandResult:
    """`results` has each suspect's summary, and the recipient to name."""
    rows = [
        (
            summary.suspect.name,
            summary.verdict,
            f"{summary.p_value:.2g}",
            str(summary.queries),
            summary.reason or (f"the copy for {recipient}" if recipient else ""),
        )
        for summary, recipient in results
    ]
    return CommandResult(
        {"suspects": [summary.model_dump() | {"recipient": name} for summary, name in results]},
        format_table([("Suspect", "Verdict", "p", "Queries", ""), *rows]),
        FAIL_ON_STATUS if any(summary.verdict == fail_on for summary, _ in results) else 0,
    )


def _create_endpoints(
    suspects: list[str], token_env: str | None, limits: dict[str, Any]
) -> list[Any]:
    options = {name: value for name, value in limits.items() if value is not None}
    if token_env is not None:
        if sum(map(is_address, suspects)) != 1:
            raise InputError("A token is for one endpoint. Give --token-env with exactly one.")
        if not os.environ.get(token_env):
            raise InputError(
                "The variable that --token-env names is not set. Give its name, not the token."
            )
        options["token"] = os.environ[token_env].strip()
    return [hf_dwm.Endpoint(name, **options) if is_address(name) else name for name in suspects]
