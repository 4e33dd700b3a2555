"""Resolving the split and the label of each file in an image directory."""

import os
import posixpath
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hf_dwm.data.checksums import (
    is_checksum_column,
)
from hf_dwm.data.columns import MissingLabelsError
from hf_dwm.data.images import UNSUPPORTED_SUFFIXES
from hf_dwm.data.layouts.annotations import (
    AnnotationFile,
    get_declared_split,
    inspect_annotation_file,
    iterate_candidate_files,
    resolve_reference,
)
from hf_dwm.data.layouts.hierarchy import (
    Directory,
    Hierarchy,
    find_illustration_directories,
    format_names,
    format_option,
    is_class_name,
)
from hf_dwm.data.layouts.index import (
    FileIndex,
    FileSet,
    SkippedFiles,
    encode_path,
    get_file_kind,
)
from hf_dwm.data.layouts.label_files import METADATA_NAMES, parse_text_label, read_records
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import (
    HELD_OUT_SPLITS,
    SPLITS_BY_KEYWORD,
    TRAINING_SPLIT,
    UNASSIGNED_SPLIT,
    extract_words,
    find_standard_split,
    map_split_names,
)
from hf_dwm.errors import InputError

MAX_MISSING_FRACTION = 0.1
CAPTION_WORDS = frozenset(("caption", "captions", "text", "description", "prompt"))
SPLIT_FILE_SUFFIXES = (".txt", ".lst", ".json", ".mat", ".csv", ".tsv", ".npy", ".yaml")
SPLIT_FILE_WORDS = frozenset(
    ("split", "splits", "list", "set", "ids", "indices", "idx", "files", "images", "labels", "data")
)
IMAGEFOLDER_LABEL = "label"  # What `datasets` calls the classes that it takes from directories.


def get_directory(name: str) -> Directory:
    """Returns the directory components of a relative path."""
    return tuple(name.split("/")[:-1])


def get_stem(name: str) -> str:
    """Returns the file name of a relative path, without any image suffix."""
    base = posixpath.basename(name)
    return os.path.splitext(base)[0] if get_file_kind(base) == "image" else base


def _get_leaf_name(directory: Directory) -> str | None:
    """Returns the last component that could name a class."""
    return next((name for name in reversed(directory) if is_class_name(name)), None)


def _escape_surrogates(text: str | None) -> str | None:
    """A directory name that is not UTF-8 can't be stored as text."""
    return text and os.fsencode(text).decode("utf-8", "backslashreplace")


@dataclass
class ImageCatalog:
    """Combines directory names and label files, and stores the result in the file index."""

    root: Path
    index: FileIndex
    skipped: SkippedFiles
    selection: DatasetSelection

    @cached_property
    def splits(self) -> dict[str, Collection[Path]]:
        """The images of each split. The first access also stores their labels."""
        hierarchy = self.create_hierarchy()
        self._assign_splits(hierarchy)
        rows = self.index.run_query("SELECT DISTINCT split FROM files WHERE split IS NOT NULL")
        splits: dict[str, Collection[Path]] = {
            name: FileSet(self.index, "split = ?", (name,)) for (name,) in sorted(rows)
        }
        if not self.label_files:
            self._assign_classes(hierarchy, splits)
        return splits

    @cached_property
    def annotation_files(self) -> list[AnnotationFile]:
        """All files that list images, including those that give neither splits nor labels."""
        selected = self.selection.label_file and Path(self.selection.label_file)
        files = list(iterate_candidate_files(self.index))
        if selected:
            if selected not in self.index.select_files():
                raise InputError(
                    f"label_file={str(selected)!r} is not a file in {self.root}. Give its path "
                    "relative to that directory."
                )
            files = list(dict.fromkeys([selected, *files]))
        is_automatic = not selected and self.selection.class_level is None
        inspected = (
            inspect_annotation_file(
                self.root,
                self.index,
                file,
                self.selection.names,
                file == selected or (is_automatic and file.name.lower() in METADATA_NAMES),
            )
            for file in files
        )
        return list(filter(None, inspected))

    @cached_property
    def label_files(self) -> list[AnnotationFile]:
        """The files that give the labels. Empty if the directories give them."""
        if self.selection.class_level is not None:
            return []
        files = self.annotation_files
        if self.selection.label_file:
            files = files[:1]
        else:
            files = [
                file for file in files if file.file.name.lower() in METADATA_NAMES and file.label
            ] or files
        labeled = [file for file in files if file.label]
        is_explicit = self.selection.label_file or any(
            file.file.name.lower() in METADATA_NAMES
            or file.label in (self.selection.label_column, self.selection.names.default_label)
            for file in labeled
        )
        if is_explicit or len(set(filter(None, map(_get_leaf_name, self._image_counts)))) < 2:
            return labeled
        for annotation in labeled:
            if get_declared_split(annotation.file) not in HELD_OUT_SPLITS:
                self._check_labels_match_directories(annotation)
        return []

    def _check_labels_match_directories(self, annotation: AnnotationFile) -> None:
        """Raises unless the labels in a file and the image directories correspond one to one."""
        column = annotation.label or ""
        directories: dict[str, str] = {}
        labels: dict[str, str] = {}
        for _, cells, _ in read_records(self.root / annotation.file):
            label = "" if cells.get(column) is None else str(cells[column])
            images = resolve_reference(self.index, annotation.file, cells.get(annotation.image))
            name = len(images) == 1 and label and _get_leaf_name(get_directory(images[0]))
            if name and (
                directories.setdefault(label, name) != name
                or labels.setdefault(name, label) != label
            ):
                raise InputError(
                    f"The column {column!r} of {self.root / annotation.file} and the directories "
                    "give different classes. For the column, pass "
                    f"{format_option('label_file', annotation.file.as_posix())}. For the "
                    "directories, pass "
                    f"{format_option('class_level', get_directory(images[0]).index(name) + 1)}."
                )

    @cached_property
    def _image_counts(self) -> Counter[Directory]:
        return Counter(map(get_directory, self.index.select_files("image").iterate_names()))

    def create_hierarchy(self) -> Hierarchy:
        """Returns the directories that hold rows, which excludes those of illustrations."""
        illustrations = find_illustration_directories(self._image_counts)
        if self.label_files:
            illustrations.discard(())
        directories = self._image_counts.keys() - illustrations
        return Hierarchy(directories, self.selection, bool(self.label_files))

    def _assign_splits(self, hierarchy: Hierarchy) -> None:
        """An image is a training row only if neither its path nor a label file says otherwise."""
        by_directory = hierarchy.splits
        for annotation in self.annotation_files:
            if not self.selection.label_file or self._is_split_source(annotation):
                self._load_annotations(annotation)
        rows = self.index.run_query("SELECT DISTINCT listed_split FROM files")
        listed = map_split_names((name for (name,) in rows if name), self.selection.split)
        training = self.selection.split or TRAINING_SPLIT
        default = UNASSIGNED_SPLIT if training in listed.values() else TRAINING_SPLIT
        by_file_name = not by_directory and not listed and self._has_splits_in_file_names(hierarchy)

        def compute_split(name: str, listed_split: str | None) -> str | None:
            directory = get_directory(name)
            if directory not in hierarchy.directories:
                self.skipped.add_file(name, "illustration, copied unchanged")
                return None
            if by_file_name:
                return find_standard_split(get_stem(name))
            split = by_directory.get(directory)
            if listed_split and find_standard_split(split or TRAINING_SPLIT) == TRAINING_SPLIT:
                return listed[listed_split]
            return _escape_surrogates(split) or default

        self.index.update_images("split", compute_split)
        if not by_directory and not listed and not by_file_name:
            self._check_no_unread_split_files()

    def _is_split_source(self, annotation: AnnotationFile) -> bool:
        """Beside a named label file, other files count only if that one declares no split."""
        selected = self.annotation_files[0]
        return annotation is selected or not (
            selected.split_column or get_declared_split(selected.file)
        )

    def _has_splits_in_file_names(self, hierarchy: Hierarchy) -> bool:
        found = set()
        for name in self.index.select_files("image").iterate_names():
            if get_directory(name) in hierarchy.directories:
                found.add(find_standard_split(get_stem(name)))
                if None in found:
                    return False
        return len(found) > 1 and self.selection.split_level is None

    def _check_no_unread_split_files(self) -> None:
        """Raises if a file seems to define splits in a format that is not read."""
        if self.selection.split_level is not None:
            return
        for file in self.index.select_files("other"):
            if file.suffix.lower() not in SPLIT_FILE_SUFFIXES:
                continue
            words = set(extract_words(file.stem))
            splits = {SPLITS_BY_KEYWORD.get(word) for word in words}
            if (
                (splits.intersection(HELD_OUT_SPLITS) or words & {"split", "splits"})
                and words <= SPLIT_FILE_WORDS | SPLITS_BY_KEYWORD.keys()
                and not any(self.index.find_images(file.stem))
            ):
                raise InputError(
                    f"{self.root / file} seems to define a split, but not in a supported format. "
                    "Add a label file with the columns file_name and split. If all images are "
                    f"for training, pass {format_option('split_level', 0)}."
                )

    def _load_annotations(self, annotation: AnnotationFile) -> None:
        path = self.root / annotation.file
        label_column = annotation.label if annotation in self.label_files else None
        split_column = annotation.split_column and self._confirm_split_column(annotation)
        declared = get_declared_split(annotation.file)
        if not (label_column or split_column or declared):
            return
        record_count = missing_count = 0
        first_missing = ""
        for line, cells, _ in read_records(path):
            if not cells:
                continue
            record_count += 1
            value = "" if cells.get(annotation.image) is None else cells[annotation.image]
            images = resolve_reference(self.index, annotation.file, value)
            try:
                if len(images) > 1:
                    raise InputError(
                        f"{value!r} matches {format_names(images)}. Give the path relative to "
                        "this file."
                    )
                if images:
                    label = label_column and parse_text_label(cells.get(label_column), label_column)
                    split = str(cells.get(split_column) or "").strip() if split_column else None
                    self._store_annotation(images[0], label, split or declared)
                    continue
            except InputError as error:
                raise InputError(f"{path}, line {line}: {error}") from None
            if os.path.splitext(str(value))[1].lower() in UNSUPPORTED_SUFFIXES:
                continue  # Already counted with the unsupported formats.
            missing_count += 1
            first_missing = first_missing or f"line {line}: {value!r}"
            self.skipped.add_file(str(value), f"listed in {annotation.file.name}, but not found")
        if label_column and missing_count > max(
            MAX_MISSING_FRACTION * record_count, record_count > 1
        ):
            raise InputError(
                f"{path}, {first_missing} is not an image file, nor are {missing_count - 1:,} "
                f"more of its {record_count:,} names. Give each path relative to this file, and "
                "remove the lines of deleted images."
            )

    def _confirm_split_column(self, annotation: AnnotationFile) -> str | None:
        """Returns the split column if any of its values names a split."""
        column = annotation.split_column or ""
        values = (
            str(cells.get(column)) for _, cells, _ in read_records(self.root / annotation.file)
        )
        if any(find_standard_split(value) or value == self.selection.split for value in values):
            return column
        if column.lower() == "split" and self.selection.split_level is None:
            raise InputError(
                f"The column {column!r} of {self.root / annotation.file} has no value such as "
                "'train'. Give the value of the training rows with split or --split. If all "
                f"images are for training, pass {format_option('split_level', 0)}."
            )
        return None

    def _store_annotation(self, name: str, label: str | None, split: str | None) -> None:
        key = encode_path(name)
        stored_label, stored_split = self.index.run_query(
            "SELECT label, listed_split FROM files WHERE path = ?", key
        ).fetchone()
        if stored_label and label and stored_label != label:
            raise InputError(
                f"{name!r} has two labels, {stored_label!r} and {label!r}. Keep one line for each "
                "image, since only single-label classification can be marked, or select one file "
                "with label_file or --label-file."
            )
        if (
            stored_split
            and split
            and len({find_standard_split(item) or item for item in (stored_split, split)}) > 1
        ):
            raise InputError(
                f"{name!r} is in two splits, {stored_split!r} and {split!r}. Keep one line for "
                "each image, or select one file with label_file or --label-file."
            )
        self.index.run_query(
            "UPDATE files SET label = ?, listed_split = ? WHERE path = ?",
            label or stored_label,
            split or stored_split,
            key,
        )

    def _assign_classes(self, hierarchy: Hierarchy, splits: Mapping[str, Collection[Path]]) -> None:
        training = self.selection.split or TRAINING_SPLIT
        files = FileSet(
            self.index,
            *(("split = ?", (training,)) if training in splits else ("split NOT NULL", ())),
        )
        labels = hierarchy.find_classes(set(map(get_directory, files.iterate_names())))
        if self.selection.class_level is None:
            self._check_no_unread_labels(labels)
        self.index.update_images(
            "label", lambda name, _: _escape_surrogates(labels.get(get_directory(name)))
        )

    def _check_no_unread_labels(self, labels: Mapping[Directory, str | None]) -> None:
        """Raises if a table has no known label column, but one of its columns may be meant."""
        classes = {label: directory for directory, label in labels.items() if label}
        named = self.selection.label_column
        if classes and named == IMAGEFOLDER_LABEL:
            return
        for annotation in self.annotation_files:
            columns = [
                column
                for column in annotation.columns
                if column not in (annotation.image, annotation.split_column)
                and not (classes and not named and _is_descriptive_column(column))
            ]
            is_label_file = annotation.file.name.lower() in METADATA_NAMES or (
                self.selection.label_file or named or not classes
            )
            if columns and is_label_file and not annotation.is_list:
                message = (
                    f"{self.root / annotation.file} has no column {named or IMAGEFOLDER_LABEL!r}. "
                    f"If one of {format_names(columns)} holds the classes, name it with "
                    "label_column or --label-column."
                )
                for label, directory in list(classes.items())[:1]:
                    message += (
                        f" For the class directories {format_names(classes)}, pass "
                        f"{format_option('class_level', directory.index(label) + 1)}."
                    )
                raise MissingLabelsError(message)
        if named:
            raise InputError(
                f"label_column={named!r} needs a label file, and {self.root} has none that names "
                "its images. Give it with label_file or --label-file, or omit label_column."
            )


def _is_descriptive_column(column: str) -> bool:
    return is_checksum_column(column) or not CAPTION_WORDS.isdisjoint(extract_words(column))
