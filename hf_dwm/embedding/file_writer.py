"""Marking a dataset's files, in resumable jobs, into a directory that appears when complete."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import batched
from pathlib import Path

import xxhash

from hf_dwm.data.distortion import IDENTICAL_PSNR
from hf_dwm.data.images import SUFFIXES
from hf_dwm.data.layouts.base import Layout
from hf_dwm.data.rows import EditRow, Row, RowEdit, Split
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.sources import is_path, open_as_layout
from hf_dwm.embedding.contact_sheet import save_contact_sheet
from hf_dwm.embedding.exclusion import iterate_unchanged_splits
from hf_dwm.embedding.job_log import JobLog
from hf_dwm.embedding.marker import Marker, MarkingRequest, MarkingTotals
from hf_dwm.embedding.prefetch import EditPrefetcher
from hf_dwm.embedding.results import MarkingResult
from hf_dwm.embedding.staging import StagingArea
from hf_dwm.errors import InputError
from hf_dwm.hub.checks import check_side_files
from hf_dwm.hub.manifest import OutputManifest, warn_if_too_many_files
from hf_dwm.schemes.base import AlreadyMarkedError
from hf_dwm.utils.distributed import ProcessGroup, is_main_process
from hf_dwm.utils.filesystem import (
    check_directories_writable,
    check_not_inside,
    get_private_directory,
)
from hf_dwm.utils.progress import show_progress

logger = logging.getLogger(__name__)

CONTACT_SHEET_FILE = "contact-sheet.png"
ROW_LIST_FILE = "changed-rows.csv"


def mark_files(
    dataset: str | os.PathLike[str],
    selection: DatasetSelection,
    request: MarkingRequest,
    output_directory: Path,
) -> MarkingResult:
    """Write the marked copy and its private files, and record the copy just before it appears."""
    if request.key.kind != "dataset":
        raise InputError("This is a model key. Train with it, or create a dataset key.")
    _check_paths(Path(dataset) if is_path(dataset) else None, request, output_directory)
    staging = StagingArea(output_directory)
    with staging.lock_output() if is_main_process() else nullcontext():
        layout = open_as_layout(dataset, selection)
        check_side_files(layout.root, layout.iterate_side_files())
        warn_if_too_many_files(layout.files)
        return _FileWriter(layout, request, staging).write_output()


class _FileWriter:
    def __init__(self, layout: Layout, request: MarkingRequest, staging: StagingArea) -> None:
        self._layout = layout
        self._request = request
        self._staging = staging
        self._split = layout.open_split(layout.training_split)
        unchanged_splits = [
            *iterate_unchanged_splits(layout, layout.training_split),
            Split(self._iterate_illustrations),
        ]
        self._marker: Marker = request.create_marker(self._split, unchanged_splits)
        self._log = JobLog(staging.work_directory)
        self._job_count = math.ceil(len(layout.files) / layout.files_per_job)
        self._processes = ProcessGroup()

    def write_output(self) -> MarkingResult:
        if is_main_process():
            self._staging.start_run(self._request.compute_job_id(self._marker, self._hash_input()))
        self._processes.wait_for_all()
        try:
            self._run_jobs()
        except AlreadyMarkedError:
            self._discard_work()
            raise
        self._processes.wait_for_all()
        totals, dropped_names = self._log.read_totals(self._job_count)
        self._processes.wait_for_all()
        try:
            evidence = self._marker.check_output(self._split, totals.counts)
        except InputError:
            self._discard_work()
            raise
        if is_main_process():
            self._publish_output(totals, dropped_names)
            self._marker.log_evidence(totals.counts, evidence)
            for line in self._layout.skipped.format_lines():
                logger.warning("%s", line)
        self._processes.wait_for_all()
        return self._create_result(totals, evidence)

    def _run_jobs(self) -> None:
        """Under `accelerate launch`, each process runs its own jobs and starts no workers."""
        layout, processes = self._layout, self._processes
        jobs = enumerate(batched(layout.files, layout.files_per_job, strict=False))
        with EditPrefetcher(self._marker.editor, self._split, processes.count == 1) as prefetcher:
            for index, files in show_progress(jobs, "Marking", self._job_count, "job"):
                if index % processes.count == processes.index and not self._log.is_finished(index):
                    self._run_job(index, files, prefetcher)

    def _run_job(self, index: int, files: Sequence[Path], prefetcher: EditRow) -> None:
        totals, data_directory = MarkingTotals(), self._staging.data_directory
        with self._log.open_job(index, totals) as log_edit:

            def edit_row(row: Row) -> RowEdit:
                log_edit(row, edit := self._marker.mark_row(row, totals, prefetcher))
                return edit

            for file in files:
                self._layout.rewrite_file(file, data_directory / file, edit_row)

    def _publish_output(self, totals: MarkingTotals, dropped_names: list[str]) -> None:
        staging, request = self._staging, self._request
        commitment = request.key.compute_commitment(request.copy)
        private_directory = get_private_directory(staging.output_directory)
        copy_id = request.compute_job_id(self._marker)
        self._layout.finish_output(staging.data_directory, copy_id, dropped_names)
        OutputManifest.write(
            "dataset", commitment, staging.data_directory, staging.output_directory
        )
        save_contact_sheet(self._log.iterate_examples(), private_directory / CONTACT_SHEET_FILE)
        missing_rows = self._marker.editor.describe_missing_rows(totals.counts)
        self._log.save_row_list(self._job_count, missing_rows, private_directory / ROW_LIST_FILE)
        self._marker.record.record_copy(totals)
        staging.publish_output()

    def _discard_work(self) -> None:
        if is_main_process():
            self._staging.discard_work()

    def _iterate_illustrations(self) -> Iterator[Row]:
        for file in self._layout.iterate_side_files():
            if file.suffix.lower() in SUFFIXES:
                yield Row((self._layout.root / file).read_bytes(), None, file.as_posix())

    def _hash_input(self) -> str:
        layout = self._layout
        digest = xxhash.xxh3_128(ascii((layout.root, layout.selection, layout.names)).encode())
        for file in layout.files:
            status = os.stat(os.path.join(layout.root, file))
            digest.update(ascii((str(file), status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()

    def _create_result(self, totals: MarkingTotals, evidence: float) -> MarkingResult:
        counts, copy = totals.counts, self._request.copy
        private_directory = get_private_directory(self._staging.output_directory)
        replaced_count = counts.replaced_count
        return MarkingResult(
            out=self._staging.output_directory,
            rows=counts.row_count,
            carriers=replaced_count,
            psnr=totals.psnr_sum / replaced_count if replaced_count else IDENTICAL_PSNR,
            largest_change=totals.largest_change,
            strength=totals.strength_sum / replaced_count if replaced_count else 1.0,
            commitment=self._request.key.compute_commitment(copy),
            contact_sheet=private_directory / CONTACT_SHEET_FILE,
            changed_rows=private_directory / ROW_LIST_FILE,
            withheld_rows=counts.dropped_count,
            skipped_rows=dict(counts.skipped_counts),
            missing_rows=len(self._marker.editor.describe_missing_rows(counts)),
            evidence=evidence,
            skipped_files=self._layout.skipped.format_lines(),
            is_committed=copy.nonce is not None,
        )


def _check_paths(source: Path | None, request: MarkingRequest, output_directory: Path) -> None:
    overlap = f"The output {output_directory} overlaps the input. Choose a directory outside it."
    check_not_inside(source, output_directory, overlap)
    check_not_inside(
        request.key.path,
        output_directory,
        f"The key is inside the output {output_directory}, and would be released with it. Move "
        "the key.",
    )
    if source and source.is_dir():
        check_not_inside(output_directory, source, overlap)
    check_directories_writable(output_directory.parent, get_private_directory(output_directory))
    if output_directory.is_dir():
        check_directories_writable(output_directory)
