"""Modules for the `evaluate` library. They ship with the package, and so load offline."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from hf_dwm.utils.validation import validate_arguments

if TYPE_CHECKING:
    import evaluate

MetricName = Literal[
    "imperceptibility", "ownership_test", "success_rate", "target_accuracy", "wilcoxon"
]
type Metric = evaluate.Metric


@validate_arguments
def load_metric(name: MetricName) -> Metric:
    """Load one of hf_dwm's metrics, as `evaluate.load` does.

    Args:
        name: "imperceptibility", "ownership_test", "success_rate", "target_accuracy" or "wilcoxon".

    Returns:
        The metric. Its `inputs_description` lists the arguments of `compute`.

    Raises:
        InputError: If `name` is none of those.

    Example:
        >>> metric = hf_dwm.load_metric("success_rate")
        >>> metric.compute(predictions=[2, 1], references=[0, 1], target=2)
        {'success_rate': 0.5}
    """
    import evaluate

    return evaluate.load(str(Path(__file__).with_name(f"{name}.py")))
