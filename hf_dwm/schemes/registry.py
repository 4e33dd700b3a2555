"""The schemes by name. A key stores the name of its scheme."""

from collections.abc import Collection
from typing import Any

from hf_dwm.errors import InputError
from hf_dwm.schemes.backdoor.scheme import CLASS_ALIGNED, NEUTRAL
from hf_dwm.schemes.base import Scheme
from hf_dwm.schemes.filter.method import FILTER
from hf_dwm.schemes.fourier.scheme import FOURIER
from hf_dwm.schemes.holdout.method import HOLDOUT
from hf_dwm.schemes.sign_test.scheme import SignScheme

SCHEMES: dict[str, Scheme[Any, Any, Any]] = {
    "filter": SignScheme(FILTER),
    "filter+holdout": SignScheme(FILTER, HOLDOUT),
    "holdout": SignScheme(HOLDOUT),
    "neutral": NEUTRAL,
    "class-aligned": CLASS_ALIGNED,
    "fourier": FOURIER,
}
DEFAULT_MODEL_SCHEME = "fourier"
# For a value of `method`, the schemes of which the first that has all given options is selected.
ALTERNATIVES = {
    None: ("filter", "filter+holdout", "neutral"),
    "filter": ("filter", "filter+holdout"),
}


def get_scheme(name: str) -> Scheme[Any, Any, Any]:
    if name not in SCHEMES:
        raise InputError(f"This release has no scheme {name!r}. Upgrade hf_dwm.")
    return SCHEMES[name]


def select_dataset_scheme(method: str | None, option_names: Collection[str]) -> str:
    """Return the name of the scheme that `method` and the given options select."""
    methods = [name for name, scheme in SCHEMES.items() if scheme.artifact == "dataset"]
    if method is not None and method not in methods:
        raise InputError(f"There is no method {method!r}. Use one of {', '.join(methods)}.")
    return min(
        ALTERNATIVES.get(method, (str(method),)),
        key=lambda name: len(set(option_names) - SCHEMES[name].config_class.model_fields.keys()),
    )
