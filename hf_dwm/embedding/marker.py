"""The checks and the accounting that every interface applies around a scheme's `RowEditor`."""

import heapq
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice
from operator import attrgetter
from typing import Any

from hf_dwm.data.images import UnusableImageError
from hf_dwm.data.rows import (
    Drop,
    EditRow,
    Keep,
    Replace,
    Row,
    RowEdit,
    Split,
    compute_digest,
    shorten_digest,
)
from hf_dwm.embedding.exclusion import MAX_STREAM_ROWS, Exclusion
from hf_dwm.embedding.results import format_evidence
from hf_dwm.errors import InputError
from hf_dwm.keys.key import CopyRecorder, Key
from hf_dwm.keys.record import Copy
from hf_dwm.schemes.base import AlreadyMarkedError, EditCounts, Perturb, RowEditor, Skip
from hf_dwm.utils.progress import show_progress

logger = logging.getLogger(__name__)

MAX_RECORDED_DIGESTS = 2048
MAX_LOGGED_ROWS = 5
MAX_TRACE_P_VALUE = 1e-6
MIN_QUIET_EVIDENCE = 0.95
MAX_ALTERED_ROWS = 8
FIRST_CHECKPOINT = 256
RECORDING_FACTOR = 8


@dataclass
class MarkingTotals:
    """What marking did to some rows. Its size does not grow with their number."""

    counts: EditCounts = field(default_factory=EditCounts)
    psnr_sum: float = 0.0
    strength_sum: float = 0.0
    largest_change: int = 0
    marked_digests: list[bytes] = field(default_factory=list)

    def add_file(self, edit: Perturb) -> None:
        self.psnr_sum += edit.file.difference.psnr
        self.strength_sum += edit.file.strength
        self.largest_change = max(self.largest_change, edit.file.difference.largest_change)
        self.add_digests([compute_digest(edit.data)])

    def add_digests(self, digests: Iterable[bytes]) -> None:
        self.marked_digests.extend(digests)
        if len(self.marked_digests) > 2 * MAX_RECORDED_DIGESTS:
            self.marked_digests = self.sample_digests()

    def add_totals(self, other: MarkingTotals) -> None:
        self.counts.add_counts(other.counts)
        self.psnr_sum += other.psnr_sum
        self.strength_sum += other.strength_sum
        self.largest_change = max(self.largest_change, other.largest_change)
        self.add_digests(other.marked_digests)

    def sample_digests(self, count: int = MAX_RECORDED_DIGESTS) -> list[bytes]:
        """Return the smallest digests: a uniform sample that a repeated run draws again."""
        return heapq.nsmallest(count, set(self.marked_digests))


class RecordClient:
    """Reads and extends the record of copies for one copy. It can be pickled."""

    def __init__(self, recorder: CopyRecorder) -> None:
        # pydantic pickles which fields were given, and equal copies must have equal cache keys.
        self._recorder = replace(recorder, copy=Copy(**recorder.copy.model_dump()))
        self._versions: list[tuple[int, int, int]] = []
        self._marked_digests: frozenset[int] = frozenset()
        self._next_count = 1
        self.is_recorded = False
        self.has_other_copies = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the record, whose growth would invalidate the cache of `datasets`."""
        return type(self), (self._recorder,), {"_next_count": self._next_count}

    def refresh_record(self) -> None:
        """Read the key's files if they have changed."""
        files = [file for file in self._recorder.files if file.path.exists()]
        statuses = [file.path.stat() for file in files]
        versions = [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
        if versions != self._versions:
            records = [file.read_record() for file in files]
            copy = self._recorder.copy
            self.is_recorded = copy in [record.find_copy(copy.recipient) for record in records[:1]]
            self.has_other_copies = any(
                other.recipient != copy.recipient and not other.awaits_nonce
                for record in records
                for other in record.copies
            )
            self._marked_digests = frozenset().union(*(item.marked_digests for item in records))
            self._versions = versions

    def check_unmarked(self, row: Row, digest: bytes) -> None:
        if shorten_digest(digest) in self._marked_digests:
            raise AlreadyMarkedError(
                f"The input is already marked with this key: {row.name or 'an image'!r} is a file "
                "of an earlier copy. Mark the original dataset, once for each recipient."
            )

    def check_untraced(self, rows: Iterable[Row], allows_own_drops: bool) -> None:
        """Raise if `rows` trace to a recorded copy, as its resized or re-encoded files do."""
        paths = [file.path for file in self._recorder.files if file.path.exists()]
        if not paths or not (self.is_recorded or self.has_other_copies):
            return
        key = Key.load(paths[0])
        responses = key.scheme.trace_rows(key.design, key.state, rows)
        for copy in filterfalse(attrgetter("awaits_nonce"), key.copies):
            compute_p_value = responses.compute_p_value
            if allows_own_drops and copy == self._recorder.copy:
                compute_p_value = responses.compute_pixel_p_value or compute_p_value
            if compute_p_value(key.draw_assignment(copy)) <= MAX_TRACE_P_VALUE:
                raise AlreadyMarkedError(
                    f"The input is already marked with this key, as {copy.name}. Mark the "
                    "original dataset, once for each recipient."
                )

    def record_copy(self, totals: MarkingTotals) -> None:
        """Record the copy and a sample of its marked files, before any of them can leave."""
        self._write_record(totals, totals.sample_digests())

    def record_progress(self, totals: MarkingTotals) -> None:
        """Record an open-ended run. Each write replaces the key file, so intervals grow."""
        if totals.counts.replaced_count + totals.counts.dropped_count >= self._next_count:
            self._write_record(totals, totals.sample_digests(MAX_RECORDED_DIGESTS // 8))

    def _write_record(self, totals: MarkingTotals, digests: list[bytes]) -> None:
        self.refresh_record()
        self._recorder.record_copy(digests)
        edit_count = totals.counts.replaced_count + totals.counts.dropped_count
        self._next_count = RECORDING_FACTOR * max(edit_count, 1)


def compute_edit(editor: RowEditor, row: Row) -> RowEdit:
    """Return the editor's edit, or `Skip` for an image that can't be marked."""
    try:
        edit = editor.edit_row(row)
    except UnusableImageError as reason:
        return Skip(str(reason))
    if isinstance(edit, Replace):
        if not isinstance(edit, Perturb):
            raise TypeError("A RowEditor must replace files by `Perturb`, which are verified.")
        if edit.data == row.data:  # Its digest would make the original count as marked.
            return Skip("unchanged by the watermark")
    return edit


@dataclass(frozen=True, repr=False)
class Marker:
    """Applies an editor so that no row is marked twice and no output is silently unmarked."""

    editor: RowEditor
    exclusion: Exclusion
    record: RecordClient
    allows_own_drops: bool = False  # Whether a filter for the same copy may have run before.

    def mark_row(self, row: Row, totals: MarkingTotals, edit_row: EditRow | None = None) -> RowEdit:
        """Return the edit of `row`, and add it to `totals`. `edit_row` replaces `compute_edit`."""
        digest = compute_digest(row.data)
        self.record.check_unmarked(row, digest)
        edit = edit_row(row) if edit_row else compute_edit(self.editor, row)
        if not isinstance(edit, Keep) and (reason := self.exclusion.find_reason(row, digest)):
            edit = Skip(reason)
        totals.counts.add_edit(edit, self.editor.find_listed_digest(digest))
        if isinstance(edit, Perturb):
            totals.add_file(edit)
        return edit

    def check_output(self, split: Split, counts: EditCounts) -> float:
        """Return the fraction of the planned evidence, after all rows of `split` were edited.

        Raises:
            InputError: If the input was altered or marked before, or too little evidence remains.
        """

        def read_rows() -> Iterable[Row]:
            rows = islice(split.read(), MAX_STREAM_ROWS if split.is_stream else None)
            yield from show_progress(rows, "Comparing images", split.size, "row")

        if self.editor.needs_row_check(counts):
            for row in read_rows():
                self.editor.check_row(row, counts)
        if self.editor.needs_trace(counts):
            self.record.check_untraced(read_rows(), self.allows_own_drops)
            self.editor.check_unrecorded(read_rows())
        try:
            return self.editor.check_complete(counts)
        except InputError as error:
            if not counts.skipped_counts:
                raise
            raise type(error)(f"{error} {format_skipped_rows(counts)}") from None

    def log_evidence(self, counts: EditCounts, fraction: float) -> None:
        if counts.skipped_counts:
            logger.warning("%s", format_skipped_rows(counts))
        if missing := self.editor.describe_missing_rows(counts):
            names = "; ".join(missing[:MAX_LOGGED_ROWS])
            logger.warning(
                "The input lacks %d of the key's rows, such as: %s.", len(missing), names
            )
        logger.log(
            logging.WARNING if missing or fraction < MIN_QUIET_EVIDENCE else logging.INFO,
            "%s",
            format_evidence(fraction),
        )

    def check_input(self, split: Split) -> MarkingTotals:
        """Run the checks of `check_output` in advance, for rows that are edited later.

        Once the evidence suffices, only listed rows are edited, and a stream is read only as far
        as the last of them.
        """
        self.record.refresh_record()
        totals, listed = MarkingTotals(), self.editor.listed_digests
        counts, checkpoint, is_sufficient = totals.counts, FIRST_CHECKPOINT, False
        has_unlisted_edits = False
        for count, row in enumerate(show_progress(split.read(), "Checking", split.size, "row"), 1):
            digest = compute_digest(row.data)
            is_listed = self.editor.find_listed_digest(digest) is not None
            if is_listed or not is_sufficient:
                edit = self.mark_row(row, totals)
                has_unlisted_edits |= not is_listed and not isinstance(edit, Keep)
            else:
                self.record.check_unmarked(row, digest)
            if count == checkpoint and not is_sufficient:
                checkpoint *= 2
                with suppress(InputError):
                    is_sufficient = self.editor.check_complete(counts) > 0
            has_all_listed = len(counts.found_digests) == len(listed)
            if split.is_stream and is_sufficient and (has_all_listed or count >= MAX_STREAM_ROWS):
                break
        fraction = self.check_output(split, counts)
        if not (is_sufficient and has_unlisted_edits):
            self.log_evidence(counts, fraction)  # Otherwise it is only a lower bound.
        return totals


class IncrementalMarker:
    """Marks rows one at a time, as `datasets` requests them, and records the copy as it goes.

    Args:
        marker: The marker.
        is_input_checked: Whether `Marker.check_input` has passed. If not, each row is checked.
    """

    def __init__(self, marker: Marker, is_input_checked: bool) -> None:
        self.marker = marker
        self.totals = MarkingTotals()
        self._is_input_checked = is_input_checked
        self._altered_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.marker, self._is_input_checked)

    def __call__(self, row: Row, edit_row: EditRow | None = None) -> RowEdit:
        record, counts = self.marker.record, self.totals.counts
        if not self._is_input_checked or not counts.row_count:
            record.refresh_record()  # An earlier step of the same pipeline may extend it.
        edit = self.marker.mark_row(row, self.totals, edit_row)
        if not self._is_input_checked:
            self._check_row(row)
        if isinstance(edit, Replace | Drop):
            record.record_progress(self.totals)
        return edit

    @property
    def has_evidence(self) -> bool:
        counts = self.totals.counts
        return bool(counts.replaced_count or counts.dropped_count or counts.found_digests)

    def _check_row(self, row: Row) -> None:
        editor, counts = self.marker.editor, self.totals.counts
        if editor.needs_row_check(counts):
            editor.check_row(row, counts)
        if self.marker.record.has_other_copies and not counts.found_digests:
            self._altered_count += editor.is_altered(row)
            if self._altered_count >= MAX_ALTERED_ROWS:
                raise InputError(
                    "The images were resized or re-encoded, and one row at a time can't show "
                    "whether they are another recipient's copy. Use `hf_dwm.watermark`, which "
                    "checks the whole input."
                )
        if counts.row_count >= editor.max_unmarked_row_count and not self.has_evidence:
            raise InputError(
                f"None of the first {counts.row_count:,} rows could be marked, so the key was "
                "made for other data. Use `hf_dwm.watermark`, which checks the whole input."
            )


@dataclass(frozen=True, repr=False)
class MarkingRequest:
    """The arguments that all interfaces have in common."""

    key: Key
    copy: Copy
    has_new_rows: bool = False
    exclude: Sequence[str] = ()

    def open_record(self) -> RecordClient:
        record = RecordClient(self.key.create_recorder(self.copy))
        record.refresh_record()
        return record

    def create_marker(
        self, split: Split | None = None, unchanged_splits: Iterable[Split] = ()
    ) -> Marker:
        """Return the marker for the training rows `split`, or for rows that are not yet known."""
        key, record, exclusion = self.key, self.open_record(), Exclusion(self.exclude)
        new_rows = None
        if split is not None:
            exclusion.scan_rows(split, unchanged_splits)
            if self.has_new_rows:

                def is_candidate(row: Row) -> bool:
                    record.check_unmarked(row, digest := compute_digest(row.data))
                    return not exclusion.find_reason(row, digest)

                new_rows = replace(split.filter_rows(is_candidate), size=split.size)
        assignment = key.draw_assignment(self.copy)
        editor = key.scheme.create_row_editor(key.design, key.state, assignment, new_rows)
        return Marker(editor, exclusion, record)

    def compute_job_id(self, marker: Marker, *inputs: object) -> str:
        """Return a value that is equal for runs that make the same edits."""
        parts = (
            (self.key.compute_commitment(self.copy), self.copy.nonce, self.has_new_rows),
            (
                marker.exclusion.patterns,
                compute_digest(marker.exclusion.unchanged_digests.tobytes()),
            ),
            sorted(marker.editor.listed_digests),
            inputs,
        )
        return compute_digest(repr(parts).encode()).hex()


def format_skipped_rows(counts: EditCounts) -> str:
    reasons = (f"{count:,} {reason}" for reason, count in counts.skipped_counts.most_common())
    return f"Selected rows that stay unchanged: {', '.join(reasons)}."
