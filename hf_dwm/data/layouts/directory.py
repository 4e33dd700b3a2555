"""Image files in directories, labeled by class directories or by label files."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hf_dwm.data.checksums import (
    is_checksum_column,
    map_checksums,
    update_cell,
    update_json,
    update_record,
)
from hf_dwm.data.columns import ColumnNames, MissingLabelsError
from hf_dwm.data.layouts import side_files
from hf_dwm.data.layouts.annotations import (
    resolve_reference,
)
from hf_dwm.data.layouts.base import Layout
from hf_dwm.data.layouts.catalog import ImageCatalog, get_directory, get_stem
from hf_dwm.data.layouts.hierarchy import (
    format_names,
    format_option,
)
from hf_dwm.data.layouts.index import (
    FileIndex,
    FileSet,
    SkippedFiles,
    decode_path,
    encode_path,
)
from hf_dwm.data.layouts.label_files import Record, read_records
from hf_dwm.data.layouts.shards import is_sidecar_table
from hf_dwm.data.layouts.side_files import IsDropped
from hf_dwm.data.rows import Drop, EditRow, Replace, Row, Split
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import (
    TRAINING_SPLIT,
)
from hf_dwm.errors import InputError


class DroppedImages(NamedTuple):
    """The relative paths of the dropped images, and their file names without the suffix."""

    names: Collection[str]
    stems: Collection[str]


class DirectoryLayout(Layout):
    """One file for each image. Splits and labels are resolved when they are first needed."""

    format_name = "image files"
    files_per_job = 1000

    def __init__(
        self, root: Path, index: FileIndex, skipped: SkippedFiles, selection: DatasetSelection
    ) -> None:
        super().__init__(root, index, skipped, selection)
        self._catalog = ImageCatalog(root, index, skipped, selection)

    @property
    def splits(self) -> dict[str, Collection[Path]]:
        return self._catalog.splits

    def open_split(self, name: str) -> Split:
        counts = self.count_labels(name)
        is_training = name == (self.selection.split or TRAINING_SPLIT)
        if is_training and not any(counts) and len(self.splits) > 1:
            raise MissingLabelsError(
                f"{self.root} has the splits {format_names(self.splits)}, but no image of "
                f"{name!r} has a label. Add a directory for each class, or a label file with the "
                "columns file_name and label. If these directories are the classes, pass "
                f"{format_option('split_level', 0)}."
            )
        classes = None
        if not self._catalog.label_files:
            labels = self.index.run_query("SELECT DISTINCT label FROM files WHERE label NOT NULL")
            classes = tuple(sorted(label for (label,) in labels))
        return Split(partial(self._iterate_rows, "split = ?", name), classes, counts.total())

    def iterate_all_rows(self) -> Iterator[Row]:
        return self._iterate_rows("kind = ?", "image")

    def count_labels(self, name: str) -> Counter[str | None]:
        self.splits[name]  # Resolves the labels.
        rows = self.index.run_query(
            "SELECT label, COUNT(*) FROM files WHERE split = ? GROUP BY label", name
        )
        return Counter(dict(rows))

    def resolve_columns(self) -> ColumnNames:
        first = next(iter(self._catalog.label_files), None)
        return ColumnNames(first.image, first.label) if first else ColumnNames()

    def iterate_dataset_files(self) -> Iterator[Path]:
        directories = self._catalog.create_hierarchy().directories
        yield from (annotation.file for annotation in self._catalog.annotation_files)
        images = self.index.select_files("image")
        yield from (image for image in images if image.parent.parts in directories)

    def iterate_side_files(self) -> Iterator[Path]:
        self.splits  # noqa: B018  Resolves which images are rows.
        return (
            file
            for file in FileSet(self.index, "split IS NULL", ())
            if file.suffix.lower() != ".parquet" or not is_sidecar_table(self.root / file)
        )

    def _iterate_rows(self, condition: str, value: str) -> Iterator[Row]:
        for key, label in self.index.run_query(
            f"SELECT path, label FROM files WHERE {condition} ORDER BY path", value
        ):
            name = decode_path(key)
            yield Row(self._read_file(name), label, name)

    def _read_file(self, name: str) -> bytes:
        try:
            with open(os.path.join(self.root, name), "rb") as file:
                return file.read()
        except OSError as error:
            raise InputError(
                f"Can't read {self.root / name} ({error.strerror}). Restore the file, or remove it."
            ) from error

    def _edit_file(self, file: Path, target: Path, edit_row: EditRow) -> None:
        name = file.as_posix()
        (label,) = self.index.run_query(
            "SELECT label FROM files WHERE path = ?", encode_path(name)
        ).fetchone()
        data = self._read_file(name)
        edit = edit_row(Row(data, label, name))
        if not isinstance(edit, Drop):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(edit.data if isinstance(edit, Replace) else data)

    def _iterate_non_row_files(self) -> Iterator[Path]:
        return iter(FileSet(self.index, "kind != 'image'", ()))

    def _index_dropped_rows(self, dropped: Collection[str]) -> DroppedImages:
        return DroppedImages(frozenset(dropped), frozenset(map(get_stem, dropped)))

    def _make_reference_test(self, file: Path, references: DroppedImages) -> IsDropped:
        def is_dropped(name: str) -> bool:
            if get_stem(name) not in references.stems:
                return False
            # An absolute path or a URL has leading components that are not in the dataset.
            parts = name.split("/")
            suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
            matches = (resolve_reference(self.index, file, suffix) for suffix in suffixes)
            return any(image in references.names for image in next(filter(None, matches), []))

        return is_dropped

    def _edit_side_file(
        self, file: Path, output_directory: Path, references: DroppedImages
    ) -> bool:
        source, target = self.root / file, output_directory / file
        annotation = next(
            (candidate for candidate in self._catalog.annotation_files if candidate.file == file),
            None,
        )
        if annotation is None:
            return self._edit_sibling_file(file, output_directory, references)
        has_checksums = any(map(is_checksum_column, annotation.columns))
        if not references.names and not has_checksums:
            return True

        def map_record(cells: Mapping[str, Any]) -> dict[str, str] | None:
            """Returns the record's changed checksums, or None if its image was dropped."""
            images = resolve_reference(self.index, file, cells.get(annotation.image))
            if any(image in references.names for image in images):
                return None
            return self._map_checksums(images, output_directory) if has_checksums else {}

        def edit_text(record: Record) -> bytes | None:
            checksums = map_record(record.cells)
            if checksums is None:
                return None
            return update_record(record.text.encode(), record.cells, checksums)

        def edit_cells(cells: dict[str, Any]) -> dict[str, Any] | None:
            checksums = map_record(cells)
            if checksums is None:
                return None
            stale = filter(is_checksum_column, cells)
            return cells | {column: update_cell(cells[column], checksums) for column in stale}

        if file.suffix.lower() == ".parquet":
            side_files.write_parquet_records(source, target, edit_cells)
        else:
            side_files.write_records(read_records(source), target, edit_text)
        return True

    def _edit_sibling_file(
        self, file: Path, output_directory: Path, references: DroppedImages
    ) -> bool:
        """Deletes a file such as `0001.txt` or `0001.png.json` if its image was dropped."""
        stem = get_stem(file.stem)
        is_json = file.suffix.lower() == ".json"
        if stem not in references.stems and not is_json:
            return False
        # The image is the one of that stem whose directories have most in common with the file's.
        distances = {
            image: len(set(get_directory(image)).symmetric_difference(file.parent.parts))
            for image in self.index.find_images(stem)
        }
        images = [
            image for image, distance in distances.items() if distance == min(distances.values())
        ]
        target = output_directory / file
        if images and all(image in references.names for image in images):
            target.unlink()
        elif is_json and (checksums := self._map_checksums(images, output_directory)):
            target.write_bytes(update_json((self.root / file).read_bytes(), checksums))
        return bool(images)

    def _map_checksums(self, images: list[str], output_directory: Path) -> dict[str, str]:
        if len(images) != 1:
            return {}
        original, changed = self._read_file(images[0]), (output_directory / images[0]).read_bytes()
        return {} if original == changed else map_checksums(original, changed)
