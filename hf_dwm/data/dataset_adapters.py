"""`datasets` objects: Dataset, DatasetDict and their streaming forms."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Image, IterableDataset
from PIL.Image import Image as PillowImage

from hf_dwm.data.columns import (
    ColumnNames,
    Columns,
    find_split_column,
    is_image_type,
    map_split_values,
)
from hf_dwm.data.rows import EditRow, Row, Split
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import TRAINING_SPLIT, find_standard_split, get_training_split_name
from hf_dwm.data.tables import edit_table
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.utils.compat import get_stream_format

BATCH_ROWS = 128
LABEL_BATCH_ROWS = 65_536


def with_features(dataset: Any) -> Any:
    """Returns `dataset` with known features, which a stream infers from its first rows.

    Raises:
        InputError: `dataset` is not a `Dataset` or an `IterableDataset`.
    """
    if not isinstance(dataset, Dataset | IterableDataset):
        raise InputError(
            f"A {type(dataset).__name__} is not a dataset. Give a Hub id, a path, or a Dataset, "
            "DatasetDict or IterableDataset."
        )
    if dataset.features:
        return dataset
    batch = next(dataset.with_format(None).iter(BATCH_ROWS), None)
    if batch is None:
        raise InputError("The stream has no rows. Check its source and its filters.")
    features = Dataset.from_dict(batch).features
    images = {field.name: Image() for field in features.arrow_schema if is_image_type(field.type)}
    stream = dataset.with_format(None).map(
        _detach_image_formats, batched=True, batch_size=BATCH_ROWS
    )
    return stream.cast(Features(features | images)).with_format(get_stream_format(dataset))


def iterate_tables(dataset: Any) -> Iterator[pa.Table]:
    """Yields the rows of `dataset` as Arrow tables, with no format or transform applied.

    Raises:
        InputError: A stream fails while it is read.
    """
    dataset = with_features(dataset)
    if isinstance(dataset, Dataset):
        yield from dataset.with_format("arrow").iter(BATCH_ROWS)
        return
    # In Arrow format, a stream's tables lack its feature types after `map` and for image files.
    with reraise_as_input_error("Can't read the stream", "Check its source and its functions."):
        for batch in dataset.with_format(None).decode(False).iter(BATCH_ROWS):
            yield _encode_batch(batch, dataset.features)


def _encode_batch(batch: Mapping[str, list[Any]], features: Features) -> pa.Table:
    cells = features.encode_batch(_detach_image_formats({name: batch[name] for name in features}))
    return pa.Table.from_pydict(cells, features.arrow_schema)


def _detach_image_formats(batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """`datasets` encodes a decoded JPEG as JPEG again, with loss, but its copy as PNG."""
    return {
        name: [
            cell.copy()
            if isinstance(cell, PillowImage) and not getattr(cell, "filename", "")
            else cell
            for cell in cells
        ]
        for name, cells in batch.items()
    }


def edit_dataset(dataset: Any, columns: Columns, edit_row: EditRow) -> Any:
    """Returns a dataset of the same kind, features and format, with `edit_row` applied.

    A `Dataset` is edited now, and never from the cache. A stream is edited whenever it is read.

    Args:
        dataset: A `Dataset` or an `IterableDataset`.
        columns: The result of `find_columns`.
        edit_row: Called for each selected row that has an image.
    """
    dataset = with_features(dataset)
    edit = partial(edit_table, columns=columns, edit_row=edit_row)
    options = {"batched": True, "batch_size": BATCH_ROWS}
    if isinstance(dataset, Dataset):
        edited = dataset.with_format("arrow").map(
            edit, features=dataset.features, load_from_cache_file=False, **options
        )
        settings = dict(dataset.format)
        return edited.with_format(**settings.pop("format_kwargs"), **settings)
    undecoded = dataset.with_format(None).decode(False)
    edited = undecoded.map(partial(_edit_batch, features=dataset.features, edit=edit), **options)
    # `cast` decodes the images, which `map(features=...)` would not.
    return edited.cast(dataset.features).with_format(get_stream_format(dataset))


def _edit_batch(
    batch: Mapping[str, list[Any]], features: Features, edit: Callable[[pa.Table], pa.Table]
) -> dict[str, list[Any]]:
    return dict(edit(_encode_batch(batch, features)).to_pydict())


def find_columns(dataset: Any, names: ColumnNames, require_label: bool = True) -> Columns:
    """Resolves the columns of `dataset`, and selects the rows of `names.split` by a split column.

    Raises:
        InputError: A column is missing, ambiguous or of the wrong type.
    """
    dataset = with_features(dataset)
    columns = Columns.find(dataset.features, names, require_label)
    column = find_split_column(dataset.features)
    if column is None:
        return columns
    return columns.select_split(column, _map_split_column(dataset, names.split), names.split)


def _map_split_column(dataset: Any, selected: str | None) -> dict[object, str]:
    """Returns the split of each value of the split column; for a stream, of its first batch."""
    column = find_split_column(dataset.features)
    if column is None or pa.types.is_nested(dataset.features.arrow_schema.field(column).type):
        return {}
    if isinstance(dataset, Dataset):
        tables = _iterate_columns(dataset, [column])
    else:
        tables = islice(iterate_tables(dataset), 1)
    values = {value for table in tables for value in table[column].unique().to_pylist()}
    names_splits = any(isinstance(value, str) and find_standard_split(value) for value in values)
    if (
        names_splits
        and not isinstance(dataset, Dataset)
        and dataset.split in (None, TRAINING_SPLIT)
    ):
        values.add(TRAINING_SPLIT)  # The training rows may come later.
    return map_split_values(values, dataset.features[column], selected)


def _iterate_columns(dataset: Dataset, columns: list[str]) -> Iterator[pa.Table]:
    yield from dataset.with_format("arrow", columns=columns).iter(LABEL_BATCH_ROWS)


def _iterate_rows(dataset: Any, columns: Columns) -> Iterator[Row]:
    for table in iterate_tables(dataset):
        yield from (row for _, row in columns.enumerate_rows(table))


def _count_labels(dataset: Any, columns: Columns) -> Counter[str | None] | None:
    if not isinstance(dataset, Dataset):
        return None
    sources = columns.list_label_sources(dataset.features)
    if not sources:
        return Counter({None: len(dataset)})
    return columns.count_labels(_iterate_columns(dataset, sources))


def as_split(dataset: Any, names: ColumnNames, require_label: bool = True) -> Split:
    """Returns the rows of a `Dataset` or an `IterableDataset`."""
    dataset = with_features(dataset)
    columns = find_columns(dataset, names, require_label)
    is_stream = not isinstance(dataset, Dataset)
    size = None if is_stream else len(dataset)
    if columns.split and (counts := _count_labels(dataset, columns)) is not None:
        size = counts.total()
    return Split(lambda: _iterate_rows(dataset, columns), columns.class_names, size, is_stream)


def as_split_mapping(dataset: Any, named: str | None) -> Mapping[str, Any]:
    """Returns the datasets by split. A single dataset is the split `named`, or `train`."""
    return dataset if isinstance(dataset, Mapping) else {named or TRAINING_SPLIT: dataset}


class LoadedDataset:
    """Reads a `datasets` object through the reading methods of `Layout`."""

    format_name = "datasets object"

    def __init__(self, dataset: Any, selection: DatasetSelection) -> None:
        self.selection = selection
        self._datasets = as_split_mapping(dataset, selection.split)
        self._training = selection.split or TRAINING_SPLIT

    @cached_property
    def splits(self) -> list[str]:
        """The names of the datasets, and those in the split column of the training dataset."""
        names = list(self._datasets)
        if (container := self.get_container_name(self._training)) in self._datasets:
            dataset = with_features(self._datasets[container])
            assigned = set(_map_split_column(dataset, self.selection.split).values())
            names += sorted(assigned.difference(names)) if self._training in assigned else []
        return names

    def get_container_name(self, name: str) -> str:
        """Returns the name of the dataset that holds the rows of the split `name`."""
        return next(
            (candidate for candidate in (name, self._training) if candidate in self._datasets),
            TRAINING_SPLIT,
        )

    def find_columns(self, name: str) -> Columns:
        """Returns the columns of the split `name`. Only the training split must have labels."""
        return find_columns(*self._get_arguments(name))

    def open_split(self, name: str) -> Split:
        """Returns the rows of the split `name`."""
        return as_split(*self._get_arguments(name))

    def iterate_all_rows(self) -> Iterator[Row]:
        """Yields the rows of all splits, without labels."""
        for dataset in map(with_features, self._datasets.values()):
            columns = Columns.find(dataset.features, self.selection.names, require_label=False)
            yield from _iterate_rows(dataset, Columns(columns.image))

    def count_labels(self, name: str) -> Counter[str | None] | None:
        """Returns the row count of each class of a split, or None for a stream."""
        return _count_labels(self._get_arguments(name)[0], self.find_columns(name))

    def resolve_columns(self) -> ColumnNames:
        """Returns the image and label columns of the training split."""
        columns = self.find_columns(get_training_split_name(self.splits, self.selection.split))
        return ColumnNames(columns.image, columns.label)

    def _get_arguments(self, name: str) -> tuple[Any, ColumnNames, bool]:
        dataset = self._datasets[self.get_container_name(name)]
        return dataset, replace(self.selection.names, split=name), name == self._training
