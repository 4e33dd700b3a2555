"""The results of a rehearsal, as data, advice and a plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_dwm.verification.verdict import Verdict

NO_ATTACK = "none"
HIGH_ACCURACY_LOSS = 0.05
MIN_INVISIBLE_PSNR = 33.0
REMEDIES = {
    "dataset": "create a key with a lower `psnr`, or with `holdout_pairs`",
    "model": "create a key with a lower `psnr`, or train longer",
}


@dataclass(frozen=True)
class ModelResult:
    """One model's verdict from labels, as in a `Report`, and its held-out accuracy."""

    verdict: Verdict
    p_value: float
    success_rate: float
    decoy_rate: float
    accuracy: float


@dataclass(frozen=True)
class Trial:
    """One attack on one draw.

    Attributes:
        draw: The draw's number, from 1.
        attempt: The attack's name, or "none".
        thief: The model that was trained with the watermark, after the attack.
        never_marked: The control, which was trained without it.
        accuracy_lost: The accuracy that the attack cost, as a fraction.
    """

    draw: int
    attempt: str
    thief: ModelResult
    never_marked: ModelResult
    accuracy_lost: float


@dataclass(frozen=True)
class RehearsalResult:
    """What `rehearse` measured.

    Attributes:
        trials: One for each draw and attack.
        visibility: The marked images' "psnr", "ssim" and "l_infinity".
        advice: What to change, in sentences.
        plot: A plot of the trials.
    """

    trials: list[Trial]
    visibility: dict[str, float]
    advice: list[str]
    plot: Path


def generate_advice(trials: Sequence[Trial], kind: str, psnr: float) -> list[str]:
    missed = [trial for trial in trials if trial.thief.verdict != "detected"]
    low_loss_attacks = dict.fromkeys(
        trial.attempt for trial in missed if trial.accuracy_lost < HIGH_ACCURACY_LOSS
    )
    high_loss_attacks = dict.fromkeys(
        trial.attempt for trial in missed if trial.attempt not in low_loss_attacks
    )
    advice = []
    if NO_ATTACK in low_loss_attacks:
        advice.append(f"The watermark was missed without any attack: {REMEDIES[kind]}.")
    elif low_loss_attacks:
        names = ", ".join(low_loss_attacks)
        advice.append(f"The watermark was removed by {names}. To resist, {REMEDIES[kind]}.")
    if high_loss_attacks:
        names = ", ".join(high_loss_attacks)
        advice.append(
            f"The watermark was removed by {names}, but at a cost to the attacker of "
            f"{100 * HIGH_ACCURACY_LOSS:.0f} percentage points of accuracy or more."
        )
    if not missed:
        advice.append("The watermark was detected in every trial.")
    if kind == "dataset" and psnr < MIN_INVISIBLE_PSNR:
        advice.append(
            f"At {psnr:.0f} dB the changes can be visible. A higher `psnr` hides the watermark "
            "better and weakens it: rehearse such a key before you use it."
        )
    return advice


def save_plot(trials: Sequence[Trial], alpha: float, psnr: float, path: Path) -> None:
    from matplotlib.figure import Figure  # It takes a second to import.

    names = list(dict.fromkeys(trial.attempt for trial in trials))
    rows = [names.index(trial.attempt) for trial in trials]
    figure = Figure((10, 1.6 + 0.3 * len(names)), 110, layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for label, color, results in (
        ("never marked", "#8a94a0", [trial.never_marked for trial in trials]),
        ("marked", "#c2410c", [trial.thief for trial in trials]),
    ):
        values = [
            (-math.log10(result.p_value), 100 * result.success_rate, 100 * result.accuracy)
            for result in results
        ]
        for axes, column in zip(panels, zip(*values, strict=True), strict=True):
            axes.scatter(column, rows, color=color, label=label)
    panels[0].axvline(-math.log10(alpha), color="black", linestyle=":", label="alpha")
    panels[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    for axes, title in zip(panels, ("-log10 p", "Success rate, %", "Accuracy, %"), strict=True):
        axes.set_xlabel(title)
        axes.grid(axis="y", alpha=0.3)
    figure.suptitle(f"Removal attacks on a watermark of {psnr:.1f} dB")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)
