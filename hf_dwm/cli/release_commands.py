"""The commands that rehearse, mark and publish a release."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hf_dwm
from hf_dwm.cli.options import Dataset, Device, KeyFile, OutputDirectory, add_options
from hf_dwm.cli.output import CommandResult, format_table

TRIAL_COLUMNS = ("Draw", "Attack", "Verdict", "p", "Success", "Never marked", "Accuracy", "Lost")


def demo(out: OutputDirectory = Path("demo-output"), device: Device = None) -> CommandResult:
    """Mark, train and verify on handwritten digits, offline."""
    from hf_dwm.cli.demo import run_demo

    result = run_demo(out)
    models = {
        name: {
            "verdict": report.verdict,
            "p_value": report.p_value,
            "queries": report.queries,
            "accuracy": result.accuracy[name],
        }
        for name, report in result.reports.items()
    }
    rows = [
        (name, f"{model['accuracy']:.1%}", str(model["verdict"]), f"{model['p_value']:.2g}")
        for name, model in models.items()
    ]
    lines = [
        *format_table([("Model", "Accuracy", "Verdict", "p"), *rows]),
        f"Images before and after marking: {result.marked.contact_sheet}",
        f"Report: {out / 'report' / 'report.html'}",
    ]
    return CommandResult({**models, "picture": result.marked.contact_sheet}, lines)


@add_options(hf_dwm.rehearse)
def rehearse(
    dataset: Dataset,
    key: KeyFile,
    out: Annotated[
        Path | None, Option(help="A private directory to work in and resume from (beside the key).")
    ] = None,
    attempts: Annotated[
        list[str] | None, Option("--attempt", help="A removal attack, or all. Repeat for more.")
    ] = None,
    device: Device = None,
    **options: Any,
) -> CommandResult:
    """Train and attack a model on temporary draws, to measure a watermark's robustness."""
    out = out or Path(f"{key}.rehearsal")
    result = hf_dwm.rehearse(dataset, hf_dwm.Key.load(key), out, attempts=attempts, **options)
    rows = [
        (
            str(trial.draw),
            trial.attempt,
            trial.thief.verdict,
            f"{trial.thief.p_value:.2g}",
            f"{trial.thief.success_rate:.0%}",
            f"{trial.never_marked.success_rate:.0%}",
            f"{trial.thief.accuracy:.1%}",
            f"{100 * trial.accuracy_lost:.1f}",
        )
        for trial in result.trials
    ]
    distortion = "PSNR {psnr:.1f} dB, SSIM {ssim:.2f}, largest change {l_infinity:.0f}/255."
    lines = [
        *format_table([TRIAL_COLUMNS, *rows]),
        distortion.format(**result.visibility),
        *result.advice,
        f"Plot: {result.plot}",
    ]
    return CommandResult(asdict(result), lines)


@add_options(hf_dwm.mark)
def mark(dataset: Dataset, key: KeyFile, out: OutputDirectory, **options: Any) -> CommandResult:
    """Write a marked copy of a dataset, in the same layout."""
    result = hf_dwm.mark(dataset, hf_dwm.Key.load(key), out, **options)
    lines = [*result.format_lines(), f"The copy is recorded in {key}. Back that file up again."]
    return CommandResult(asdict(result), lines)


@add_options(hf_dwm.train)
def train(
    dataset: Dataset,
    out: OutputDirectory,
    key: Annotated[Path | None, Option(help="A model key, to mark the model with.")] = None,
    device: Device = None,
    **options: Any,
) -> CommandResult:
    """Train a timm classifier; with a model key, a marked one."""
    result = hf_dwm.train(dataset, out, key=hf_dwm.Key.load(key) if key else None, **options)
    accuracy = [] if result.accuracy is None else [f"Held-out accuracy: {result.accuracy:.2%}."]
    return CommandResult(asdict(result), [f"Saved the model in {result.folder}.", *accuracy])


@add_options(hf_dwm.push_to_hub)
def publish(
    directory: Annotated[Path, Argument(help="A marked dataset or model, or a public report.")],
    repo: Annotated[str, Argument(help="The Hub repository.")],
    key: Annotated[Path | None, Option(help="To check files that hf-dwm did not write.")] = None,
    **options: Any,
) -> CommandResult:
    """Upload to the Hub, to a private repository unless --public is given."""
    url = hf_dwm.push_to_hub(directory, repo, key=hf_dwm.Key.load(key) if key else None, **options)
    return CommandResult({"url": url}, [f"Published at {url}"])
