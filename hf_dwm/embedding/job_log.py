"""The private log of `mark`: each job's totals and edited rows, and the worst examples."""

import csv
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel, ConfigDict

from hf_dwm.data.rows import Drop, Row, RowEdit, compute_digest
from hf_dwm.embedding.contact_sheet import Example, estimate_visibility
from hf_dwm.embedding.marker import MarkingTotals
from hf_dwm.schemes.base import Perturb, Skip
from hf_dwm.utils.filesystem import PRIVATE_SIGNATURE

CSV_COLUMNS = ("action", "name", "label", "original_xxh128", "psnr", "reason", PRIVATE_SIGNATURE)
FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
MIN_EXAMPLE_COUNT = 6
MAX_EXAMPLE_COUNT = 24
MAX_EXAMPLE_BYTES = 32 << 20


class _JobSummary(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    totals: MarkingTotals
    dropped_names: str  # As JSON text, since pydantic rejects names that are not valid Unicode.


class JobLog:
    """The files in `directory` that describe finished jobs. Each process writes its own jobs."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._examples: list[tuple[float, Example]] = []  # The most visible first.
        self._example_stems: set[str] = set()

    def is_finished(self, job_index: int) -> bool:
        return self._get_path(job_index, "json").exists()

    @contextmanager
    def open_job(
        self, job_index: int, totals: MarkingTotals
    ) -> Iterator[Callable[[Row, RowEdit], None]]:
        """Yield a function that logs one edit. The job is finished unless the body raises."""
        dropped_names = []

        def log_edit(row: Row, edit: RowEdit) -> None:
            match edit:
                case Perturb():
                    action, psnr, reason = "changed", f"{edit.file.difference.psnr:.2f}", ""
                    self._add_example(row, edit)
                case Drop():
                    action, psnr, reason = "withheld", "", ""
                    dropped_names.append(row.name)
                case Skip():
                    action, psnr, reason = "skipped", "", edit.reason
                case _:
                    return
            digest = compute_digest(row.data).hex()
            _write_line(file, action, row.name or "", row.label or "", digest, psnr, reason, "")

        with _open_csv(self._get_path(job_index, "csv"), "w") as file:
            yield log_edit
        self._save_examples()
        summary = _JobSummary(totals=totals, dropped_names=json.dumps(dropped_names))
        draft_path = self._get_path(job_index, "draft")
        draft_path.write_text(summary.model_dump_json(), "utf-8")
        draft_path.replace(self._get_path(job_index, "json"))

    def read_totals(self, job_count: int) -> tuple[MarkingTotals, list[str]]:
        """Return the totals of all jobs, and the names of the dropped rows."""
        totals, dropped_names = MarkingTotals(), []
        for job_index in range(job_count):
            summary = _JobSummary.model_validate_json(
                self._get_path(job_index, "json").read_bytes()
            )
            totals.add_totals(summary.totals)
            dropped_names += json.loads(summary.dropped_names)
        return totals, dropped_names

    def iterate_examples(self) -> Iterator[Example]:
        for path in sorted(self._directory.glob("*.name")):
            files = (path.with_suffix(suffix).read_bytes() for suffix in (".original", ".marked"))
            yield Example(json.loads(path.read_bytes()), *files)

    def save_row_list(self, job_count: int, missing_rows: Iterable[str], path: Path) -> None:
        draft_path = self._directory / path.name
        with _open_csv(draft_path, "w") as file:
            _write_line(file, *CSV_COLUMNS)
            for job_index in range(job_count):
                with _open_csv(self._get_path(job_index, "csv"), "r") as part:
                    shutil.copyfileobj(part, file)
            for description in missing_rows:
                _write_line(file, "missing", "", "", "", "", description, "")
        draft_path.chmod(0o600)
        shutil.move(draft_path, path)

    def _get_path(self, job_index: int, extension: str) -> Path:
        return self._directory / f"job-{job_index}.{extension}"

    def _add_example(self, row: Row, edit: Perturb) -> None:
        examples = self._examples
        examples.append(
            (estimate_visibility(row.data, edit), Example(row.name or "", row.data, edit.data))
        )
        examples.sort(key=lambda entry: -entry[0])
        while len(examples) > MAX_EXAMPLE_COUNT or (
            len(examples) > MIN_EXAMPLE_COUNT
            and sum(len(example.original) for _, example in examples) > MAX_EXAMPLE_BYTES
        ):
            examples.pop()

    def _save_examples(self) -> None:
        """Write the `.name` file last and delete it first, so that it implies the other two."""
        examples = {
            compute_digest(ascii(example.name).encode()).hex(): example
            for _, example in self._examples
        }
        for stem in self._example_stems - examples.keys():
            for suffix in (".name", ".original", ".marked"):
                (self._directory / stem).with_suffix(suffix).unlink()
        for stem in examples.keys() - self._example_stems:
            path, example = self._directory / stem, examples[stem]
            path.with_suffix(".original").write_bytes(example.original)
            path.with_suffix(".marked").write_bytes(example.marked)
            path.write_text(json.dumps(example.name))
            path.replace(path.with_suffix(".name"))
        self._example_stems = set(examples)


def _open_csv(path: Path, mode: str) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")  # type: ignore[return-value]


def _write_line(file: TextIO, *cells: str) -> None:
    """A leading apostrophe keeps spreadsheets from evaluating a cell as a formula."""
    csv.writer(file, quoting=csv.QUOTE_ALL).writerow(
        f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) else cell for cell in cells
    )
