"""The options that say how to read a dataset where the data allows several readings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hf_dwm.data.columns import ColumnNames

STORED_OPTIONS = ("split", "label_file", "split_level", "class_level")


@dataclass(frozen=True)
class DatasetSelection:
    """Selects a part of a dataset. Each option is needed only where the data is ambiguous.

    Attributes:
        split: The name of the training split.
        image_column: The column that holds the images or their file names.
        label_column: The column that holds the classes.
        config: The configuration, of those that the dataset card declares.
        revision: The branch, tag or commit of a Hub dataset.
        label_file: The label file of an image directory, relative to that directory.
        split_level: The directory level that names the splits. 1 is the top level, and 0 says
            that no directory is a split.
        class_level: The directory level that names the classes. 1 is the top level, and -1 is
            the directory that contains each image.
        default_columns: The image and label columns to use if the data has them and no others
            are named. Set by `with_defaults`, and not a user option.
    """

    split: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    config: str | None = None
    revision: str | None = None
    label_file: str | None = None
    split_level: int | None = None
    class_level: int | None = None
    default_columns: tuple[str | None, str | None] = field(default=(None, None), repr=False)

    @property
    def names(self) -> ColumnNames:
        """The options that apply to tables."""
        return ColumnNames(self.image_column, self.label_column, self.split, *self.default_columns)

    def with_defaults(self, stored: Mapping[str, Any]) -> DatasetSelection:
        """Fills the unset options from the result of `DatasetSource.resolve_options`."""
        unset = {name: stored.get(name) for name in STORED_OPTIONS if getattr(self, name) is None}
        if self.label_file or self.class_level is not None:  # Each overrides the other.
            unset = {name: unset[name] for name in unset.keys() - {"label_file", "class_level"}}
        columns = (stored.get("image_column"), stored.get("label_column"))
        return replace(self, **unset, default_columns=columns)
