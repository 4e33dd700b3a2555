"""The base of the functions that `datasets` calls with one row or batch at a time."""

import logging
import secrets
import weakref
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from datasets.formatting.formatting import LazyBatch, LazyDict

from hf_dwm.data.columns import ColumnNames, Columns, find_split_column, map_split_values
from hf_dwm.data.dataset_adapters import find_columns, iterate_tables
from hf_dwm.data.rows import Row, Split
from hf_dwm.data.splits import TRAINING_SPLIT, find_standard_split, get_training_split_name
from hf_dwm.embedding.marker import IncrementalMarker, MarkingRequest, MarkingTotals
from hf_dwm.errors import InputError
from hf_dwm.utils.compat import MapCall, find_map_call

logger = logging.getLogger(__name__)

DECODED_MESSAGE = (
    "This call decodes images, so their files are lost and `datasets` would re-encode every row. "
    "Use `hf_dwm.watermark(dataset, key)`, or first call `.decode(False)` on a stream and "
    "`.with_format(None)` otherwise."
)


class Batch(NamedTuple):
    """The argument of one call. `features` is None if `datasets` passed plain values."""

    table: pa.Table
    features: datasets.Features | None
    is_batched: bool
    has_untyped_columns: bool = False  # Columns of None alone, which `table` omits.

    @classmethod
    def from_rows(cls, rows: Any) -> Batch:
        if isinstance(rows, pa.Table):
            features = datasets.Features.from_arrow_schema(rows.schema)
            return cls(rows, features if rows.schema.metadata else None, True)
        if isinstance(rows, LazyDict):  # Reading its image would make `datasets` re-encode it.
            return cls(rows.pa_table, rows.formatter.features, isinstance(rows, LazyBatch))
        if not isinstance(rows, Mapping):
            raise InputError(DECODED_MESSAGE)
        is_batched = all(isinstance(value, list) for value in rows.values())
        columns = rows if is_batched else {name: [value] for name, value in rows.items()}
        arrays = {
            name: pa.array(cells, datasets.Image.pa_type if any(map(_is_file, cells)) else None)
            for name, cells in columns.items()
            if any(isinstance(cell, int | str | bytes) or _is_file(cell) for cell in cells)
        }
        has_files = any(_is_file(cell) for cells in columns.values() for cell in cells)
        if not has_files and any(_is_decoded(cell) for cells in columns.values() for cell in cells):
            raise InputError(DECODED_MESSAGE)
        has_untyped = any(all(cell is None for cell in cells) for cells in columns.values())
        return cls(pa.table(arrays), None, is_batched, has_untyped)

    def get_features(self) -> datasets.Features:
        return self.features or datasets.Features.from_arrow_schema(self.table.schema)


@dataclass(frozen=True)
class Run:
    """The state of one `map` or `filter`. A split that stays unchanged has no `marker`."""

    marker: IncrementalMarker | None
    columns: Columns | None = None  # None if they must be found in each batch.


class RowFunction:
    """Checks the whole input of the `Dataset.map` or `Dataset.filter` that runs this function.

    A stream, or another function that wraps this one, gives no access to the whole input. Its rows
    are checked as they arrive.
    """

    def __init__(self, request: MarkingRequest, names: ColumnNames) -> None:
        self._names = names
        self._classes = request.key.classes
        self._marker = replace(request.create_marker(), allows_own_drops=True)
        self._unchecked_marker = IncrementalMarker(self._marker, is_input_checked=False)
        self._run: Run | InputError | None = None
        self._call_id: object = None
        self._is_in_worker = False

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` calls this for its cache key, and for each process of `num_proc`."""
        record = self._marker.record
        record.refresh_record()
        if not record.is_recorded:
            self._call_id = None
        run = self._find_run(in_any_thread=True)
        record.refresh_record()
        state = vars(self) | {"_run": run, "_call_id": None, "_is_in_worker": run is not None}
        # A cached result would bypass both the record and any error.
        if not record.is_recorded or not self._is_cacheable():
            state["_salt"] = secrets.token_hex()
        return state

    def __del__(self) -> None:
        marker = vars(self).get("_unchecked_marker")
        if marker and marker.totals.counts.row_count and not marker.has_evidence:
            logger.error(
                "%s passed %d rows and marked none. Use `hf_dwm.watermark` to find the cause.",
                type(self).__name__,
                marker.totals.counts.row_count,
            )

    def _is_cacheable(self) -> bool:
        return True

    def _check_call(self, call: MapCall, totals: MarkingTotals) -> None:
        """Raise `InputError` if `call` can't make the edits that `totals` counts."""

    def _prepare_batch(self, batch: Batch) -> tuple[IncrementalMarker, Columns] | None:
        """Return what edits `batch`, or None if it stays unchanged."""
        run = self._find_run() or Run(self._unchecked_marker)
        if isinstance(run, InputError):
            raise run
        if run.marker is None:
            return None
        columns = run.columns or self._find_batch_columns(batch)
        return (run.marker, columns) if columns else None

    def _find_run(self, in_any_thread: bool = False) -> Run | InputError | None:
        if self._is_in_worker:
            return self._run
        call = find_map_call(self, in_any_thread)
        if call is None:
            return None
        call_id = (weakref.ref(call.dataset), call.dataset.format["type"], *call[1:])
        if self._call_id != call_id:
            try:
                self._run = self._start_run(call)
            except InputError as error:  # `datasets` discards errors of `__getstate__`.
                self._run = error
            self._call_id = call_id
        return self._run

    def _start_run(self, call: MapCall) -> Run:
        dataset, names = call.dataset, self._names
        if call.split_name and call.split_name != get_training_split_name(
            call.split_names, names.split
        ):
            return Run(None)
        if dataset.format["type"] not in (None, "arrow"):
            raise InputError(DECODED_MESSAGE)
        columns = find_columns(dataset, names, self._marker.editor.uses_labels)
        columns = self._resolve_labels(columns, dataset.features, is_typed=True)

        def iterate_rows() -> Iterator[Row]:
            for table in iterate_tables(dataset):
                yield from (row for _, row in columns.enumerate_rows(table) if row.data)

        split = Split(iterate_rows, size=len(dataset))
        marker = replace(self._marker, exclusion=copy(self._marker.exclusion))
        marker.exclusion.scan_rows(split, ())
        totals = marker.check_input(split)
        self._check_call(call, totals)
        marker.record.record_copy(totals)
        return Run(IncrementalMarker(marker, is_input_checked=True), columns)

    def _find_batch_columns(self, batch: Batch) -> Columns | None:
        features = batch.get_features()
        try:
            columns = Columns.find(features, self._names, self._marker.editor.uses_labels)
        except InputError:
            if batch.has_untyped_columns and self._unchecked_marker.totals.counts.row_count:
                return None  # The image or the label is missing.
            raise
        columns = self._resolve_labels(columns, features, batch.features is not None)
        if column := find_split_column(features):
            splits = map_split_values(batch.table[column].to_pylist(), features[column], None)
            selected = frozenset(
                value
                for value, name in splits.items()
                if name == (self._names.split or TRAINING_SPLIT) or not find_standard_split(name)
            )
            columns = replace(columns, split=column, split_values=selected)
        return columns

    def _resolve_labels(
        self, columns: Columns, features: datasets.Features, is_typed: bool
    ) -> Columns:
        """A stream passes class indices without their names, so those of the key are used."""
        if not self._marker.editor.uses_labels:
            return replace(columns, label=None, class_names=None)
        label_type = features.flatten()[columns.label].pa_type
        if columns.class_names or not pa.types.is_integer(label_type):
            return columns
        if all(name.isdecimal() for name in self._classes):
            values = list(map(int, self._classes))
            if is_typed or values == list(range(len(values))):
                return columns
            if values == sorted(values):
                raise InputError(
                    f"The numbers in the column {columns.label!r} could be class names or class "
                    "indices. Use `hf_dwm.watermark(dataset, key)`, which reads the features."
                )
        return replace(columns, class_names=self._classes)


def _is_file(cell: object) -> bool:
    return isinstance(cell, dict) and cell.keys() == {"bytes", "path"}


def _is_decoded(cell: object) -> bool:
    return hasattr(cell, "getpixel") or getattr(cell, "ndim", 0) > 1
