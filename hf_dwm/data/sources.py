"""Opening a path, a Hub id or a `datasets` object as splits of rows, and describing the result."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hf_dwm.data.dataset_adapters import LoadedDataset
from hf_dwm.data.hub import download_as_shards, load_from_hub
from hf_dwm.data.layouts import open_layout
from hf_dwm.data.layouts.base import Layout
from hf_dwm.data.layouts.index import SkippedFiles
from hf_dwm.data.rows import Row, Split
from hf_dwm.data.selection import STORED_OPTIONS
from hf_dwm.data.selection import DatasetSelection as DatasetSelection
from hf_dwm.data.splits import TRAINING_SPLIT, get_training_split_name, list_held_out_split_names
from hf_dwm.errors import InputError
from hf_dwm.utils.progress import show_progress

SAMPLED_ROWS = 1000
MAX_LISTED_CLASSES = 10


@dataclass(frozen=True)
class DatasetDescription:
    """How a dataset is read.

    Attributes:
        format_name: The layout or the kind of object.
        row_counts: The row count of each split; None where that needs a full read.
        training_split: The split that is marked.
        image_column: The column of the images or their file names, if there is one.
        label_column: The label column; None if directories name the classes.
        class_counts: The number of training rows of each class, in class order.
        unlabeled_count: The number of training rows without a label.
        is_sampled: Whether the last two cover only the first `SAMPLED_ROWS` rows.
        skipped: The files that are not read, with the reasons.
    """

    format_name: str
    row_counts: dict[str, int | None]
    training_split: str
    image_column: str | None
    label_column: str | None
    class_counts: dict[str, int]
    unlabeled_count: int
    is_sampled: bool
    skipped: SkippedFiles

    def format_lines(self) -> list[str]:
        """Returns the description as lines of text, with control characters in names escaped."""
        splits = ", ".join(
            repr(name) + ("" if count is None else f" ({count:,} rows)")
            for name, count in self.row_counts.items()
        )
        classes = [f"{name!r} ({count:,})" for name, count in self.class_counts.items()]
        listed = classes[:MAX_LISTED_CLASSES] + ["..."] * (len(classes) > MAX_LISTED_CLASSES)
        origin = f"the column {self.label_column!r}" if self.label_column else "directory names"
        scope = f" in the first {SAMPLED_ROWS:,} rows" if self.is_sampled else ""
        lines = [
            f"Format: {self.format_name}",
            f"Splits: {splits}",
            f"Training split: {self.training_split!r}",
            f"Classes{scope}: {len(classes):,}, from {origin}: {', '.join(listed)}",
        ]
        if self.unlabeled_count:
            lines.append(f"Unlabeled training rows{scope}: {self.unlabeled_count:,}")
        return lines + self.skipped.format_lines()


@dataclass(frozen=True)
class DatasetSource:
    """The splits of an opened dataset."""

    reader: Layout | LoadedDataset

    @property
    def splits(self) -> Collection[str]:
        """The names of the splits."""
        return self.reader.splits

    @property
    def named(self) -> str | None:
        """The training split that the user named."""
        return self.reader.selection.split

    def open_split(self, name: str) -> Split:
        """Returns the split `name`."""
        return self.reader.open_split(name)

    def open_training_split(self) -> Split:
        """Returns the named split, or else `train`."""
        return self.open_split(get_training_split_name(self.splits, self.named))

    def open_held_out_split(self) -> Split | None:
        """Returns the first validation or test split that has labels, if there is one."""
        names = list_held_out_split_names(self.splits, self.named or TRAINING_SPLIT)
        return next((self.open_split(name) for name in names if self._has_labels(name)), None)

    def open_single_or_training_split(self) -> Split:
        """Returns the only split, whatever its name, or else the training split."""
        is_single = self.named is None and len(self.splits) == 1
        return self.open_split(*self.splits) if is_single else self.open_training_split()

    def open_evaluation_split(self) -> Split:
        """Returns the named split, else a labeled held-out split, else the training split."""
        held_out = None if self.named else self.open_held_out_split()
        return held_out or self.open_single_or_training_split()

    def iterate_rows(self) -> Iterator[Row]:
        """Yields the rows of the named split, or else all rows, which needs no labels."""
        rows = self.open_training_split().read() if self.named else self.reader.iterate_all_rows()
        return iter(show_progress(rows, "Searching", unit="row"))

    def resolve_options(self) -> dict[str, str | int]:
        """Returns the resolved columns and the user's layout options, for a key to store.

        `DatasetSelection.with_defaults` takes the result.
        """
        columns = self.reader.resolve_columns()
        options = {name: getattr(self.reader.selection, name) for name in STORED_OPTIONS}
        options |= {"image_column": columns.image, "label_column": columns.label}
        return {name: value for name, value in options.items() if value is not None}

    def describe_dataset(self) -> DatasetDescription:
        """Returns how the dataset is read, without decoding any image.

        Raises:
            InputError: The training split or its classes can't be resolved.
        """
        name = get_training_split_name(self.splits, self.named)
        training = self.open_split(name)
        counts, is_sampled = self._count_labels(name)
        labeled = Counter({label: count for label, count in counts.items() if label is not None})
        # The first rows of sorted data may have one class.
        classes = (
            sorted(labeled)
            if is_sampled and len(labeled) < 2
            else training.resolve_classes(labeled)
        )
        columns = self.reader.resolve_columns()
        return DatasetDescription(
            self.reader.format_name,
            {
                split: (training if split == name else self.open_split(split)).size
                for split in self.splits
            },
            name,
            columns.image,
            columns.label,
            {label: labeled[label] for label in classes},
            counts[None],
            is_sampled,
            self.reader.skipped if isinstance(self.reader, Layout) else SkippedFiles(),
        )

    def _has_labels(self, name: str) -> bool:
        if (counts := self.reader.count_labels(name)) is not None:
            return any(counts)
        return any(row.label for row in islice(self.open_split(name).read(), SAMPLED_ROWS))

    def _count_labels(self, name: str) -> tuple[Counter[str | None], bool]:
        """Returns the row count of each class, and whether it is that of a sample."""
        if (counts := self.reader.count_labels(name)) is not None:
            return counts, False
        counts = Counter(row.label for row in islice(self.open_split(name).read(), SAMPLED_ROWS))
        return counts, counts.total() == SAMPLED_ROWS


def is_path(dataset: object) -> bool:
    """Returns whether `dataset` is a path. A string that can't be a Hub id is never sent there."""
    if isinstance(dataset, str):
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", dataset)
        return not is_hub_id or os.path.exists(dataset)
    return isinstance(dataset, os.PathLike)


def open_as_layout(dataset: Any, selection: DatasetSelection) -> Layout:
    """Opens a path, or a Hub dataset as Parquet shards with its documentation files.

    Raises:
        InputError: The dataset does not exist or can't be read.
    """
    if not is_path(dataset):
        return open_layout(download_as_shards(dataset, selection), selection)
    path = Path(dataset)
    if not path.exists() and not (path.parent.is_dir() and set(path.name) & set("*?[")):
        raise InputError(f"{path} does not exist. Give a dataset's directory, shard or Hub id.")
    if selection.revision:
        raise InputError(f"revision applies to Hub ids, and {path} is a path. Omit revision.")
    return open_layout(path, selection)


def open_source(dataset: Any, selection: DatasetSelection, streaming: bool = True) -> DatasetSource:
    """Opens a dataset for reading.

    Args:
        dataset: A path, a Hub id, or a Dataset, DatasetDict or one of their streaming forms.
        selection: The user's options.
        streaming: Whether the shards of a Hub dataset are streamed instead of downloaded.

    Raises:
        InputError: The dataset does not exist or can't be read.
    """
    if is_path(dataset):
        return DatasetSource(open_as_layout(dataset, selection))
    if isinstance(dataset, str):
        dataset = load_from_hub(dataset, selection, streaming)
    return DatasetSource(LoadedDataset(dataset, selection))
