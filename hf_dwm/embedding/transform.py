"""The function for `datasets.map` and the predicate for `datasets.filter`."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from hf_dwm.data.columns import ColumnNames, Columns
from hf_dwm.data.rows import Drop, Keep, Row, RowEdit
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.tables import edit_table
from hf_dwm.embedding.dataset_writer import convert_to_triggers
from hf_dwm.embedding.marker import MarkingRequest, MarkingTotals, compute_edit
from hf_dwm.embedding.row_function import Batch, RowFunction
from hf_dwm.errors import InputError
from hf_dwm.keys.key import Key
from hf_dwm.utils.compat import MapCall, find_filtered_row
from hf_dwm.utils.validation import validate_arguments

WITHHELD_MESSAGE = (
    "This key withholds rows, which an unbatched `map` can't remove. Apply `.filter` with "
    "`hf_dwm.WatermarkFilter` first, pass `batched=True`, or use `hf_dwm.watermark`."
)
INDEX_COLUMN = "hf_dwm_row_index"


class WatermarkTransform(RowFunction):
    """A function for `datasets.map` that marks rows, and passes the others on byte for byte.

    It works row by row, batched, in Arrow format, with `num_proc`, and on streams after
    `.decode(False)`. Of a `DatasetDict` it marks only the training split. The copy is recorded in
    the key's file when the first rows are marked.

    With a model key, it converts every row to one of the fixed trigger set, label included.

    Args:
        key: A dataset key or a model key.
        recipient: Who gets this copy. Each recipient has an independent draw.
        nonce: The randomness that `Key.commit` named.
        exclude: File names or glob patterns of images that must stay untouched.
        image_column: The column that holds the images, if it is ambiguous.
        label_column: The column that holds the classes, if it is ambiguous.

    Raises:
        InputError: From `map`, if the rows are already marked, altered or unrelated to the key.

    Example:
        >>> marked = dataset.map(hf_dwm.WatermarkTransform(key, recipient="acme"))
    """

    @validate_arguments
    def __init__(
        self,
        key: Key,
        *,
        recipient: str | None = None,
        nonce: str | None = None,
        exclude: Sequence[str] | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        request = MarkingRequest(key, key.resolve_copy(recipient, nonce), exclude=exclude or ())
        names = _resolve_names(key, image_column, label_column)
        self._converter = None if key.kind == "dataset" else _TriggerConverter(request, names)
        if not self._converter:
            super().__init__(request, names)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._converter else super().__getstate__()

    def __call__(self, rows: Any) -> Any:
        batch = Batch.from_rows(rows)
        table = batch.table.append_column(INDEX_COLUMN, pa.arange(0, len(batch.table)))
        if self._converter:
            table, columns = self._converter.convert_batch(batch._replace(table=table))
        elif prepared := self._prepare_batch(batch):
            marker, columns = prepared
            edit_row = None if batch.is_batched else self._edit_without_dropping
            table = edit_table(table, columns, partial(marker, edit_row=edit_row))
        else:
            return rows if isinstance(rows, pa.Table) else {}
        indices = table[INDEX_COLUMN].to_pylist()
        table = table.drop_columns(INDEX_COLUMN)
        is_shorter = len(table) < len(batch.table)
        if isinstance(rows, pa.Table) or (is_shorter and batch.features):
            return table
        changed = [
            name
            for name in table.column_names
            if name == columns.image or not table[name].equals(batch.table[name])
        ]
        if not batch.is_batched:
            return table.select(changed).to_pylist()[0]
        kept = {name: [rows[name][i] for i in indices] for name in rows} if is_shorter else {}
        return kept | table.select(changed).to_pydict()

    def _edit_without_dropping(self, row: Row) -> RowEdit:
        edit = compute_edit(self._marker.editor, row)
        if isinstance(edit, Drop) and not self._marker.exclusion.match_patterns(row):
            raise InputError(WITHHELD_MESSAGE)
        return edit

    def _check_call(self, call: MapCall, totals: MarkingTotals) -> None:
        if totals.counts.dropped_count and not call.is_batched:
            raise InputError(WITHHELD_MESSAGE)


class WatermarkFilter(RowFunction):
    """A predicate for `datasets.filter` that removes the rows that a key withholds.

    It works row by row, batched, with `num_proc`, and on streams after `.decode(False)`. Of a
    `DatasetDict` it filters only the training split. The copy is recorded in the key's file when
    the first rows are filtered.

    Args:
        key: A dataset key that withholds rows.
        recipient: Who gets this copy. Each recipient has an independent draw.
        nonce: The randomness that `Key.commit` named.
        exclude: File names or glob patterns of images that must not be removed.
        before_transform: Confirms that a `WatermarkTransform` with the same arguments follows.
            Required if the key also changes pixels, since the filter does only part of the work.
        image_column: The column that holds the images, if it is ambiguous.
        label_column: The column that holds the classes, if it is ambiguous.

    Raises:
        InputError: If the key withholds no rows. From `filter`, if the rows are already marked or
            unrelated to the key.

    Example:
        >>> marked = dataset.filter(hf_dwm.WatermarkFilter(key, recipient="acme"))
    """

    @validate_arguments
    def __init__(
        self,
        key: Key,
        *,
        recipient: str | None = None,
        nonce: str | None = None,
        exclude: Sequence[str] | None = None,
        before_transform: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        request = MarkingRequest(key, key.resolve_copy(recipient, nonce), exclude=exclude or ())
        super().__init__(request, _resolve_names(key, image_column, label_column))
        if not self._marker.editor.can_drop:
            raise InputError(
                "This key withholds no rows, so a filter would mark nothing. Use "
                "`hf_dwm.WatermarkTransform` or `hf_dwm.watermark`."
            )
        if self._marker.editor.can_replace and not before_transform:
            raise InputError(
                "This key also changes pixels, which a filter can't do. Use `hf_dwm.watermark`, or "
                "pass `before_transform=True` and then map `hf_dwm.WatermarkTransform`."
            )

    def __call__(self, rows: Any) -> bool | list[bool]:
        undecoded_row = find_filtered_row() if isinstance(rows, dict) else None
        batch = Batch.from_rows(rows if undecoded_row is None else undecoded_row)
        mask = [True] * max(len(batch.table), 1)
        if prepared := self._prepare_batch(batch):
            marker, columns = prepared
            for index, row in columns.enumerate_rows(batch.table):
                mask[index] = not isinstance(marker(row, self._drop_row), Drop)
        return mask if batch.is_batched and undecoded_row is None else mask[0]

    def _drop_row(self, row: Row) -> RowEdit:
        return Drop() if row.data and self._marker.editor.is_dropped(row) else Keep()

    def _is_cacheable(self) -> bool:
        """`filter` computes its cache key before the dataset can be found and checked."""
        return False


class _TriggerConverter:
    """Converts batches to a model key's trigger set, and records the copy as it goes."""

    def __init__(self, request: MarkingRequest, names: ColumnNames) -> None:
        if request.exclude:
            raise InputError("`exclude` needs a dataset key. Select the rows before mapping them.")
        key = request.key
        self._trigger_set = key.scheme.create_trigger_set(
            key.design, key.draw_assignment(request.copy)
        )
        self._names = names
        self._record = request.open_record()
        self._totals = MarkingTotals()

    def __getstate__(self) -> dict[str, Any]:
        """The salt keeps the cache of `datasets` from bypassing the record."""
        return vars(self) | {"_totals": MarkingTotals(), "_salt": secrets.token_hex()}

    def convert_batch(self, batch: Batch) -> tuple[pa.Table, Columns]:
        columns = Columns.find(batch.get_features(), self._names)
        self._record.refresh_record()
        table = convert_to_triggers(
            batch.table, columns, self._trigger_set, self._record, self._totals
        )
        self._record.record_progress(self._totals)
        return table, columns


def _resolve_names(key: Key, image_column: str | None, label_column: str | None) -> ColumnNames:
    selection = DatasetSelection(image_column=image_column, label_column=label_column)
    return selection.with_defaults(key.content.dataset_options).names
