"""Finding the files that list the images of a directory, and matching their records to images."""

import os
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from hf_dwm.data.checksums import DATA_FILE_NAME, HEADER_BYTES
from hf_dwm.data.columns import (
    ColumnNames,
    MissingLabelsError,
    find_label_column,
    find_split_column,
    select_column,
)
from hf_dwm.data.layouts.index import FileIndex, FileSet, get_file_kind
from hf_dwm.data.layouts.label_files import (
    LIST_COLUMNS,
    LIST_SUFFIXES,
    METADATA_NAMES,
    TABLE_SUFFIXES,
    Record,
    read_records,
)
from hf_dwm.data.layouts.side_files import normalize_reference
from hf_dwm.data.splits import extract_words, find_standard_split
from hf_dwm.errors import InputError

INSPECTED_RECORDS = 100
FILE_WORDS = frozenset(("file", "filename", "filepath", "path", "image", "img", "fname", "photo"))
ID_WORDS = frozenset(("id", "name", "key", "uid", "uuid"))
LABEL_FILE_WORDS = frozenset(("label", "labels", "annotation", "annotations", "list", "metadata"))


@dataclass(frozen=True)
class AnnotationFile:
    """A file with one record for each image.

    Attributes:
        file: Its path, relative to the dataset's directory.
        columns: All its columns.
        image: The column that names the images.
        label: The column that holds the classes, if one is known.
        split_column: The column that assigns the images to splits, if any.
    """

    file: Path
    columns: tuple[str, ...]
    image: str
    label: str | None
    split_column: str | None

    @property
    def is_list(self) -> bool:
        """Whether the file is a plain list of images, without a header."""
        return self.file.suffix.lower() in LIST_SUFFIXES


def get_declared_split(file: Path) -> str | None:
    """Returns the standard split that the name of an annotation file declares."""
    return "test" if _is_submission(file) else find_standard_split(file.stem)


def _is_submission(file: Path) -> bool:
    """A competition's sample submission lists the test images with placeholder labels."""
    return "submission" in extract_words(file.stem)


def resolve_reference(index: FileIndex, file: Path, value: object) -> list[str]:
    """Returns the images that a name in the annotation file `file` may refer to.

    A name is a path relative to `file`, or the last components of a path, with or without the
    suffix. Of several matches, those under `file`'s directory and in its split are preferred.
    """
    name = normalize_reference(value)
    has_suffix = get_file_kind(name) == "image"
    relative = posixpath.normpath(posixpath.join(file.parent.as_posix(), name))
    if has_suffix and Path(relative) in index.select_files():
        return [relative]
    stem, suffix = os.path.splitext(name) if has_suffix else (name, "")
    matches = [match for match in index.find_images(stem) if match.endswith(suffix)]
    if len(matches) > 1:
        matches = [match for match in matches if Path(match).is_relative_to(file.parent)] or matches
        split = get_declared_split(file) or find_standard_split(file.parent.as_posix()) or "train"
        matches = [
            match for match in matches if find_standard_split(posixpath.dirname(match)) == split
        ] or matches
    return matches


def iterate_candidate_files(index: FileIndex) -> Iterator[Path]:
    """Yields the files whose names allow that they list images."""
    for file in FileSet(index, "kind IN ('other', 'parquet')", ()):
        suffix = file.suffix.lower()
        is_list = suffix in LIST_SUFFIXES and _has_annotation_name(file)
        if (
            (is_list or suffix in TABLE_SUFFIXES) and not any(index.find_images(file.stem))
        ) or file.name.lower() in METADATA_NAMES:
            yield file


def _has_annotation_name(file: Path) -> bool:
    return bool(get_declared_split(file) or LABEL_FILE_WORDS.intersection(extract_words(file.stem)))


def inspect_annotation_file(
    root: Path, index: FileIndex, file: Path, names: ColumnNames, is_required: bool
) -> AnnotationFile | None:
    """Resolves the columns of `file` from its first records.

    Args:
        root: The dataset's directory.
        index: The dataset's files.
        file: The file to inspect, relative to `root`.
        names: The columns that the user named.
        is_required: Whether it is an error if the file lists no images.

    Returns:
        None if the file lists no images.

    Raises:
        InputError: The file is malformed, or its columns are ambiguous.
    """
    path = root / file
    try:
        records = (record for record in read_records(path) if record.cells)
        sample = list(islice(records, INSPECTED_RECORDS))
    except InputError:
        if is_required or _has_annotation_name(file) or _mentions_image(path):
            raise
        return None
    columns = tuple(dict.fromkeys(column for record in sample for column in record.cells))
    is_list = file.suffix.lower() in LIST_SUFFIXES
    names = ColumnNames() if is_list else names.apply_defaults(columns)
    candidates = _list_image_columns(index, file, sample, LIST_COLUMNS[:1] if is_list else columns)
    if is_required and not candidates:
        candidates = [name for name in columns if extract_words(name)[-2:] == ["file", "name"]]
    if not candidates and names.image not in columns:
        if not is_required:
            return None
        if not sample:
            raise InputError(f"{path} lists no images. Add a line for each image, or remove it.")
        raise InputError(
            f"No column of {path} names the images (columns: {', '.join(map(repr, columns))}). "
            "Start the file with a header, and give each path relative to the file in a column "
            "file_name."
        )
    if any(get_file_kind(column) == "image" for column in columns):
        raise InputError(f"{path} has no header. Add a first line such as file_name,label.")
    for line, cells, _ in sample:
        if any(extract_words(str(cells.get(name))) == ["file", "name"] for name in candidates):
            raise InputError(f"{path}, line {line} is the header. Remove the lines before it.")
    named_image = names.image if is_required or names.image in columns else None
    image = select_column("image", named_image, candidates, columns)
    others = [column for column in columns if column != image]
    label = None
    if not _is_submission(file) and (names.label is None or names.label in others):
        try:
            label = find_label_column(names.label, others)
        except MissingLabelsError:
            label = None
    if is_list and not any(record.cells[LIST_COLUMNS[1]] for record in sample):
        label = None
    split_column = find_split_column(column for column in others if column != label)
    return AnnotationFile(file, columns, image, label, split_column)


def _mentions_image(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(DATA_FILE_NAME.search(file.read(HEADER_BYTES)))


def _list_image_columns(
    index: FileIndex, file: Path, sample: list[Record], columns: Collection[str]
) -> list[str]:
    """Returns the columns whose values name images, of the most explicit kind that there is."""
    ranks = {}
    for column in columns:
        values = [
            str(value) for record in sample if (value := record.cells.get(column)) is not None
        ]
        words = extract_words(column)
        if any(get_file_kind(value) == "image" for value in values):
            rank = 0 if words[-2:] == ["file", "name"] else 1
        elif FILE_WORDS.intersection(words) and len(set(values)) > len(values) / 2:
            rank = 2
        elif ID_WORDS.intersection(words) and len(set(values)) > len(values) / 2:
            rank = 3
        else:
            continue
        match_count = sum(bool(value and resolve_reference(index, file, value)) for value in values)
        if match_count and (rank < 2 or match_count >= len(values) / 2):
            ranks[column] = rank
    return [column for column, rank in ranks.items() if rank == min(ranks.values())]
