"""Marking a `datasets` object."""

import os
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hf_dwm.data.columns import Columns
from hf_dwm.data.dataset_adapters import (
    LoadedDataset,
    as_split_mapping,
    edit_dataset,
    with_features,
)
from hf_dwm.data.rows import EditRow, Row, RowEdit, compute_digest
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import get_training_split_name
from hf_dwm.embedding.exclusion import iterate_unchanged_splits
from hf_dwm.embedding.marker import IncrementalMarker, MarkingRequest, MarkingTotals, RecordClient
from hf_dwm.embedding.prefetch import EditPrefetcher
from hf_dwm.errors import InputError
from hf_dwm.schemes.base import TriggerSet


@dataclass(frozen=True)
class _FingerprintedEdit:
    """An `EditRow` that `datasets` hashes as `job_id`. It only runs in this process."""

    edit_row: EditRow
    job_id: str

    def __call__(self, row: Row) -> RowEdit:
        return self.edit_row(row)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.job_id,)


def mark_dataset(dataset: Any, selection: DatasetSelection, request: MarkingRequest) -> Any:
    """Return `dataset` with its training rows edited. A stream is checked now and edited lazily."""
    if request.key.kind != "dataset":
        raise InputError("This is a model key. Give `trigger_rows`, or create a dataset key.")
    source, name, container, rows = _open_training_rows(dataset, selection)
    split, columns = source.open_split(name), source.find_columns(name)
    marker = request.create_marker(split, iterate_unchanged_splits(source, name))
    if split.is_stream:
        totals = marker.check_input(split)
        marked = edit_dataset(rows, columns, IncrementalMarker(marker, is_input_checked=True))
    else:
        totals = MarkingTotals()
        with EditPrefetcher(marker.editor, split) as prefetcher:
            edit_row = _FingerprintedEdit(
                lambda row: marker.mark_row(row, totals, prefetcher), request.compute_job_id(marker)
            )
            marked = edit_dataset(rows, columns, edit_row)
        marker.log_evidence(totals.counts, marker.check_output(split, totals.counts))
    marker.record.record_copy(totals)
    return _replace_split(dataset, container, marked)


def append_trigger_set(
    dataset: Any, selection: DatasetSelection, request: MarkingRequest, row_count: int
) -> Any:
    """Return `dataset` plus `row_count` evenly spaced training rows, converted to triggers."""
    key, record, totals = request.key, request.open_record(), MarkingTotals()
    trigger_set = key.scheme.create_trigger_set(key.design, key.draw_assignment(request.copy))
    source, name, container, rows = _open_training_rows(dataset, selection)
    if not isinstance(rows, datasets.Dataset) or request.has_new_rows or request.exclude:
        raise InputError("`trigger_rows` can't be combined with a stream, `new_rows` or `exclude`.")
    columns = source.find_columns(name)
    for row in source.open_split(name).read():
        record.check_unmarked(row, compute_digest(row.data))
    rows = trigger_set.extend_labels(rows, columns)
    indices = np.flatnonzero(columns.read_selection(rows.with_format("arrow")[:]))
    if not 0 < row_count <= len(indices):
        raise InputError(f"`trigger_rows` must be from 1 to {len(indices)}; got {row_count}.")
    selected_rows = rows.with_format("arrow")[
        indices[np.linspace(0, len(indices) - 1, row_count).astype(int)]
    ]
    table = convert_to_triggers(selected_rows, columns, trigger_set, record, totals)
    if not totals.counts.replaced_count:
        raise InputError(f"None of the images in the column {columns.image!r} can be decoded.")
    marked = datasets.concatenate_datasets([rows, datasets.Dataset(table, rows.info)])
    record.record_copy(totals)
    return _replace_split(dataset, container, marked)


def convert_to_triggers(
    table: pa.Table,
    columns: Columns,
    trigger_set: TriggerSet,
    record: RecordClient,
    totals: MarkingTotals,
) -> pa.Table:
    """Return the converted rows of `table`, and add them to `totals`."""
    converted = trigger_set.convert_table(table, columns)
    rows = (Columns(columns.image).enumerate_rows(part) for part in (table, converted))
    for (_, before), (_, after) in zip(*rows, strict=True):
        record.check_unmarked(before, compute_digest(before.data))
        if after.data != before.data:
            totals.counts.replaced_count += 1
            totals.add_digests([compute_digest(after.data)])
    return converted


def _open_training_rows(
    dataset: Any, selection: DatasetSelection
) -> tuple[LoadedDataset, str, str, Any]:
    """Return the source, the training split's name, and the name and value of its dataset."""
    if isinstance(dataset, str | os.PathLike):
        raise InputError("`watermark` takes a loaded dataset. Use `mark` for a path or a Hub id.")
    source = LoadedDataset(dataset, selection)
    name = get_training_split_name(source.splits, selection.split)
    container = source.get_container_name(name)
    return (
        source,
        name,
        container,
        with_features(as_split_mapping(dataset, selection.split)[container]),
    )


def _replace_split(dataset: Any, name: str, rows: Any) -> Any:
    return type(dataset)({**dataset, name: rows}) if isinstance(dataset, dict) else rows
