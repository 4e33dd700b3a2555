"""The interface and the shared logic of all dataset layouts on disk."""

import logging
import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hf_dwm.data.columns import ColumnNames
from hf_dwm.data.layouts import side_files
from hf_dwm.data.layouts.cards import CARD_NAME, INFO_NAMES, remove_stale_entries
from hf_dwm.data.layouts.index import FileIndex, SkippedFiles
from hf_dwm.data.layouts.side_files import IsDropped
from hf_dwm.data.rows import EditRow, Row, Split
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import get_training_split_name
from hf_dwm.errors import reraise_as_input_error

logger = logging.getLogger(__name__)


class Layout(ABC):
    """A dataset stored as files, which can be read as rows and copied with rows edited.

    Attributes:
        root: The dataset's directory.
        files: All files to copy, relative to `root` and sorted. The collection is kept on disk.
        skipped: The files that are not copied or not read as rows, with the reasons.
        selection: The user's options.
        config: The configuration that `files` is restricted to, if the card declares any.
        format_name: The name of the layout, for messages.
        files_per_job: The number of files in one resumable unit of work.
    """

    format_name: str
    files_per_job = 1

    def __init__(
        self, root: Path, index: FileIndex, skipped: SkippedFiles, selection: DatasetSelection
    ) -> None:
        self.root = root
        self.index = index
        self.files: Collection[Path] = index.select_files()
        self.skipped = skipped
        self.selection = selection
        self.config: str | None = None

    @property
    def names(self) -> ColumnNames:
        """The columns that the user named."""
        return self.selection.names

    @property
    @abstractmethod
    def splits(self) -> dict[str, Collection[Path]]:
        """The files that hold the rows of each split."""

    @property
    def training_split(self) -> str:
        """The name of the split whose rows `rewrite_file` edits."""
        return get_training_split_name(self.splits, self.selection.split)

    @abstractmethod
    def open_split(self, name: str) -> Split:
        """Returns the rows of the split `name`."""

    @abstractmethod
    def iterate_all_rows(self) -> Iterator[Row]:
        """Yields the rows of all splits, without resolving splits or labels."""

    @abstractmethod
    def count_labels(self, name: str) -> Counter[str | None] | None:
        """Returns the row count of each class of a split, or None if that needs a full read."""

    @abstractmethod
    def resolve_columns(self) -> ColumnNames:
        """Returns the image and label columns of the training split, where it has columns."""

    @abstractmethod
    def iterate_side_files(self) -> Iterator[Path]:
        """Yields the files that are neither rows nor tables known to hold no images."""

    @abstractmethod
    def iterate_dataset_files(self) -> Iterator[Path]:
        """Yields the files that hold rows, and the label files. Needs no options."""

    def rewrite_file(self, file: Path, target: Path, edit_row: EditRow) -> None:
        """Writes the edited copy of one file, in its own format and with its file times.

        Args:
            file: Any of `files`. A file without training rows is copied.
            target: The path to write. Nothing is written for an image file that is dropped.
            edit_row: Called once for each training row in `file`, in order.
        """
        if file in self.splits[self.training_split]:
            self._edit_file(file, target, edit_row)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / file, target)
        if target.exists():
            copy_times(self.root / file, target)

    def finish_output(
        self, output_directory: Path, copy_id: str, dropped: Collection[str] = ()
    ) -> None:
        """Updates the side files in the output, after all files have been rewritten.

        Stale checksums and every reference to a dropped row are removed. A file from which a
        reference can't be removed is deleted, added to `skipped` and logged. Calling this again
        gives the same output.

        Args:
            output_directory: The directory that corresponds to `root`.
            copy_id: A value that differs between differently marked copies.
            dropped: The `Row.name` of each dropped row.
        """
        references = self._index_dropped_rows(dropped)
        for file in self._iterate_non_row_files():
            source, target = self.root / file, output_directory / file
            if not target.exists():
                continue
            is_dropped = self._make_reference_test(file, references)
            if file == Path(CARD_NAME) or file.name in INFO_NAMES:
                shutil.copyfile(source, target)
                if dropped and file.name == CARD_NAME:
                    side_files.remove_lines(source, target, is_dropped)
                remove_stale_entries(target, bool(dropped), self.config)
            elif not self._edit_side_file(file, output_directory, references) and dropped:
                self._remove_references(file, target, is_dropped)
            if target.exists():
                copy_times(source, target)
            else:
                _remove_empty_directories(output_directory, file)

    @abstractmethod
    def _edit_file(self, file: Path, target: Path, edit_row: EditRow) -> None:
        """Writes a file that holds training rows, and creates its directory."""

    @abstractmethod
    def _iterate_non_row_files(self) -> Iterator[Path]: ...

    @abstractmethod
    def _index_dropped_rows(self, dropped: Collection[str]) -> Any:
        """Returns the `references` argument of the next two methods."""

    @abstractmethod
    def _make_reference_test(self, file: Path, references: Any) -> IsDropped:
        """Returns a function that says whether a name in `file` refers to a dropped row."""

    @abstractmethod
    def _edit_side_file(self, file: Path, output_directory: Path, references: Any) -> bool:
        """Updates a side file whose structure the layout knows, and returns whether it did."""

    def _remove_references(self, file: Path, target: Path, is_dropped: IsDropped) -> None:
        source = self.root / file
        if file.suffix.lower() == ".parquet":
            with self._report_read_errors(file):
                side_files.write_parquet_records(
                    source,
                    target,
                    lambda row: (
                        None if side_files.mentions_dropped_row(repr(row), is_dropped) else row
                    ),
                )
        elif file.suffix.lower() in side_files.LINE_SUFFIXES:
            side_files.remove_lines(source, target, is_dropped)
        elif side_files.file_mentions_dropped_row(source, is_dropped):
            target.unlink()
            self.skipped.add_file(file.as_posix(), "names a dropped row, not copied")
            logger.warning("%r names a dropped row, and is not copied.", file.as_posix())

    def _report_read_errors(self, file: Path) -> AbstractContextManager[None]:
        return reraise_as_input_error(
            f"Can't read {self.root / file}", "Repair the file, or remove it."
        )


def _remove_empty_directories(root: Path, file: Path) -> None:
    for directory in file.parents[:-1]:
        if any((root / directory).iterdir()):
            return
        (root / directory).rmdir()


def copy_times(source: Path, target: Path) -> None:
    """Gives `target` the access and modification times of `source`."""
    times = source.stat()
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
