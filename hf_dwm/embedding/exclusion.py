"""The rows that marking must leave untouched."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from hf_dwm.data.rows import Row, Split, compute_digest, shorten_digest
from hf_dwm.errors import InputError

if TYPE_CHECKING:
    from hf_dwm.data.dataset_adapters import LoadedDataset
    from hf_dwm.data.layouts.base import Layout

MAX_STREAM_ROWS = 200_000  # How far a stream is read in advance, since it may be endless.
EXCLUDED_REASON = "excluded"
DUPLICATE_REASON = "duplicate of an image that stays unchanged"


class Exclusion:
    """Excludes rows by name, and the duplicates of files that are released unchanged.

    A marked image beside its original would disclose the watermark by subtraction.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.patterns = tuple(sorted(set(patterns)))
        self._names = {_normalize_pattern(pattern): pattern for pattern in self.patterns}
        self._globs = [
            (re.compile(fnmatch.translate(name)), pattern)
            for name, pattern in self._names.items()
            if re.search(r"[*?[]", name)
        ]
        self.unchanged_digests = np.empty(0, np.uint64)  # Shortened and sorted.

    def find_reason(self, row: Row, digest: bytes) -> str | None:
        """Return why `row` must stay untouched, or None if it may be edited."""
        if self.match_patterns(row):
            return EXCLUDED_REASON
        value, digests = np.uint64(shorten_digest(digest)), self.unchanged_digests
        index = digests.searchsorted(value)
        return DUPLICATE_REASON if index < len(digests) and digests[index] == value else None

    def match_patterns(self, row: Row) -> set[str]:
        """Return the patterns that match consecutive components of the row's name."""
        if not self.patterns or not row.name:
            return set()
        parts = row.name.replace("\\", "/").split("/")
        paths = [
            "/".join(parts[start:end])
            for start in range(len(parts))
            for end in range(start + 1, len(parts) + 1)
        ]
        return {self._names[path] for path in paths if path in self._names} | {
            pattern for glob, pattern in self._globs if any(map(glob.match, paths))
        }

    def scan_rows(self, training_split: Split, unchanged_splits: Iterable[Split]) -> None:
        """Collect the digests of `unchanged_splits` and of the excluded training rows.

        Raises:
            InputError: If a pattern matches no row, since it is probably misspelled.
        """
        unmatched = set(self.patterns)

        def iterate_digests(split: Split) -> Iterator[int]:
            limit = MAX_STREAM_ROWS if split.is_stream else None
            for count, row in enumerate(islice(split.read(), limit), 1):
                unmatched.difference_update(matched := self.match_patterns(row))
                if matched or split is not training_split:
                    yield shorten_digest(compute_digest(row.data))
                if count == limit:
                    unmatched.clear()  # They may match later rows.

        splits = [*unchanged_splits, *([training_split] if self.patterns else [])]
        digests = (digest for split in splits for digest in iterate_digests(split))
        self.unchanged_digests = np.unique(np.fromiter(digests, np.uint64))
        if unmatched:
            raise InputError(
                f"The `exclude` pattern {min(unmatched)!r} matches no image. Give a file name, a "
                "relative path or a glob pattern of the names that the dataset stores."
            )


def iterate_unchanged_splits(source: Layout | LoadedDataset, training_name: str) -> Iterator[Split]:
    """Yield the other splits. One that can't be read as images has no duplicates to find."""

    def iterate_rows(name: str) -> Iterator[Row]:
        with suppress(InputError):
            yield from source.open_split(name).read()

    is_stream = source.open_split(training_name).is_stream
    for name in source.splits:
        if name != training_name:
            yield Split(partial(iterate_rows, name), is_stream=is_stream)


def _normalize_pattern(pattern: str) -> str:
    return pattern.replace("\\", "/").removeprefix("./").rstrip("/")
