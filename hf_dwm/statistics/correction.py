"""The false-positive rate, and its division among all tests that an owner can choose from."""

from hf_dwm.errors import InputError

DEFAULT_ALPHA = 0.001
MAX_ALPHA = 0.05
# Stored designs depend on the next two.
INTERIM_ALPHA_FRACTION = 0.1
# An owner can choose after the draw which of a suspect's outputs to use, so each kind spends its
# own fraction of alpha. A suspect gives either ranked labels or scores, so those two have one.
REPLY_ALPHA_FRACTIONS = {"labels": 0.5, "ranked labels": 0.25, "scores": 0.25, "embeddings": 0.25}


def get_alpha_fraction(has_interim_analysis: bool, is_interim: bool) -> float:
    """Return the fraction of alpha that the interim or the final analysis spends."""
    interim_fraction = INTERIM_ALPHA_FRACTION if has_interim_analysis else 0
    return interim_fraction if is_interim else 1 - interim_fraction


def check_alpha_reachable(alpha: float, min_p_value: float, test_count: int = 1) -> None:
    """Raise unless `alpha` is valid and at least `min_p_value` times `test_count`."""
    if not 0 < alpha <= MAX_ALPHA:
        raise InputError(f"`alpha` must be in (0, {MAX_ALPHA}], got {alpha}.")
    if (floor := min(1.0, test_count * min_p_value)) > alpha:
        raise InputError(
            f"With this key and {test_count} test(s), p can't go below {floor:.2g}, so "
            f"alpha={alpha:g} is out of reach. Use a key with more possible draws."
        )
