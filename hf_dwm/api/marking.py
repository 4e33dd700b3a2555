"""Marking datasets."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from hf_dwm.api.options import DatasetOptions, LoadedDataset
from hf_dwm.api.selection import split_options
from hf_dwm.embedding.marker import MarkingRequest
from hf_dwm.embedding.results import MarkingResult
from hf_dwm.keys.key import Key
from hf_dwm.utils.validation import validate_arguments


@validate_arguments
def watermark(
    dataset: LoadedDataset,
    key: Key,
    *,
    recipient: str | None = None,
    nonce: str | None = None,
    new_rows: bool = False,
    exclude: Sequence[str] | None = None,
    trigger_rows: int | None = None,
    **options: Unpack[DatasetOptions],
) -> LoadedDataset:
    """Return the same kind of dataset, with its training split marked.

    Args:
        dataset: A Dataset, a DatasetDict or one of their streaming forms.
        key: A dataset key, or a model key together with `trigger_rows`.
        recipient: Who gets this copy. Each recipient has an independent draw.
        nonce: The randomness that `Key.commit` named.
        new_rows: The dataset has rows that were added after the key was created.
        exclude: File names or glob patterns of images that must stay untouched.
        trigger_rows: With a model key, the number of rows to append as a fixed trigger set.
        **options: See `DatasetOptions`.

    Returns:
        The marked dataset, without any withheld rows. A stream is checked now, and marked whenever
        it is read. The copy is recorded in the key's file.

    Raises:
        InputError: If the dataset is already marked, or too little of it could be marked.

    Example:
        >>> marked = hf_dwm.watermark(dataset, key, recipient="acme")
    """
    from hf_dwm.embedding.dataset_writer import append_trigger_set, mark_dataset

    selection, _ = split_options(options, key)
    request = MarkingRequest(key, key.resolve_copy(recipient, nonce), new_rows, exclude or ())
    if trigger_rows is not None:
        return append_trigger_set(dataset, selection, request, trigger_rows)
    return mark_dataset(dataset, selection, request)


@validate_arguments
def mark(
    dataset: str | os.PathLike[str],
    key: Key,
    out: str | os.PathLike[str],
    *,
    recipient: str | None = None,
    nonce: str | None = None,
    new_rows: bool = False,
    exclude: Sequence[str] | None = None,
    **options: Unpack[DatasetOptions],
) -> MarkingResult:
    """Write a marked copy of a dataset's files, in their layout. Running it again resumes.

    Args:
        dataset: A path or a Hub id.
        key: A dataset key.
        out: A new or empty directory. Private files go beside it, in `out` plus ".private".
        recipient: Who gets this copy. Each recipient has an independent draw.
        nonce: The randomness that `Key.commit` named.
        new_rows: The dataset has rows that were added after the key was created.
        exclude: File names or glob patterns of images that must stay untouched.
        **options: See `DatasetOptions`.

    Returns:
        What was written. The copy is recorded in the key's file.

    Raises:
        InputError: If the dataset is already marked, too little of it could be marked, or `out`
            is in use or overlaps the input.

    Example:
        >>> result = hf_dwm.mark("photos", key, "photos-marked", exclude=["portraits/*"])
        >>> result.psnr, result.evidence
    """
    from hf_dwm.embedding.file_writer import mark_files

    selection, _ = split_options(options, key)
    request = MarkingRequest(key, key.resolve_copy(recipient, nonce), new_rows, exclude or ())
    return mark_files(dataset, selection, request, Path(out).resolve())
