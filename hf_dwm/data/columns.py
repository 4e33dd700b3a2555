"""Finding the image, label and split columns, and reading Arrow tables of them as rows."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow as pa

from hf_dwm.data.rows import Row
from hf_dwm.data.splits import TRAINING_SPLIT, UNASSIGNED_SPLIT, extract_words, map_split_names
from hf_dwm.errors import InputError, reraise_as_input_error

LABEL_NAMES = ("label", "labels", "cls", "class", "category", "target")
LABEL_WORDS = frozenset((*LABEL_NAMES, "species", "breed", "kind", "diagnosis", "classname"))
SPLIT_NAMES = ("split", "splits", "set", "subset", "partition", "usage", "dataset", "phase")
DETECTION_NAMES = frozenset(("objects", "bbox", "bboxes", "boxes"))
UNLABELED_VALUES = ("", "-1")
LIST_TEXT = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)", re.DOTALL)


class MissingLabelsError(InputError):
    """No column or directory of the dataset is known to hold the classes."""


@dataclass(frozen=True)
class ColumnNames:
    """The columns and the split that the user named, and the columns that a key remembers."""

    image: str | None = None
    label: str | None = None
    split: str | None = None
    default_image: str | None = None
    default_label: str | None = None

    def apply_defaults(self, columns: Collection[str]) -> ColumnNames:
        """Uses each default that is one of `columns`, unless another column is named."""
        return replace(
            self,
            image=self.image or (self.default_image if self.default_image in columns else None),
            label=self.label or (self.default_label if self.default_label in columns else None),
        )


def is_image_type(arrow_type: pa.DataType) -> bool:
    """Returns whether `arrow_type` is the storage type of `datasets.Image`."""
    return pa.types.is_struct(arrow_type) and {field.name for field in arrow_type} == {
        "bytes",
        "path",
    }


def is_binary_type(arrow_type: pa.DataType) -> bool:
    """Returns whether `arrow_type` holds byte strings of any length."""
    return arrow_type in (pa.binary(), pa.large_binary())


def list_image_columns(schema: pa.Schema) -> list[str]:
    """Returns the image columns, or the binary columns if there is none."""
    return [field.name for field in schema if is_image_type(field.type)] or [
        field.name for field in schema if is_binary_type(field.type)
    ]


def select_column(
    role: str, named: str | None, candidates: Sequence[str], columns: Collection[str]
) -> str:
    """Returns the column `named`, or else the only one of `candidates`.

    Raises:
        InputError: `named` is not in `columns`, or there is not exactly one candidate.
    """
    present = ", ".join(map(repr, columns))
    if named is not None:
        if named not in columns:
            raise InputError(f"There is no column {named!r}. Name one of {present}.")
        return named
    if len(candidates) != 1:
        found = " and ".join(map(repr, candidates)) or "none"
        raise InputError(
            f"Can't tell which of {present} is the {role} column (candidates: {found}). Name it "
            f"with {role}_column or --{role}-column."
        )
    return candidates[0]


def find_label_column(
    named: str | None, columns: Collection[str], typed: Sequence[str] = ()
) -> str:
    """Returns the column that holds the classes.

    A sole remaining column is not assumed, since it may hold captions or authors.

    Args:
        named: The column that the user named.
        columns: All columns.
        typed: The columns that are declared as `ClassLabel`.

    Raises:
        MissingLabelsError: No column has the name or the type of a label column.
        InputError: Several columns have, or the data is for object detection.
    """
    standard = [name for name in columns if name.rpartition(".")[2].lower() in LABEL_NAMES]
    detection = sorted(DETECTION_NAMES.intersection(columns))
    if named is None and detection and not typed and all("." in name for name in standard):
        raise _make_multi_label_error(detection[0])
    candidates = (
        [name for name in typed if name in standard]
        or list(dict.fromkeys([*(name for name in standard if "." not in name), *typed]))
        or standard
        or [name for name in columns if LABEL_WORDS.intersection(extract_words(name))]
    )
    if named is None and not candidates:
        raise MissingLabelsError(
            f"None of the columns {', '.join(map(repr, columns))} is known to hold the classes. "
            "Name the label column with label_column or --label-column."
        )
    return select_column("label", named, candidates, columns)


def find_split_column(columns: Iterable[str]) -> str | None:
    """Returns the column whose name says that it may assign rows to splits."""
    found = {"".join(extract_words(name)): name for name in columns}
    return next((found[name] for name in SPLIT_NAMES if name in found), None)


def parse_label(value: object, column: str) -> str | None:
    """Returns the class that a cell names, or None for an empty cell, NaN and -1.

    Raises:
        InputError: The cell holds a list or a fraction.
    """
    if isinstance(value, list | dict) or (isinstance(value, str) and LIST_TEXT.fullmatch(value)):
        raise _make_multi_label_error(column)
    if isinstance(value, float):
        if math.isnan(value):
            return None
        if not value.is_integer():
            raise InputError(
                f"The column {column!r} holds {value}, which is not a class. Name the column "
                "that holds the classes with label_column or --label-column."
            )
        value = int(value)
    name = "" if value is None else str(value).strip()
    return None if name in UNLABELED_VALUES else name


def _make_multi_label_error(column: str) -> InputError:
    return InputError(
        f"The column {column!r} has several labels or boxes for each image, and only single-label "
        "classification can be marked. Add a column with one class for each image, and name it "
        "with label_column or --label-column."
    )


def embed_image_bytes(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns an image column in which every row has its bytes, as changed rows must.

    Raises:
        InputError: A file that the column names can't be read.
    """
    array = column
    if isinstance(column, pa.ChunkedArray):  # `combine_chunks` would copy even a single chunk.
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if is_binary_type(array.type) or array.field("bytes").null_count <= array.null_count:
        return array
    with reraise_as_input_error(
        "Can't read an image that the dataset names", "Restore the file, or remove its row."
    ):
        return datasets.Image().embed_storage(array).cast(array.type)


def get_file_array(images: pa.Array) -> pa.Array:
    """Returns the encoded files of a result of `embed_image_bytes`."""
    return images if is_binary_type(images.type) else images.field("bytes")


@dataclass(frozen=True)
class Columns:
    """The resolved columns of a table.

    Attributes:
        image: The image column.
        label: The label column, `column.field` for a nested one, or None.
        class_names: The names of a `ClassLabel` column.
        split: The column that assigns rows to splits, if only some rows are selected.
        split_values: The values of `split` in the selected rows.
    """

    image: str
    label: str | None = None
    class_names: tuple[str, ...] | None = None
    split: str | None = None
    split_values: frozenset[object] = frozenset()

    @classmethod
    def find(
        cls, features: Mapping[str, Any], names: ColumnNames, require_label: bool = True
    ) -> Columns:
        """Resolves the image and label columns.

        Args:
            features: The features of the table.
            names: The columns that the user named.
            require_label: Whether it is an error if no label column can be resolved.

        Raises:
            InputError: A column is missing, ambiguous or of the wrong type.
        """
        schema = datasets.Features(features).arrow_schema
        fields = dict(features) | {
            f"{name}.{field}": kind
            for name, feature in features.items()
            if isinstance(feature, dict) and not is_image_type(schema.field(name).type)
            for field, kind in feature.items()
        }
        names = names.apply_defaults(fields)
        images = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
        image = select_column("image", names.image, images or list_image_columns(schema), features)
        if not (
            is_image_type(image_type := schema.field(image).type) or is_binary_type(image_type)
        ):
            raise InputError(
                f"The column {image!r} does not hold image files. Use "
                f"`dataset.cast_column({image!r}, datasets.Image())`."
            )
        typed = [name for name, kind in fields.items() if isinstance(kind, datasets.ClassLabel)]
        try:
            label = find_label_column(names.label, fields, typed)
            if not isinstance(fields[label], datasets.ClassLabel | datasets.Value):
                raise _make_multi_label_error(label)
        except InputError:
            if require_label:
                raise
            return cls(image)
        return cls(image, label, _make_unique(fields[label].names) if label in typed else None)

    def select_split(self, column: str, splits: Mapping[object, str], name: str | None) -> Columns:
        """Selects the rows of the split `name`, if `column` assigns any row to it.

        Args:
            column: The split column.
            splits: The split of each value of `column`, from `map_split_values`.
            name: The split; None for the training split.
        """
        values = frozenset(
            value for value, split in splits.items() if split == (name or TRAINING_SPLIT)
        )
        return replace(self, split=column, split_values=values) if values else self

    def list_label_sources(self, columns: Collection[str]) -> list[str]:
        """Returns those of `columns` that `read_labels` and `read_selection` need."""
        label = self.label if self.label in columns else (self.label or "").partition(".")[0]
        return [name for name in columns if name in (label, self.split)]

    def read_selection(self, table: pa.Table) -> list[bool]:
        """Returns whether each row of `table` is in the selected split."""
        if self.split is None:
            return [True] * len(table)
        return [value in self.split_values for value in table[self.split].to_pylist()]

    def read_labels(self, table: pa.Table) -> list[str | None]:
        """Returns the class name of each row of `table`."""
        if self.label is None:
            return [None] * len(table)
        column = (table if self.label in table.column_names else table.flatten())[self.label]
        labels = [parse_label(value, self.label) for value in column.to_pylist()]
        if not self.class_names:
            return labels
        names = self.class_names
        for label in filter(None, labels):
            if not 0 <= int(label) < len(names):
                raise InputError(
                    f"The column {self.label!r} holds {label}, but declares {len(names)} classes. "
                    "Correct the label, or use -1 for an unlabeled row."
                )
        return [None if label is None else names[int(label)] for label in labels]

    def count_labels(self, tables: Iterable[pa.Table]) -> Counter[str | None]:
        """Returns the number of selected rows of each class. No image column is needed."""
        return Counter(
            label
            for table in tables
            for label, selected in zip(
                self.read_labels(table), self.read_selection(table), strict=True
            )
            if selected
        )

    def enumerate_rows(
        self, table: pa.Table, shard: str | None = None, start: int = 0
    ) -> Iterator[tuple[int, Row]]:
        """Yields each selected row with its index in `table`.

        Args:
            table: The rows.
            shard: The name of the file that holds `table`, for `Row.name`.
            start: The index in `shard` of the first row of `table`.
        """
        images = embed_image_bytes(table[self.image])
        paths = (
            [None] * len(images)
            if is_binary_type(images.type)
            else images.field("path").to_pylist()
        )
        cells = zip(
            self.read_selection(table),
            get_file_array(images).to_pylist(),
            self.read_labels(table),
            paths,
            strict=True,
        )
        for index, (selected, data, label, name) in enumerate(cells):
            if shard is not None:
                name = f"{shard}#{start + index}" + (f"/{name.lstrip('/')}" if name else "")
            if selected:
                yield index, Row(data or b"", label, name)


def map_split_values(
    values: Iterable[object], feature: object, selected: str | None
) -> dict[object, str]:
    """Maps each distinct value of a split column to a split name."""
    names = {
        value: feature.names[value]
        if isinstance(feature, datasets.ClassLabel) and isinstance(value, int) and value >= 0
        else str(UNASSIGNED_SPLIT if value in (None, "") else value).strip()
        for value in values
    }
    splits = map_split_names(names.values(), selected)
    return {value: splits[name] for value, name in names.items()}


def _make_unique(names: Sequence[str]) -> tuple[str, ...]:
    """Adds the index to repeated class names, such as the two called "crane" in ImageNet."""
    counts = Counter(names)
    return tuple(
        f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)
    )
