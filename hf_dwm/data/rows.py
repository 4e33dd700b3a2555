"""Rows, splits and row edits: the interface between dataset formats and the other packages."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

from hf_dwm.errors import InputError

MAX_CLASSES = 50_000
MIN_CAPTION_COUNT = 20
MIN_CAPTION_WORDS = 3
MIN_SPACED_LIST_FRACTION = 0.2


class Row(NamedTuple):
    """One encoded image.

    Attributes:
        data: The bytes of the image file.
        label: The class name, or None for an unlabeled row.
        name: The relative file path, `shard/member` or `shard#index/path`, if known.
    """

    data: bytes
    label: str | None
    name: str | None = None


@dataclass(frozen=True)
class Keep:
    """Leave the row as it is."""


@dataclass(frozen=True)
class Replace:
    """Replace the row's image file with `data`."""

    data: bytes


@dataclass(frozen=True)
class Drop:
    """Remove the row, and everything in the output that names it."""


RowEdit = Keep | Replace | Drop
EditRow = Callable[[Row], RowEdit]


@dataclass(frozen=True)
class Split:
    """Encoded images with their labels, readable any number of times.

    Attributes:
        read: Returns a new iterator over the rows.
        declared_classes: The class names in index order, if the dataset declares them.
        size: The row count, if it is known without reading the rows.
        is_stream: Whether the split is a stream, which may be too long to read to its end.
    """

    read: Callable[[], Iterator[Row]]
    declared_classes: tuple[str, ...] | None = None
    size: int | None = None
    is_stream: bool = False

    def filter_rows(self, keep: Callable[[Row], object]) -> Split:
        """Returns the split of the rows for which `keep` is true."""
        return replace(self, read=lambda: filter(keep, self.read()), size=None)

    def resolve_classes(self, seen: Iterable[str]) -> tuple[str, ...]:
        """Returns the class names in the index order of a model trained on these rows.

        Args:
            seen: The label of each labeled row, or a `Counter` of them.

        Raises:
            InputError: The labels are not the classes of a single-label dataset.
        """
        counts = Counter(seen)
        if len(counts) < 2:
            raise InputError(
                f"The readable, labeled rows hold {len(counts)} class(es), and a classifier "
                "needs at least 2. Use a directory for each class, a label file or a label column."
            )
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"The labels take more than {MAX_CLASSES:,} values. Name the column that holds "
                "the classes with label_column or --label-column."
            )
        if self.declared_classes:
            if unknown := counts.keys() - self.declared_classes:
                raise InputError(
                    f"The data has a class {min(unknown)!r} that the key does not know. Create "
                    "the key from a model that was trained on these classes."
                )
            return self.declared_classes
        _check_not_captions(counts)
        _check_not_lists(counts)
        numeric = all(name.isdecimal() for name in counts)
        return tuple(sorted(counts, key=int) if numeric else sorted(counts))


def _check_not_captions(counts: Counter[str]) -> None:
    captions = [
        label
        for label, count in counts.items()
        if count == 1 and len(label.split()) >= MIN_CAPTION_WORDS
    ]
    if len(captions) >= max(MIN_CAPTION_COUNT, counts.total() / 2):
        raise InputError(
            f"The labels are captions, such as {captions[0][:80]!r}, and not classes. Name a "
            "column with one class for each image with label_column or --label-column."
        )


def _check_not_lists(labels: Collection[str]) -> None:
    """Rejects `cat,dog`, but neither `tench, Tinca tinca` nor an occasional `sea lion`."""

    def find_combinations(separator: str) -> list[str]:
        parts = ((label, re.split(separator, label)) for label in labels)
        return [
            label
            for label, components in parts
            if len(components) > 1 and all(part in labels for part in components)
        ]

    lists = [label for label in labels if re.search(r"\S[,;|]\S", label)]
    if len(lists) <= len(labels) / 2:
        lists = [
            label for label in lists if any(part in labels for part in re.split(r"[,;|]", label))
        ]
    lists += find_combinations(r"\s*[,;|+/]\s*")
    if len(spaced := find_combinations(r"\s+")) >= MIN_SPACED_LIST_FRACTION * len(labels):
        lists += spaced
    if lists:
        raise InputError(
            f"The label {lists[0]!r} lists several classes, and only single-label classification "
            "can be marked. Add a column with one class for each image, and name it with "
            "label_column or --label-column."
        )


def compute_digest(data: bytes) -> bytes:
    """Identifies a row by content, since indices change with shards, workers and shuffling."""
    return xxhash.xxh3_128_digest(data)


def shorten_digest(digest: bytes) -> int:
    """Returns the first 64 bits of `digest`, the form in which keys store many of them."""
    return int.from_bytes(digest[:8])
