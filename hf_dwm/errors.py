"""The errors that hf_dwm defines. Each message names a cause and a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_CAUSE_LENGTH = 200


class InputError(ValueError):
    """An argument, a file or a dataset that hf_dwm can't use."""


class MarkError(RuntimeError):
    """Training ended, but the model did not learn its watermark."""


@contextmanager
def reraise_as_input_error(subject: str, remedy: str) -> Iterator[None]:
    """Convert any exception from a library into one `InputError` that quotes its first line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = lines[0][:MAX_CAUSE_LENGTH].rstrip(".")
        raise InputError(f"{subject} ({cause}). {remedy}") from error


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an `ImportError` into an `InputError` that names the package extra to install."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. Install hf_dwm with its "
            f'{extra} extra: pip install ".[{extra}]" in its directory.'
        ) from error
