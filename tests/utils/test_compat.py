import os

import datasets
from accelerate import Accelerator
from torch.utils.data import DataLoader

from hf_dwm.utils import compat


def test_get_stream_format_returns_the_format_type():
    stream = datasets.Dataset.from_dict({"value": [1]}).to_iterable_dataset()
    assert compat.get_stream_format(stream) is None
    assert compat.get_stream_format(stream.with_format("numpy")) == "numpy"


def test_reset_accelerator_state_allows_another_precision():
    for precision in ("bf16", "no"):
        compat.reset_accelerator_state()
        assert Accelerator(cpu=True, mixed_precision=precision).mixed_precision == precision
    compat.reset_accelerator_state()


def test_find_map_call_returns_the_dataset_and_its_split():
    rows, calls = datasets.Dataset.from_dict({"value": [1]}), []

    def record_call(_):
        calls.append(compat.find_map_call(record_call))

    rows.map(record_call, batched=True)
    datasets.DatasetDict(test=rows).map(record_call)
    datasets.DatasetDict(other=rows).filter(record_call)
    rows.map(lambda row: record_call(row))
    assert calls == [
        (rows, True, None, ()),
        (rows, False, "test", ("test",)),
        (rows, False, "other", ("other",)),
        None,
    ]


def test_find_filtered_row_returns_the_row_as_a_batch():
    rows = datasets.Dataset.from_dict({"value": [1, 2, 3]})
    assert list(rows.filter(lambda _: compat.find_filtered_row()["value"] == [2])["value"]) == [2]
    assert compat.find_filtered_row() is None


def test_create_process_pool_starts_single_threaded_workers():
    with compat.create_process_pool(1, os.chdir, os.sep) as pool:
        assert pool.submit(os.getcwd).result() == os.sep
        assert pool.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"


def test_get_base_dataloader_exposes_the_active_collator():
    loader = Accelerator(cpu=True).prepare(DataLoader([1, 2], batch_size=2))
    compat.get_base_dataloader(loader).collate_fn = sum
    assert list(loader) == [3]
    compat.reset_accelerator_state()
