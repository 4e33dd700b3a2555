from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_dwm.data.rows import Drop, Keep, Row, Split
from hf_dwm.embedding import prefetch
from hf_dwm.schemes.base import AlreadyMarkedError, RowEditor

ROWS = [Row(b"%d" % (index % 900), None) for index in range(20_000)]


class ParityEditor(RowEditor):
    def edit_row(self, row):
        if row.data == b"marked":
            raise AlreadyMarkedError("marked")
        return Drop() if int(row.data) % 2 else Keep()

    def check_complete(self, counts):
        return 1.0


@pytest.fixture
def pools(monkeypatch):
    """Replace processes with threads, and return the list of the pools that were created."""
    created = []

    def create_pool(worker_count, initializer, *arguments):
        created.append(ThreadPoolExecutor(worker_count, "", initializer, arguments))
        return created[-1]

    monkeypatch.setattr(prefetch, "create_process_pool", create_pool)
    monkeypatch.setattr(prefetch, "count_workers", lambda: 2)
    return created


@pytest.fixture
def slow_edits(monkeypatch):
    for name in ("MIN_MEASURED_SECONDS", "MIN_REMAINING_SECONDS", "MIN_SECONDS_PER_ROW"):
        monkeypatch.setattr(prefetch, name, 0)


def edit_rows(rows, split_rows):
    split = Split(lambda: iter(split_rows), size=len(split_rows))
    with prefetch.EditPrefetcher(ParityEditor(), split) as edit_row:
        return list(map(edit_row, rows))


def test_cheap_edits_start_no_workers(pools):
    assert edit_rows(ROWS[:1000], ROWS[:1000]) == [Keep(), Drop()] * 500 and not pools


@pytest.mark.parametrize("rows", [ROWS, ROWS[5000::7], ROWS[::-1], [*ROWS[:9], Row(b"1001", None)]])
def test_workers_give_the_same_edits_whichever_rows_are_requested(pools, slow_edits, rows):
    assert edit_rows(rows, ROWS) == list(map(ParityEditor().edit_row, rows)) and len(pools) == 1


def test_rows_are_read_only_a_few_batches_ahead(pools, slow_edits):
    remaining = iter(ROWS)
    with prefetch.EditPrefetcher(ParityEditor(), Split(lambda: remaining)) as edit_row:
        list(map(edit_row, ROWS[:10]))
    max_count = 10 + 2 * prefetch.BATCHES_PER_WORKER * prefetch.MAX_BATCH_ROWS
    assert 10 < len(ROWS) - len(list(remaining)) <= max_count


def test_error_in_a_worker_is_raised(pools, slow_edits):
    rows = [*ROWS[:10], Row(b"marked", None)]
    with pytest.raises(AlreadyMarkedError):
        edit_rows(rows, rows)
