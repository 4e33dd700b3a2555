"""Evaluating a watermark's robustness before a release."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from hf_dwm.api.options import DatasetInput, TrainingOptions
from hf_dwm.api.selection import split_options
from hf_dwm.api.training import create_training_config
from hf_dwm.errors import InputError
from hf_dwm.evaluation.results import RehearsalResult
from hf_dwm.keys.key import Key
from hf_dwm.statistics.correction import DEFAULT_ALPHA, check_alpha_reachable
from hf_dwm.utils.filesystem import check_not_inside
from hf_dwm.utils.validation import validate_arguments

MAX_DRAWS = 100


@validate_arguments
def rehearse(
    dataset: DatasetInput,
    key: Key,
    out: str | os.PathLike[str],
    *,
    attempts: str | Sequence[str] | None = None,
    draws: int = 1,
    other: DatasetInput | None = None,
    alpha: float = DEFAULT_ALPHA,
    **options: Unpack[TrainingOptions],
) -> RehearsalResult:
    """Mark with temporary draws, train a model, attack its watermark, and verify from labels.

    The key's own secret is never used, so its false-positive bound stays intact.

    Args:
        dataset: The unmarked data.
        key: A dataset or model key.
        out: A private working directory. A second call with the same options resumes from it.
        attempts: The names of removal attacks, or ["all"].
        draws: The number of temporary draws.
        other: The dataset that the attack "dilution" adds.
        alpha: The bound on the false-positive rate.
        **options: See `TrainingOptions`.

    Returns:
        A trial for each draw and attack beside a never-marked model, the distortion, and advice.

    Raises:
        InputError: If an attack is unknown, or `out` holds a rehearsal with other options.

    Example:
        >>> hf_dwm.rehearse(dataset, key, "rehearsal", attempts=["pruning"]).advice
    """
    from hf_dwm.data.sources import DatasetSelection, is_path, open_source
    from hf_dwm.evaluation.robustness import RobustnessEvaluator, select_attacks

    selection, training_options = split_options(options, key)
    config = create_training_config(training_options, key)
    attack_names = select_attacks(attempts, key.kind, other is not None)
    if not 1 <= draws <= MAX_DRAWS:
        raise InputError(f"`draws` must be from 1 to {MAX_DRAWS}, got {draws}.")
    check_alpha_reachable(alpha, key.stored_design.min_p_value)
    if is_path(dataset):
        message = f"{out} is inside the dataset. Choose another directory."
        check_not_inside(Path(out), Path(str(dataset)), message)
    source, dilution_split = open_source(dataset, selection, streaming=False), None
    if "dilution" in attack_names:
        dilution_source = open_source(other, DatasetSelection(), streaming=False)
        dilution_split = dilution_source.open_single_or_training_split()
    evaluator = RobustnessEvaluator.from_source(
        key, source, dilution_split, config, alpha, Path(out)
    )
    return evaluator.run_draws(draws, attack_names)
