"""Computing edits in worker processes, ahead of the code that writes the rows."""

import multiprocessing
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import dropwhile, islice
from typing import Self

from hf_dwm.data.rows import Row, RowEdit, Split
from hf_dwm.embedding.marker import compute_edit
from hf_dwm.schemes.base import RowEditor
from hf_dwm.utils.compat import create_process_pool

MIN_MEASURED_SECONDS = 0.3
MIN_REMAINING_SECONDS = 3.0  # Starting the workers takes about one second.
MIN_SECONDS_PER_ROW = 1e-4  # Below this, sending a row costs as much as editing it.
BATCH_SECONDS = 0.1
MAX_BATCH_ROWS = 512
MAX_BATCH_BYTES = 4 << 20
BATCHES_PER_WORKER = 3

_worker_editor: RowEditor


class EditPrefetcher:
    """An `EditRow` for a caller that passes the rows of `split` in order.

    It edits in this process until the measured time justifies workers. It then reads `split` a
    second time, a few batches ahead of the caller. An edit depends on its row alone, so the result
    is the same in either case, whichever rows the caller omits.
    """

    def __init__(self, editor: RowEditor, split: Split, allows_workers: bool = True) -> None:
        self._editor = editor
        self._split = split
        self._allows_workers = allows_workers and not multiprocessing.current_process().daemon
        self._seconds = 0.0
        self._row_count = 0
        self._edits: Generator[tuple[Row, RowEdit]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._edits:
            self._edits.close()

    def __call__(self, row: Row) -> RowEdit:
        if self._allows_workers and self._is_slow():
            self._allows_workers = False
            if (worker_count := count_workers()) > 1:
                rows = dropwhile(lambda other: other != row, self._split.read())
                self._edits = self._iterate_edits(rows, worker_count)
        for other, edit in self._edits or ():
            if other == row:
                return edit
        start = time.perf_counter()
        edit = compute_edit(self._editor, row)
        self._seconds += time.perf_counter() - start
        self._row_count += 1
        return edit

    def _is_slow(self) -> bool:
        if self._seconds <= MIN_MEASURED_SECONDS:
            return False
        seconds_per_row = self._seconds / self._row_count
        remaining_count = (self._split.size or 4 * self._row_count) - self._row_count
        return (
            seconds_per_row >= MIN_SECONDS_PER_ROW
            and remaining_count * seconds_per_row >= MIN_REMAINING_SECONDS
        )

    def _iterate_edits(
        self, rows: Iterator[Row], worker_count: int
    ) -> Generator[tuple[Row, RowEdit]]:
        batch_size = min(int(BATCH_SECONDS * self._row_count / self._seconds) + 1, MAX_BATCH_ROWS)
        pending: deque[tuple[list[Row], Future[list[RowEdit]]]] = deque()
        pool = create_process_pool(worker_count, _set_worker_editor, self._editor)
        try:
            while True:
                while len(pending) < BATCHES_PER_WORKER * worker_count and (
                    batch := _read_batch(islice(rows, batch_size))
                ):
                    pending.append((batch, pool.submit(_edit_batch, batch)))
                if not pending:
                    return
                batch, future = pending.popleft()
                yield from zip(batch, future.result(), strict=True)
        finally:
            pool.shutdown()


def count_workers() -> int:
    """Return the number of usable cores, which `LOKY_MAX_CPU_COUNT` and containers can limit."""
    from joblib import cpu_count

    return int(cpu_count())


def _read_batch(rows: Iterable[Row]) -> list[Row]:
    batch, byte_count = [], 0
    for row in rows:
        batch.append(row)
        if (byte_count := byte_count + len(row.data)) >= MAX_BATCH_BYTES:
            break
    return batch


def _set_worker_editor(editor: RowEditor) -> None:
    global _worker_editor
    _worker_editor = editor


def _edit_batch(rows: list[Row]) -> list[RowEdit]:
    return [compute_edit(_worker_editor, row) for row in rows]
